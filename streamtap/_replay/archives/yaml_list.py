"""The items of a cassette's list, each parsed alone, so that a damaged one costs no other."""

import re
from collections.abc import Iterator
from functools import cache
from typing import Any

from ..._core.limits import MAX_NESTING
from ..decoding import split_lines
from ..notices import LogError
from .entries import MAX_ENTRY_BYTES, TOO_LARGE, Entry

_DASH = re.compile(rb"[ \t]*-(?:\s|$)")
_ANCHOR = re.compile(rb"[:-] &\w+\s")
_MAX_ANCHORED_BYTES = 1 << 20


def yaml_entries(chunks: Iterator[bytes], key: re.Pattern[bytes]) -> Iterator[Entry]:
    anchored = b""  # earlier items that a later one may refer to
    for line, text in _items(chunks, key):
        entry = Entry(line, damage=TOO_LARGE) if text is None else _parse(line, text)
        if text and entry.damage and anchored:
            entry = _parse(line, anchored + text)
        if text and not entry.damage and len(anchored) < _MAX_ANCHORED_BYTES:
            anchored += text if _ANCHOR.search(text) else b""
        yield entry


def _items(chunks: Iterator[bytes], key: re.Pattern[bytes]) -> Iterator[tuple[int, bytes | None]]:
    lines = enumerate(split_lines(chunks, MAX_ENTRY_BYTES), 1)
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


def _parse(line: int, text: bytes) -> Entry:
    yaml, loader = _library()
    try:
        _check_size(yaml.parse(text, loader), yaml)
        return Entry(line, yaml.load(text, loader)[-1])
    except (yaml.YAMLError, ValueError, TypeError, LookupError, AttributeError) as error:
        reason = getattr(error, "problem", None) or str(error).partition("\n")[0]
        return Entry(line, damage=f"it is not valid YAML ({reason})")


def _check_size(events: Iterator[Any], yaml: Any) -> None:
    """Deep nesting crashes the C loader, and aliases of aliases double in size at each step."""
    anchors: list[str | None] = []
    for event in events:
        if isinstance(event, yaml.CollectionStartEvent):
            anchors.append(event.anchor)
        elif isinstance(event, yaml.CollectionEndEvent):
            anchors.pop()
        if len(anchors) > MAX_NESTING or (isinstance(event, yaml.AliasEvent) and any(anchors)):
            raise ValueError("it nests too deep")


@cache
def _library() -> tuple[Any, Any]:
    try:
        import yaml
    except ImportError as error:
        raise LogError("it is a VCR cassette, which needs streamtap's `yaml` extra") from error

    def construct_tagged(loader: Any, tag: str, node: Any) -> Any:
        """Ruby and old vcrpy write tags of their own. Only the data is kept."""
        if tag == "!binary":
            return loader.construct_yaml_binary(node)
        return loader.construct_scalar(node) if isinstance(node, yaml.ScalarNode) else None

    loader: Any = type("Loader", (getattr(yaml, "CSafeLoader", yaml.SafeLoader),), {})
    loader.add_multi_constructor("", construct_tagged)
    return yaml, loader
