"""Any value of a record as strict JSON, and back.

JSON libraries turn NaN into null, round huge integers and refuse lone surrogates. So whatever
plain JSON cannot carry is written as an object with one key that starts with `$`.

Structs are walked by their declared fields, so a new optional field needs no change here: old
ledgers give its default, and old readers ignore it.
"""

import math
import struct
import zlib
from base64 import b64decode, b64encode
from binascii import a2b_base64
from functools import cache
from typing import Any, TypeVar

import msgspec

from .numbers import UNPACK, pack_ids, pack_logprobs
from .packed import Logprobs, Packed, TokenIds

T = TypeVar("T")

MALFORMED = (
    *(ValueError, TypeError, LookupError, OverflowError, RecursionError),
    *(zlib.error, struct.error),
)
"""What `from_json` and `decode_json` can raise."""


class Blob(bytes):
    """A field of bytes. Declared so, it does not send `decode_json` the slow way."""


def to_json(value: Any, typed: bool = True) -> Any:
    """`typed` says that a field's declared type will turn a list back into a tuple."""
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return str.__str__(value) if _is_utf8(value) else _tagged("$str", text_to_bytes(value))
    if isinstance(value, int):
        return int(value) if -(2**63) <= value < 2**63 else {"$int": hex(value)}
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else {"$float": repr(float(value))}
    if isinstance(value, tuple | list):
        items = [to_json(item, typed) for item in value]
        return items if typed or isinstance(value, list) else {"$tuple": items}
    if isinstance(value, dict):
        return _dict_to_json(value)
    if isinstance(value, msgspec.Struct):
        return _struct_to_json(value)
    if isinstance(value, frozenset) and typed:
        return [to_json(item) for item in sorted(value)]
    if isinstance(value, TokenIds):
        return _tagged(*pack_ids(value))
    if isinstance(value, Logprobs):
        return _tagged(*pack_logprobs(value))
    if isinstance(value, bytes | bytearray | memoryview):
        return _tagged("$bytes", bytes(value))
    # No wire carries anything else, but a caller's request can. Its call is still worth keeping.
    return to_json(repr(value))


def from_json(tree: Any, shape: type[T]) -> T:
    """The inverse of `to_json`. Raises one of `MALFORMED` if `tree` does not fit."""
    return msgspec.convert(_untag(tree), shape, builtin_types=(bytes,), dec_hook=_as_packed)


def encode_json(value: Any) -> bytes:
    """`to_json(value)` as text, for structs whose numbers are finite. The inverse of `decode_json`.

    Most values need no tag, and msgspec writes those thirty times as fast.
    """
    try:
        text = msgspec.json.encode(value)
        if b'"$' not in text:  # else a key could pass for a tag
            return text
    except (UnicodeEncodeError, TypeError):  # a lone surrogate, a subclass of `str`, or packed ids
        pass
    return msgspec.json.encode(to_json(value))


def decode_json(text: bytes, shape: type[T]) -> T:
    """`from_json(loads(text), shape)`, several times as fast for an ordinary record.

    msgspec fills the structs straight from the text, and hands over only the fields of ids,
    logprobs and blobs. A tag anywhere else either fails its field's type, or lies in a field of
    any type, such as `sampling`, where it would pass for a dict. So the tags are counted.
    """
    untagged = 0

    def untag(shape: type, value: Any) -> Any:
        nonlocal untagged
        ((tag, content),) = dict.items(value)
        untagged += 1
        data = a2b_base64(content)
        return Blob(data) if tag == "$bytes" else UNPACK[tag](data)

    try:
        value = msgspec.json.decode(text, type=shape, dec_hook=untag)
        if untagged == text.count(b'{"$'):
            return value
    except MALFORMED:
        pass
    return from_json(msgspec.json.decode(text), shape)


def text_to_bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


def text_from_bytes(data: bytes) -> str:
    return data.decode("utf-8", "surrogatepass")


def _is_utf8(text: str) -> bool:
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False


def _tagged(tag: str, data: bytes) -> dict[str, str]:
    return {tag: b64encode(data).decode()}


def _dict_to_json(value: dict[Any, Any]) -> dict[str, Any]:
    if all(type(key) is str and key[:1] != "$" and _is_utf8(key) for key in value):
        return {key: to_json(item, False) for key, item in value.items()}
    return {"$dict": [[to_json(key, False), to_json(item, False)] for key, item in value.items()]}


def _struct_to_json(value: msgspec.Struct) -> dict[str, Any]:
    tree = {}
    for field in _fields(type(value)):
        item = getattr(value, field.name)
        if item is not None or field.default is not None:
            tree[field.encode_name] = to_json(item, field.type is not Any)
    return tree


@cache
def _fields(shape: type[msgspec.Struct]) -> tuple[msgspec.structs.FieldInfo, ...]:
    return msgspec.structs.fields(shape)


def _untag(tree: Any) -> Any:
    if type(tree) is list:
        return [_untag(item) for item in tree]
    if type(tree) is not dict:
        return tree
    if len(tree) == 1 and (tag := next(iter(tree)))[:1] == "$":
        return _from_tagged(tag, tree[tag])
    return {key: _untag(item) for key, item in tree.items()}


def _from_tagged(tag: str, content: Any) -> Any:
    if tag in UNPACK:
        return UNPACK[tag](b64decode(content))
    match tag:
        case "$str":
            return text_from_bytes(b64decode(content))
        case "$bytes":
            return b64decode(content)
        case "$int":
            return int(content, 16)
        case "$float":
            return float(content)
        case "$tuple":
            return tuple(_untag(content))
        case "$dict":
            return dict(_untag(content))
    raise ValueError(f"unknown tag {tag}")


def _as_packed(shape: type, value: Any) -> Any:
    if not issubclass(shape, Packed | Blob):
        raise NotImplementedError(shape)
    return value if type(value) is shape else shape(value)
