"""Finds what a JSON record holds: Docker's, journald's, a structured logger's, a batch's.

There is one rule for all, and no list of formats. Any field, at any depth, may hold

- a payload, as in `{"event": "message", "data": {"choices": ...}}`;
- text, which is a line or a chunk of the log, as in `{"log": "data: {...}\\n"}`;
- or a whole round trip, as in `{"custom_id": "row-1", "response": {"body": ...}}`.

A field that has held one of these is known from then on, because the next may not show it: a blank
line, `[DONE]`, the second half of an event. What a request says is never taken for a response, as
a prompt can quote a stream.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from .._core.json import Unreadable, loads
from .._wire.dialects import REQUEST_FIELDS, recognise
from .._wire.dialects.errors import error_in
from .._wire.dialects.routing import fields
from .._wire.other_apis import api_of, may_hold_a_reply
from .authors import Author, author_of
from .items import Asked, event_of
from .round_trips import RoundTrip, SavedRequest, request_in, round_trip_of, status_in, unpacked

Path = tuple[str, ...]

_MAX_DEPTH = 16
_MAX_KNOWN = 1024
# Fields that are read whatever they look like: a program's output in Docker, journald and Google
# Cloud, and a chunk, which may be too short to look like anything.
_OUTPUT_KEYS = frozenset({"log", "MESSAGE", "textPayload", "chunk"})
_WRAPPING_KEYS = frozenset({"data", "payload", "chunk", "body"})
_REQUEST_KEYS = ("request", "request_body", "requestBody", "req", "modelInput", "input")
_RESPONSE_KEYS = ("response", "response_body", "responseBody", "res", "modelOutput", "result")
_PROMPT_KEYS = frozenset({*REQUEST_FIELDS.conversation, *REQUEST_FIELDS.prompt})
_GEMINI_ROW = frozenset({"key", "request", "response", "error", "status", "metadata"})
_OPENING = re.compile(rb"data: ?(?:[{\[]|$)|\bevent: ?[\w.-]*+\r?$|^(?:< )?HTTP/[\d.]+ \d{3}", re.M)
# Base64 of text that begins with `data:`, `event:`, `: `, `{"` or `[{`, or of gzip.
_BASE64 = re.compile(
    rb"(?=ZGF0YTo|ZXZlbnQ6|Oi|eyJ|W3|H4sI)"
    rb"(?:[A-Za-z0-9+/]{4})*+(?:[A-Za-z0-9+/]{2}[A-Za-z0-9+/=]=)?"
)
_TIME = re.compile(r"\d{10,19}(?:\.\d+)?|\d{4}-\d\d-\d\d[T ][\d:.,Z+-]+")


class Held(NamedTuple):
    path: Path
    """The keys that lead to it."""
    value: dict[str, Any] | bytes | RoundTrip
    asked: Asked | None = None
    is_plain: bool = True
    """It shows by itself what it is, and is not only in a field that is known."""
    author: Author = Author()


class Envelope(NamedTuple):
    """All of a record but the line that it holds, and its time. Docker's is `{"stream": "stdout"}`.

    A record in the same envelope as the last has the same author, and holds nothing else.
    """

    key: str
    """Of the line."""
    time_keys: tuple[str, ...]
    rest: dict[str, Any]

    @classmethod
    def of(cls, record: dict[str, Any], found: list[Held]) -> "Envelope | None":
        """`None` unless all that was found is one whole line of a program's output."""
        held, *others = found
        if others or len(held.path) != 1:
            return None
        if held.asked or _is_row(record):
            return None  # each such record is read for what it says of its call
        key, rest = held.path[0], dict(record)
        if key not in _OUTPUT_KEYS or _line_in(rest.pop(key)) is None:
            return None
        time_keys = tuple(name for name, value in rest.items() if _is_time(name, value))
        for name in time_keys:
            del rest[name]
        return cls(key, time_keys, rest)

    def lines_in(self, records: Iterable[bytes]) -> Iterator[bytes]:
        """The line that each record holds, up to the first in another envelope."""
        for text in records:
            try:
                record = loads(text)
            except Unreadable:
                return
            line = _line_in(record.pop(self.key, None))
            for name in self.time_keys:
                if not _TIME.fullmatch(str(record.pop(name, ""))):
                    return
            if line is None or record != self.rest:
                return
            yield line


def _line_in(text: Any) -> bytes | None:
    """The text without its line end, if it is one whole line."""
    if type(text) is not str or not text or text.find("\n") != len(text) - 1:
        return None
    return _encoded(text[:-1])


def _is_time(key: str, value: Any) -> bool:
    """A request's id may be a long number too, but that names an author."""
    if not isinstance(value, str | int | float) or not _TIME.fullmatch(str(value)):
        return False
    return not any(author_of({key: value}))


class RecordReader:
    """Reads the records of one log. `is_payload` knows a reply, or an event of one."""

    def __init__(self, is_payload: Callable[[dict[str, Any]], bool]) -> None:
        self._is_payload = is_payload
        self._known: set[Path] = set()

    def held_in(self, record: dict[str, Any]) -> list[Held]:
        """Nothing, if the object is a payload itself, or has no trace of one."""
        if self._is_bare_payload(record):
            return []
        return _once_each(list(self._in_object(record, (), quoted=False)))

    def _learnt(self, path: Path, value: dict[str, Any] | bytes) -> Held:
        if len(self._known) < _MAX_KNOWN:
            self._known.add(path)
        return Held(path, value)

    def _is_bare_payload(self, value: dict[str, Any]) -> bool:
        """`{"type": "message_start", "data": {...}}` only looks like the payload that it wraps."""
        if not self._is_payload(value):
            return False
        wrapped = map(value.get, value.keys() & _WRAPPING_KEYS)
        return not any(
            _looks_like_log(_encoded(inner)) if isinstance(inner, str) else recognise(fields(inner))
            for inner in wrapped
        )

    def _in(self, value: Any, path: Path, *, quoted: bool = False) -> Iterator[Held]:
        if len(path) > _MAX_DEPTH:  # it is read as a record of its own, or else reported
            yield from self._in_text(event_of(value).data.decode(), path)
        elif isinstance(value, str):
            yield from () if quoted else self._in_text(value, path)
        elif isinstance(value, dict):
            if self._is_bare_payload(value) or api_of(value) or _is_wrapped_error(value, path):
                yield self._learnt(path, value)
            elif found := list(self._in_object(value, path, quoted=quoted)):
                yield from found
            elif path in self._known:
                yield Held(path, value, is_plain=False)
        elif isinstance(value, list) and value:
            yield from self._in_list(value, path, quoted=quoted)

    def _in_list(self, items: list[Any], path: Path, *, quoted: bool) -> Iterator[Held]:
        if type(items[0]) in (int, float) and type(items[-1]) in (int, float):
            # Bytes, from Node's Buffer, or from journald if the line has a control character.
            if path[-1] in ("MESSAGE", *_WRAPPING_KEYS) and all(map(_is_byte, items)):
                text = bytes(items)
                if path[-1] == "MESSAGE" or path in self._known or _looks_like_log(text):
                    yield self._learnt(path, text)
            return
        # In `[time, line]` each place is a field of its own. The time is no part of the text.
        is_tuple = len(items) <= 3 and bool(_TIME.fullmatch(str(items[0])[:40]))
        for at, item in enumerate(items):
            yield from self._in(item, (*path, str(at) if is_tuple else ""), quoted=quoted)

    def _in_text(self, value: str, path: Path) -> Iterator[Held]:
        text = _encoded(value)
        if _BASE64.fullmatch(text) and self._is_of_a_log(decoded := unpacked(text)):
            yield self._learnt(path, decoded)
        elif self._is_of_a_log(text):
            yield self._learnt(path, text)
        elif path in self._known or path[-1] in _OUTPUT_KEYS:
            yield Held(path, text, is_plain=False)

    def _is_of_a_log(self, text: bytes) -> bool:
        """Some payloads, such as Ollama's, have no key that gives them away until parsed."""
        if _looks_like_log(text):
            return True
        payload = _json_in(text)
        return isinstance(payload, dict) and self._is_payload(payload)

    def _in_object(self, record: dict[str, Any], path: Path, *, quoted: bool) -> Iterator[Held]:
        if (round_trip := _archived_round_trip(record)) is not None and round_trip.body:
            yield Held(path, round_trip)
            return
        request_key, request = _request_in(record)
        found: list[Held] = []
        for key, value in _in_order(record):
            if key != request_key:
                found += self._in(value, (*path, key), quoted=quoted or _quotes(record, key))
        if found and any(author := author_of(record)):
            found = [held._replace(author=author.then(held.author)) for held in found]
        if request is None and not _is_row_at(record, path):
            yield from found
        else:
            yield from _of_one_call(record, path, request, found)


def _of_one_call(
    record: dict[str, Any], path: Path, request: SavedRequest, found: list[Held]
) -> list[Held]:
    """What is held by a record that speaks of one call: it has a request, or is a batch's row.

    {"request": ..., "error": "timeout"}            a whole call, which failed
    {"custom_id": "a", "response": {"body": ...}}   a whole call, with its reply
    {"request": ..., "chunk": "data: ..."}          one piece of the call's stream
    """
    response = next((record[key] for key in _RESPONSE_KEYS if key in record), None)
    status = status_in(fields(response)) or status_in(record)
    replies = [held.value for held in found if held.is_plain]
    if not replies:
        body = _failure(record, response, status)
        if body is None and not found:
            body = _unknown_reply(record, request)
        if body is not None:
            return [Held(path, RoundTrip(request, status, body))]
        if "custom_id" in record:
            return []  # a row of a batch's input, or of embeddings
    elif len(replies) == 1 and _is_row_at(record, path) and recognise(fields(replies[0])):
        return [Held(path, RoundTrip(request, status, event_of(replies[0]).data))]
    asked = None if request is None else Asked(request, status)
    return [held._replace(asked=held.asked or asked) for held in found]


def _is_row_at(record: dict[str, Any], path: Path) -> bool:
    """Inside another record, only an item of a list is a row: a batch that was saved whole."""
    if not path:
        return _is_row(record)
    return path[-1] == "" and "custom_id" in record


def _in_order(record: dict[str, Any]) -> Iterable[tuple[str, Any]]:
    """A list that was saved as an object may have had its keys sorted as text: 1, 10, 2."""
    if all(map(str.isdecimal, record)):
        return [("", record[key]) for key in sorted(record, key=lambda key: (len(key), key))]
    return record.items()


def _is_row(record: dict[str, Any]) -> bool:
    """Whether this is a line of a batch's output, and so one whole call."""
    is_geminis = "key" in record and record.keys() <= _GEMINI_ROW
    return is_geminis or "custom_id" in record or "recordId" in record


def _encoded(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


def _is_byte(value: Any) -> bool:
    return type(value) is int and 0 <= value < 256


def _looks_like_log(text: bytes) -> bool:
    return bool(_OPENING.search(text)) or may_hold_a_reply(text)


def _quotes(record: dict[str, Any], key: str) -> bool:
    """Whether the text in this field is something that a person or a model said."""
    if key in ("content", "parts", "arguments"):
        return "role" in record or ("name" in record and "level" not in record)
    return key in ("prompt", "system", "instructions", "tool_calls")


def _is_wrapped_error(value: dict[str, Any], path: Path) -> bool:
    return path[-1] in _WRAPPING_KEYS and value.keys() <= {"error", "type"} and "error" in value


def _archived_round_trip(record: dict[str, Any]) -> RoundTrip | None:
    """The record as an entry of an archive, if its request has a URL as theirs have."""
    request = fields(record.get("request"))
    if "method" not in request or request.keys().isdisjoint(("url", "uri")):
        return None
    try:
        return round_trip_of(record)
    except Unreadable:
        return RoundTrip(None, None, event_of(record.get("response")).data)


def _request_in(record: dict[str, Any]) -> tuple[str | None, SavedRequest]:
    """The field that holds a request to a model, and that request."""
    for key in _REQUEST_KEYS:
        if (saved := record.get(key)) is None:
            continue
        try:
            if isinstance(saved, dict) and _PROMPT_KEYS.isdisjoint(saved):
                saved = request_in(saved)
            request = loads(saved) if isinstance(saved, str | bytes) else saved
        except (Unreadable, ValueError, TypeError):
            continue
        if isinstance(request, dict) and not _PROMPT_KEYS.isdisjoint(request):
            return key, event_of(request).data
    return None, None


def _failure(record: dict[str, Any], response: Any, status: int | None) -> bytes | None:
    """The body for a call whose record holds no reply. `None` if it only mentions the call."""
    body = fields(response).get("body", response)
    error = record.get("error")
    if not error and body is response:
        error = fields(response).get("error")
    if error:
        is_a_body = error_in(error) and "error" in error  # already as a server would send it
        return event_of(error if is_a_body else {"error": error}).data
    if (outcome := fields(response).get("type")) in ("expired", "canceled"):  # Anthropic's batches
        return event_of({"error": f"The request was not run: {outcome}"}).data
    if "processed_time" in record and record.get("status"):  # Vertex's
        return event_of({"error": record["status"]}).data
    is_refusal = status is not None and status >= 400
    is_row = "custom_id" in record or "recordId" in record
    is_unknown_reply = is_row and body and not _samples_nothing(body)
    if not (is_refusal or is_unknown_reply):
        return None
    return body.encode(errors="replace") if isinstance(body, str) else event_of(body).data


def _unknown_reply(record: dict[str, Any], request: SavedRequest) -> bytes | None:
    """The body for a call whose reply is missing or is only text. Dropping it would hide a call."""
    response = record.get("response")
    if request is not None and isinstance(response, str) and response:
        return _encoded(response)
    is_empty = "response" in record and not fields(response).get("body", response)
    return b"" if "custom_id" in record and is_empty else None


def _samples_nothing(body: Any) -> bool:
    """Batches also embed, score and moderate."""
    return not fields(body).keys().isdisjoint(("data", "results", "embedding", "embeddings"))


def _once_each(found: list[Held]) -> list[Held]:
    """Log shippers keep a line beside its parsed form, and its tokens must not count twice."""
    if len({held.path for held in found}) < 2:
        return found
    gists = [_gists(held) for held in found]
    paths: dict[bytes, Path] = {}
    for at in sorted(range(len(found)), key=lambda at: -len(gists[at])):  # a whole body first
        for gist in gists[at]:
            paths.setdefault(gist, found[at].path)
    return [
        held
        for held, own in zip(found, gists, strict=True)
        if any(paths[gist] == held.path for gist in own)
    ]


def _gists(held: Held) -> list[bytes]:
    """What it says, event by event, whatever the spacing and the prefix."""
    if not isinstance(text := held.value, bytes):
        return [repr(held.value).encode()]
    if (whole := _json_in(text)) is not None:
        return [repr(whole).encode()]
    parsed = filter(None, map(_json_in, text.splitlines()))
    return [repr(payload).encode() for payload in parsed] or [text.strip()]


def _json_in(text: bytes) -> Any:
    try:
        return loads(text[text.find(b"{") : text.rfind(b"}") + 1]) if b"{" in text else None
    except Unreadable:
        return None
