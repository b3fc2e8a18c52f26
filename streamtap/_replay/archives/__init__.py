"""HAR files and VCR cassettes: lists of HTTP exchanges, read one entry at a time."""

import re
from collections.abc import Iterator

from .entries import Entry
from .exchanges import Exchange, exchange_of
from .json_list import json_entries
from .yaml_list import yaml_entries

__all__ = ["Entry", "Exchange", "entries_of", "exchange_of"]

# The key must be one of the first object in the file, which a title may precede.
_FIRST_OBJECT = rb'(?:[^{]|\{(?!\s*"))*+\{[^{]*'
_HAR = re.compile(
    _FIRST_OBJECT + rb'"log"\s*:\s*\{\s*"(?:version|creator|pages|entries|browser|_|com)'
)
_JSON_CASSETTE = re.compile(_FIRST_OBJECT + rb'"(?:http_)?interactions"\s*:\s*\[')
_YAML_CASSETTE = re.compile(rb"""^(?:\xef\xbb\xbf)?["']?(?:http_)?interactions["']?:""", re.M)


def entries_of(head: bytes, chunks: Iterator[bytes]) -> Iterator[Entry] | None:
    """The entries of a log that starts with `head`, or `None` if it is not an archive."""
    if _HAR.match(head):
        return json_entries(chunks, rb"entries")
    if _JSON_CASSETTE.match(head):
        return json_entries(chunks, rb"(?:http_)?interactions")
    if _YAML_CASSETTE.search(head.replace(b"\r", b"\n")):
        return yaml_entries(chunks, _YAML_CASSETTE)
    return None
