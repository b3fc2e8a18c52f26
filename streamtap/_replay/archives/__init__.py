"""HAR files and VCR cassettes: lists of HTTP round trips, read one entry at a time."""

import re
from collections.abc import Iterator

from ..._core.json import Unreadable
from ..items import Item
from ..round_trips import ArchiveEntry, round_trip_of
from .json_list import json_entries
from .yaml_list import yaml_entries

__all__ = ["archived_items"]

# The key must be one of the first object in the file, which a title may precede.
_FIRST_OBJECT = rb'(?:[^{]|\{(?!\s*"))*+\{[^{]*'
_HAR = re.compile(
    _FIRST_OBJECT + rb'"log"\s*:\s*\{\s*"(?:version|creator|pages|entries|browser|_|com)'
)
_JSON_CASSETTE = re.compile(_FIRST_OBJECT + rb'"(?:http_)?interactions"\s*:\s*\[')
_YAML_CASSETTE = re.compile(rb"""^(?:\xef\xbb\xbf)?["']?(?:http_)?interactions["']?:""", re.M)


def archived_items(head: bytes, chunks: Iterator[bytes]) -> Iterator[Item] | None:
    """The items of a log that starts with `head`, or `None` if it is not an archive."""
    entries = _entries(head, chunks)
    return None if entries is None else map(_item, entries)


def _item(entry: ArchiveEntry) -> Item:
    try:
        if entry.damage is not None:
            raise Unreadable(entry.damage)
        return Item("round_trip", entry.line, round_trip=round_trip_of(entry.value))
    except Unreadable as reason:
        return Item("skipped", entry.line, reason=f"an exchange is unreadable, because {reason}")


def _entries(head: bytes, chunks: Iterator[bytes]) -> Iterator[ArchiveEntry] | None:
    if _HAR.match(head):
        return json_entries(chunks, rb"entries")
    if _JSON_CASSETTE.match(head):
        return json_entries(chunks, rb"(?:http_)?interactions")
    if _YAML_CASSETTE.search(head.replace(b"\r", b"\n")):
        return yaml_entries(chunks, _YAML_CASSETTE)
    return None
