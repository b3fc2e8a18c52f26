"""The items of a cassette's list, each parsed alone, so that a damaged one costs no other."""

import re
from collections.abc import Iterator
from functools import cache
from itertools import chain
from typing import Any

from ..._core.limits import MAX_NESTING
from ..decoding import line_batches
from ..notices import LogError
from ..round_trips import MAX_ENTRY_BYTES, TOO_LARGE, ArchiveEntry

_DASH = re.compile(rb"[ \t]*-(?:\s|$)")
# An alias costs three bytes and stands for a value of any size, which may hold aliases itself. So
# all that a file's aliases stand for may come to this much, and this many times what was read.
_FREE_ALIAS_BYTES = 16 << 20
_ALIAS_FACTOR = 32
_NODE_BYTES = 8  # so that a value with no text is not free


class _AliasesTooLarge(Exception):
    pass


def yaml_entries(chunks: Iterator[bytes], key: re.Pattern[bytes]) -> Iterator[ArchiveEntry]:
    builder = _Builder()
    for line, text in _items(chunks, key):
        yield ArchiveEntry(line, damage=TOO_LARGE) if text is None else builder.entry(line, text)


def _items(chunks: Iterator[bytes], key: re.Pattern[bytes]) -> Iterator[tuple[int, bytes | None]]:
    lines = enumerate(chain.from_iterable(line_batches(chunks, MAX_ENTRY_BYTES)), 1)
    start, indent, listing = 0, None, False
    text: bytearray | None = None
    for number, line in lines:
        if line is not None and line[:1] not in b" \t-#\r":  # a key of the top level
            listing, indent, begins = bool(key.match(line)), None, False
        elif listing and line is not None and _DASH.match(line):
            indent = line.index(b"-") if indent is None else indent
            begins = line.index(b"-") == indent
        else:
            begins = False
        if start and (begins or indent is None):
            yield start, bytes(text) if text else None
            start = 0
        if begins:
            start, text = number, bytearray()
        if line is None or text is None or len(text) > MAX_ENTRY_BYTES:
            text = None
        elif start:
            text += line + b"\n"
    if start:
        yield start, bytes(text) if text else None


class _Builder:
    """Builds values from the parser's events.

    The library's own loader forgets anchors between items, cannot bound aliases, and crashes on
    deep nesting. Tags on collections, which Ruby and old vcrpy write, are ignored.
    """

    def __init__(self) -> None:
        self._yaml, self._loader = _library()
        self._anchors: dict[str, tuple[Any, int]] = {}
        """Each value, with its size when written out in full."""
        self._allowance = _FREE_ALIAS_BYTES

    def entry(self, line: int, text: bytes) -> ArchiveEntry:
        self._allowance += _ALIAS_FACTOR * len(text)
        try:
            parser = self._loader(text)
            parser.get_event(), parser.get_event()  # the starts of the stream and the document
            return ArchiveEntry(line, self._value(parser, 0)[0][-1])
        except _AliasesTooLarge:
            what = f"its YAML aliases expand to over {_ALIAS_FACTOR} times the size of the file"
            return ArchiveEntry(line, damage=what)
        except (self._yaml.YAMLError, ValueError, TypeError, LookupError, AttributeError) as error:
            reason = getattr(error, "problem", None) or str(error).partition("\n")[0]
            return ArchiveEntry(line, damage=f"it is not valid YAML ({reason})")

    def _value(self, parser: Any, depth: int) -> tuple[Any, int]:
        event = parser.get_event()
        if isinstance(event, self._yaml.AliasEvent):
            return self._aliased(event.anchor)
        if isinstance(event, self._yaml.ScalarEvent):
            value, size = self._scalar(parser, event), len(event.value)
        else:
            value, size = self._collection(parser, event, depth + 1)
        if event.anchor is not None:
            self._anchors[event.anchor] = value, size + _NODE_BYTES
        return value, size + _NODE_BYTES

    def _aliased(self, anchor: str) -> tuple[Any, int]:
        if anchor not in self._anchors:
            raise ValueError(f"the alias {anchor!r:.40} has no anchor")
        value, size = self._anchors[anchor]
        if size > self._allowance:
            raise _AliasesTooLarge
        self._allowance -= size
        return value, size

    def _scalar(self, parser: Any, event: Any) -> Any:
        tag = "tag:yaml.org,2002:binary" if event.tag == "!binary" else event.tag
        if tag in (None, "!"):
            tag = parser.resolve(self._yaml.ScalarNode, event.value, event.implicit)
        if not tag.endswith((":null", ":bool", ":int", ":float", ":binary")):
            return event.value
        return parser.yaml_constructors[tag](parser, self._yaml.ScalarNode(tag, event.value))

    def _collection(self, parser: Any, start: Any, depth: int) -> tuple[Any, int]:
        if depth > MAX_NESTING:
            raise ValueError("it nests too deep")
        values, size = [], 0
        while not isinstance(parser.peek_event(), self._yaml.CollectionEndEvent):
            value, more = self._value(parser, depth)
            values.append(value)
            size += more
        parser.get_event()
        if isinstance(start, self._yaml.SequenceStartEvent):
            return values, size
        mapping = dict(zip(values[::2], values[1::2], strict=True))
        merged = mapping.pop("<<", [])
        for other in merged if isinstance(merged, list) else [merged]:
            mapping = {**other, **mapping}
        return mapping, size


@cache
def _library() -> tuple[Any, Any]:
    try:
        import yaml
    except ImportError as error:
        raise LogError("it is a VCR cassette, which needs streamtap's `yaml` extra") from error
    return yaml, getattr(yaml, "CSafeLoader", yaml.SafeLoader)
