"""Takes credentials and the request's text out of what a server says of an error.

Servers quote what they were sent, whole or in part, bare, as JSON, as Python's `repr`, or with its
middle left out. The caller still gets their words. A record gets them with `…` for each quote:

    Field required [input_value={'role': 'user', 'content': 'My PIN is 4711'}]
    Field required [input_value=…]

A quote is known by its form, and also by its words, where the request is at hand.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any
from urllib.parse import unquote_plus

LEFT_OUT = "…"

_CREDENTIALS = re.compile(
    r"""(?x)
      (?i:(?<=\bbearer\s)|(?<=\bbasic\s)) (?=\S*[\d_-]|\S{12}) [^\s'",;]+
    | (?<=://) [^\s/@]+ (?=@)                                       # a URL's user
    | (?<=[\w/]\?) [\w-]+=[^\s'"]*                                  # and its query
    | \b(?:sk|pk|rk|hf|gsk|xai|pplx|nvapi|ghp|r8)[-_][\w*.-]{6,}(?<!\.)
    | \bAIza[\w-]+ | \beyJ[\w.-]+ | [\w-]*\*{3,}[\w-]*              # the last is a starred key
    | (?=[\w+/-]*\d)(?=[\w+/-]*[A-Za-z])\b[A-Za-z\d+]{24,}=*        # random, or base64
    """
)
_NAMED_CREDENTIAL = re.compile(
    r"(?i)((?:api[ _-]?key|secret|password|authorization|credentials?|(?:access|auth)[ _-]token)"
    r"(?: provided| passed)?['\"]?\s*[:=]\s*['\"]?(?:bearer |basic )?)[^\s'\",;]*[^\s'\",;.]"
)
# A dump of an object, or pydantic's quote, can hold any bracket. So each runs as far as it could.
_DUMPS = re.compile(
    r"(?s)(?<=input_value=).*?(?=, input_type=|\]$|\Z)|\[?\{\s*\\?['\"].*(?:\}\]?|\Z)"
)
_QUOTED = re.compile(r"""(?s)(?<!\w)(['"`])((?:\\.|(?!\1).|\1(?=\w))*+)(\1|\Z)""")
_FIELD_NAME = re.compile(r"[a-z]+(?:[_.\[\]]+[a-z\d]+\]?)+")
# `\n` in a quote is no part of the word after it, but `\u00e9` is one of its letters.
_WORD = re.compile(r"(?:\\+[nrt]|%20)|((?:\\+u[\da-fA-F]{4}|\\+x[\da-f]{2}|%[\dA-F]{2}|\w)+)")
_ESCAPED = re.compile(r"\\|%")
_SHORTEST_SECRET, _SHORTEST_WORD, _SHORTEST_RUN = 6, 3, 3

# These say how a request is built, and hold none of its text.
_STRUCTURE = ("model", "role", "type")
# A long request has nearly all of these, and one of them alone gives nothing away.
_ERROR_WORDS = frozenset(
    """
    about after again all allowed and api are argument assistant at available bad because been
    before body busy but call calls can cannot check choice completion contains content context
    could data does empty engine error errors exceed exceeded exceeds exist expected failed failure
    field file for format found from function greater has have however image input instead integer
    internal invalid json key large larger least length less limit list long longer many max maximum
    memory message messages missing model more most must name none not null number object one only
    out output parameter please prompt provided rate reduce reply request requested required
    response retry role schema server should size stream string support supported system template
    text than that the this time timeout token tokens too tool tools total try type unable
    unexpected unknown unsupported use user valid validation value was were when which while with
    you your
    """.split()  # noqa: SIM905
)


class Redactor:
    """`credentials` are the values that the caller sent as such, if the tap saw them."""

    def __init__(self, request: Mapping[str, Any] | None, credentials: Iterable[str] = ()) -> None:
        self._request = request
        secrets = (value for value in credentials if len(value) >= _SHORTEST_SECRET)
        self._secrets = sorted(secrets, key=len, reverse=True)

    def error(self, message: str) -> str:
        """An error's message, without all that is or may be a quote."""
        message = _DUMPS.sub(LEFT_OUT, self._without_credentials(message))
        return self._without_requests_words(_QUOTED.sub(self._unless_harmless, message))

    def excerpt(self, text: str) -> str:
        """A piece of a body that could not be read, which is of use only if its form is kept."""
        return self._without_requests_words(self._without_credentials(text))

    def _without_credentials(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, LEFT_OUT)
        return _CREDENTIALS.sub(LEFT_OUT, _NAMED_CREDENTIAL.sub(rf"\1{LEFT_OUT}", text))

    def _unless_harmless(self, quoted: re.Match[str]) -> str:
        """A quotation stays only if it is a name, or is shown not to be the request's."""
        mark, inside, closing = quoted.groups()
        is_name = inside.lower() in _ERROR_WORDS or bool(_FIELD_NAME.fullmatch(inside))
        is_name = is_name or inside == (self._request or {}).get("model")
        words = _words_of(inside)
        is_unrelated = self._request is not None and not _ESCAPED.search(inside)
        is_unrelated = is_unrelated and not any(word in self._text for word in words)
        return quoted[0] if is_name or is_unrelated or not words else f"{mark}{LEFT_OUT}{closing}"

    def _without_requests_words(self, text: str) -> str:
        found = [match for match in _WORD.finditer(text) if match[1]]
        words = [match[1].lower() for match in found]
        private = {at for at, match in enumerate(found) if self._is_private(match)}
        for at in range(len(words) - _SHORTEST_RUN + 1):
            if f" {' '.join(words[at : at + _SHORTEST_RUN])} " in self._text:
                private.update(range(at, at + _SHORTEST_RUN))
        kept, end = [], 0
        for at in sorted(private):
            if at - 1 not in private:
                kept += [text[end : found[at].start()], LEFT_OUT]
            end = found[at].end()
        return "".join([*kept, text[end:]])

    def _is_private(self, match: re.Match[str]) -> bool:
        word, text = match[1].lower(), match.string
        if _ESCAPED.search(word):
            return True  # a server spells no word of its own so
        if word in _ERROR_WORDS or (len(word) < _SHORTEST_WORD and word.isascii()):
            return False
        is_cut = text.startswith("...", match.end()) or text.endswith("...", 0, match.start())
        has_no_spaces = not word.isascii()  # as in Chinese, where a quote is a part of a "word"
        return (word if is_cut or has_no_spaces else f" {word} ") in self._text

    @cached_property
    def _text(self) -> str:
        """The request's words, with a space before and after each."""
        return (
            f" {' '.join(word for text in _texts_in(self._request) for word in _words_of(text))} "
        )


def credentials_in(headers: Iterable[tuple[bytes, bytes]], query: bytes) -> list[str]:
    """The values in a request's head that may be secret."""
    values = [pair.partition("=")[2] for pair in query.decode("latin-1").split("&")]
    values += map(unquote_plus, values.copy())
    for name, value in headers:
        if re.search(rb"(?i)auth|key|token|secret|cookie", name):
            values += re.split(r"[\s;=]+", value.decode("latin-1"))
    return [value for value in values if value.lower() not in ("", "bearer")]


def _words_of(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())


def _texts_in(request: object) -> Iterator[str]:
    unread = [request]
    while unread:
        value = unread.pop()
        if hasattr(value, "model_dump"):  # an SDK's message, which an agent sends back
            value = value.model_dump()
        if isinstance(value, str):
            yield value
        elif isinstance(value, Mapping):
            unread += (v for k, v in value.items() if not (k in _STRUCTURE and isinstance(v, str)))
        elif isinstance(value, list | tuple):
            unread += value
