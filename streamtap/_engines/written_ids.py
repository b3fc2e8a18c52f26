"""Token ids, left as the JSON text in which an engine wrote them.

A long prompt is rendered on every turn, and all that is new in it is its end. To decode 100,000 ids
takes milliseconds and 4 MB. Their text can be counted, compared and sent on as it is.
"""

from functools import cached_property
from typing import Self

import msgspec

from .._core.packed import TokenIds
from .._wire.long_prompts import write_prompt
from .splice import shared_start

_IDS = msgspec.json.Decoder(list[int])
_LONGEST_ID = len(b"2147483647,")


class WrittenIds:
    def __init__(self, text: bytes) -> None:
        self.text = text
        """Such as `,5,17,9,`. With a comma at both ends, a match of bytes is one of whole ids."""

    @classmethod
    def from_json(cls, value: msgspec.Raw | bytes) -> Self | None:
        """`None` unless this JSON value is a list of ids, and not an empty one."""
        text = bytes(value)
        marks = text.translate(None, b"0123456789,")
        if marks != b"[]" and b"".join(marks.split()) == b"[]":
            return cls.from_json(b"".join(text.split()))
        return cls(b",%b," % text[1:-1]) if marks == b"[]" and text != b"[]" else None

    @classmethod
    def of(cls, ids: TokenIds) -> Self:
        return cls(b",%b," % msgspec.json.encode(ids.tolist())[1:-1])

    def as_json(self) -> bytes:
        return b"[%b]" % self.text[1:-1]

    @cached_property
    def count(self) -> int:
        return self.text.count(b",") - 1

    def tolist(self) -> list[int]:
        return _IDS.decode(self.as_json())

    def last(self, count: int) -> list[int]:
        """The last `count` ids, or all if there are fewer."""
        start = self.text.find(b",", max(len(self.text) - 1 - count * _LONGEST_ID, 0))
        return _IDS.decode(b"[%b]" % self.text[start + 1 : -1])[-count:]

    def shared_start(self, other: "WrittenIds") -> int:
        """How many ids the two begin with in common."""
        return self.text.count(b",", 0, shared_start(self.text, other.text)) - 1

    def starts_with(self, ids: TokenIds) -> bool:
        return not ids or self.text.startswith(self.of(ids).text)

    def are(self, ids: TokenIds) -> bool:
        return self.count == len(ids) and self.starts_with(ids)


def encode_request(request: object) -> bytes:
    """JSON, for a request that may hold ids in either packed form."""
    return _ENCODER.encode(request)


def _as_json(ids: object) -> object:
    if isinstance(ids, WrittenIds):
        return msgspec.Raw(ids.as_json())
    if isinstance(ids, TokenIds):
        return msgspec.Raw(write_prompt(ids))
    raise NotImplementedError(type(ids))


_ENCODER = msgspec.json.Encoder(enc_hook=_as_json)
