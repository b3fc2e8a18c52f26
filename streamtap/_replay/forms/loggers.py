"""What loggers put around each line."""

import json
import re

from ..._core.limits import MAX_EVENT_BYTES
from ..._wire.other_apis import may_hold_a_reply
from ..._wire.sizes import SizeLimit
from .base import Form, Unwrapped
from .printed import LITERAL, value_of

_CRI = re.compile(rb"\d{4}-\d\d-\d\dT\S+ (stdout|stderr) ([PF])(?::\S*)?(?: |$)")

_CONTAINER = re.compile(rb"\[(pod/[^\s\]]+)\](?: |$)|([a-z][\w.-]*)(?:(?<=\d) | {2,})\|(?: |$)")
_LEVELS = (b"trace", b"debug", b"info", b"warn", b"warning", b"error")

_PAIR = rb'([\w.@-]++)=("(?:[^"\\]++|\\.)*+"|(?![{\[])[^\s"]*+)'
_PAIRS = re.compile(rb"(?:%b(?:\s++|$)){2,}+" % _PAIR)

_MAX_PREFIX_BYTES = 512
_FIELDS = (b"data:", b"event:", b"id:", b"retry:", b"error:")
_CONTENT = re.compile(
    rb"""(?:data:\ ?)? (?: (?:\[\s*)? \{\s*(?:"|$) | \[\s*$ | \[DONE\] )
       | \bevent:\ ?[\w.-]+\s*$
       | (?P<printed> \bb['"] | ['"](?=data:|event:|\{\\?"|\{\\x22) )""",
    re.VERBOSE,
)
_TIME_OR_LEVEL = re.compile(rb"\d:\d\d|\d{6}|[A-Z]{4}")
_OF_CURL = (b"* ", b"> ", b"< ")
_OF_JSON_OR_PRINTED = (b'"', b"'", b"{", b"}", b"]", b",", b":")


class Kubernetes(Form):
    """`TIME stdout F text`. A long line is split, and all its parts but the last have `P`."""

    def __init__(self) -> None:
        self._parts: dict[bytes, tuple[bytearray, SizeLimit]] = {}
        """By stream, as the two are written side by side."""

    def state(self) -> object:
        return tuple(self._parts)

    def unwrap(self, line: bytes) -> Unwrapped:
        if (heading := _CRI.match(line)) is None:
            return [line]
        stream, tag = heading.groups()
        text, limit = self._parts.setdefault(stream, (bytearray(), SizeLimit(MAX_EVENT_BYTES)))
        text += line[heading.end() :]
        if tag == b"P" and not limit.is_passed(len(text), text):
            return []
        return [bytes(self._parts.pop(stream)[0])]

    def flush(self) -> Unwrapped:
        return [bytes(self._parts.pop(stream)[0]) for stream in list(self._parts)]


class ContainerName(Form):
    """`web-1  | text` from Compose, or `[pod/web/app] text` from `kubectl logs --prefix`.

    The line becomes a record with that name, which keeps the responses of containers apart.
    """

    def unwrap(self, line: bytes) -> Unwrapped:
        if (heading := _CONTAINER.match(line)) is None or heading[2] in _LEVELS:
            return [line]
        text = line[heading.end() :].decode(errors="surrogateescape")
        return [
            _as_line(
                {"container": (heading[1] or heading[2]).decode("latin-1"), "log": text + "\n"}
            )
        ]


class Logfmt(Form):
    """`level=info body="..."`, which becomes the JSON record with the same fields."""

    def unwrap(self, line: bytes) -> Unwrapped:
        if b'="' not in line or not _PAIRS.fullmatch(line):
            return [line]
        record = {}
        for key, text in re.findall(_PAIR, line):
            if (value := value_of(text) if text.startswith(b'"') else text) is None:
                return [line]
            record[key.decode()] = value.decode(errors="surrogateescape")
        return [_as_line(record)]


class LinePrefix(Form):
    """A time, a level or a name before each line.

    Where a line begins an event, the prefix is what comes before that. The lines of indented JSON
    begin none, so they lose a prefix of the same shape as the last one that was found:

        10:04:59 INFO {                 the prefix ends at the brace, and its shape is learnt
        10:05:00 DEBUG   "id": "a",     any time and any level fit that shape
    """

    def __init__(self) -> None:
        self._shape: re.Pattern[bytes] | None = None

    def state(self) -> object:
        return self._shape

    def unwrap(self, line: bytes) -> Unwrapped:
        line = self._without_known_prefix(line)
        if _is_without_prefix(line) or not (content := _CONTENT.search(line)):
            return [line]
        prefix, rest = line[: content.start()], line[content.start() :]
        if not _can_be_prefix(prefix):
            return [line]
        if content["printed"]:
            if not LITERAL.match(rest):
                return [line]  # a quote that never closes is only an apostrophe
            prefix = prefix.rstrip(b"[")  # which opens a list of literals
        if _TIME_OR_LEVEL.search(prefix):  # a title comes off too, but will not come again
            self._learn(prefix)
        return [rest]

    def _without_known_prefix(self, line: bytes) -> bytes:
        if self._shape is None or line.startswith(_FIELDS):
            return line
        known = self._shape.match(line)
        return line[known.end() :] if known else line

    def _learn(self, prefix: bytes) -> None:
        """Remember a pattern for this prefix with any time and any level."""
        runs = re.findall(rb"\d+|[A-Z]{4,}|\s+|.", prefix.rstrip(), re.DOTALL)
        shape = b"".join(map(_shape_of_run, runs))
        self._shape = re.compile(shape + (rb"(?:\s|$)" if prefix[-1:].isspace() else b""))


def _as_line(record: dict[str, str]) -> bytes:
    return json.dumps(record, ensure_ascii=False).encode(errors="surrogateescape")


def _is_without_prefix(line: bytes) -> bool:
    return line.startswith((*_FIELDS, *_OF_CURL)) or line.lstrip().startswith(_OF_JSON_OR_PRINTED)


def _can_be_prefix(text: bytes) -> bool:
    """It is none if it is itself part of some JSON or of a reply, as in `Chunk(choices=[...`."""
    if not text.strip(b" \t[") or len(text) > _MAX_PREFIX_BYTES:
        return False
    return b'":' not in text and not may_hold_a_reply(text)


def _shape_of_run(run: bytes) -> bytes:
    if run.isdigit():
        return rb"\d++"
    if run.isspace():
        return rb"\s++"
    return rb"[A-Z]++" if len(run) > 1 else re.escape(run)
