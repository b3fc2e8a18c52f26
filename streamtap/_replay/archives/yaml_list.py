"""The items of a cassette's list, each parsed alone, so that a damaged one costs no other.

interactions:
- request: ...      an item begins at a dash as far in as the list's first
  response:
    - ...           a dash further in is part of the item
version: 1          a key of the top level ends the list
"""

import re
from collections.abc import Iterator
from itertools import chain

from ..._core.json import Unreadable
from ..decoding import line_batches
from ..notices import LogError
from ..round_trips import MAX_ENTRY_BYTES, TOO_LARGE, ArchiveEntry

_DASH = re.compile(rb"[ \t]*-(?:\s|$)")


def yaml_entries(chunks: Iterator[bytes], key: re.Pattern[bytes]) -> Iterator[ArchiveEntry]:
    """The entries of each list whose line matches `key`."""
    try:
        from .yaml_loader import Cassette
    except ImportError as error:
        raise LogError("it is a VCR cassette, which needs streamtap's `yaml` extra") from error
    cassette = Cassette()
    for item in _list_items(chunks, key):
        try:
            yield ArchiveEntry(item.line, cassette.load_item(item.text()))
        except Unreadable as reason:
            yield ArchiveEntry(item.line, damage=str(reason))


class _ListItem:
    def __init__(self, line: int) -> None:
        self.line = line
        self._text = bytearray()
        self._is_too_large = False

    def add(self, line: bytes | None) -> None:
        if line is None or len(self._text) > MAX_ENTRY_BYTES:
            self._is_too_large = True
        else:
            self._text += line + b"\n"

    def text(self) -> bytes:
        if self._is_too_large:
            raise Unreadable(TOO_LARGE)
        return bytes(self._text)


def _list_items(chunks: Iterator[bytes], key: re.Pattern[bytes]) -> Iterator[_ListItem]:
    item: _ListItem | None = None
    in_list, indent = False, None
    for number, line in enumerate(chain.from_iterable(line_batches(chunks, MAX_ENTRY_BYTES)), 1):
        previous = item
        if line is not None and _is_top_level_key(line):
            item, in_list, indent = None, bool(key.match(line)), None
        elif line is not None and in_list and _DASH.match(line):
            if indent is None:
                indent = line.index(b"-")
            if line.index(b"-") == indent:
                item = _ListItem(number)
        if previous is not None and previous is not item:
            yield previous
        if item is not None:
            item.add(line)
    if item is not None:
        yield item


def _is_top_level_key(line: bytes) -> bool:
    return line[:1] not in b" \t-#\r"
