"""JSON as servers really write it.

msgspec and orjson refuse NaN, -Infinity and lone surrogates, all of which engines send. The
standard library reads those, so it is the fallback. Everything here fails with `Unreadable`.
"""

import json
import re
from collections.abc import Callable
from typing import Any, TypeVar, cast

import msgspec
import orjson

from .limits import MAX_NESTING

T = TypeVar("T")

_COUNT = re.compile(r"(?:_tokens|TokenCount|_count|_length|_n)$|^tokens_")
_TOO_DEEP = f"it nests deeper than {MAX_NESTING} levels"


class Unreadable(Exception):
    """A payload cannot be understood. The message completes "unreadable, because ..."."""


def loads(data: bytes | str) -> Any:
    """Parse JSON of any shape."""
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError:
        return _loads_leniently(data)


def dumps(value: Any) -> bytes:
    """Compact JSON. NaN and the infinities become null."""
    try:
        return orjson.dumps(value)
    except orjson.JSONEncodeError:  # a lone surrogate, or an integer of over 64 bits
        return _dumps_leniently(value)


def loads_to_rewrite(data: bytes) -> tuple[Any, Callable[[Any], bytes]]:
    """Parsed JSON, and a way to write it again that keeps its odd values, such as -Infinity."""
    try:
        return orjson.loads(data), orjson.dumps
    except orjson.JSONDecodeError:
        return _loads_leniently(data), _dumps_leniently


def _dumps_leniently(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def decode(decoder: msgspec.json.Decoder[T], data: bytes) -> T:
    """Parse JSON into the decoder's type."""
    try:
        return decoder.decode(data)
    except (ValueError, RecursionError):
        return decode_refused(decoder, data)


def decode_refused(decoder: msgspec.json.Decoder[T], data: bytes) -> T:
    """Parse what `decoder` has just refused, or say why nobody can."""
    return convert(_loads_leniently(data), cast("type[T]", decoder.type))


def convert(value: Any, shape: type[T]) -> T:
    """Check parsed JSON against a type."""
    try:
        try:
            return msgspec.convert(value, shape)
        except msgspec.ValidationError:
            return msgspec.convert(_with_whole_counts(value), shape)
    except (ValueError, OverflowError) as error:
        raise Unreadable(f"a value has the wrong type or range ({error})") from error
    except RecursionError:
        raise Unreadable(_TOO_DEEP) from None


def _with_whole_counts(value: Any, key: str = "") -> Any:
    """Counts as integers. A relay that goes through protobuf or a data frame writes 3 as `3.0`."""
    if isinstance(value, dict):
        return {name: _with_whole_counts(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_with_whole_counts(item) for item in value]
    is_count = type(value) is float and value.is_integer() and _COUNT.search(key)
    return int(value) if is_count else value


def _loads_leniently(data: bytes | str) -> Any:
    try:
        return json.loads(data if isinstance(data, str) else data.decode())
    except UnicodeDecodeError as error:
        raise Unreadable("it is not UTF-8") from error
    except ValueError as error:
        raise Unreadable(f"it is not valid JSON ({error})") from error
    except RecursionError:
        raise Unreadable(_TOO_DEEP) from None


def is_json(text: str) -> bool:
    try:
        loads(text)
    except Unreadable:
        return False
    return True


def shallow(value: T) -> T:
    """Return `value` if it is safe to keep: storing a deeper one would overflow the stack."""
    level: list[Any] = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return value
        level = [
            child
            for item in containers
            for child in (item.values() if isinstance(item, dict) else item)
        ]
    raise Unreadable(_TOO_DEEP)


def as_text(value: Any) -> str:
    """A string as it is, nothing for null, and any other value serialised."""
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(shallow(value), ensure_ascii=False, separators=(",", ":"))
