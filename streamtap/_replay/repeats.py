"""Notices a log that has every event twice, as from two handlers, or raw and then parsed.

Read as it stands, it gives each word twice, and with no ids nothing would show that. The copies are
not dropped, as a model may well say "ha" twice. But no server also ends twice in the same words.
"""

from itertools import islice

from .._core.json import Unreadable, loads
from .._wire.dialects.sglang_generate import SGLangGenerate
from .items import Item
from .lookahead import Lookahead

_NEARBY_ITEMS = 8


class Repeats:
    """Follows one response's payloads for as long as they come in pairs."""

    def __init__(self) -> None:
        self.possible = True
        self._single: Item | None = None
        self._paired: Item | None = None
        self._varies = False
        """Not all the pairs are the same, as they are in a mock's `a a a a`."""

    def shown_by(self, item: Item, ahead: Lookahead) -> bool:
        """Whether this payload is an ending that comes twice, as all before it did."""
        is_numbered = item.cues.numbered and item.cues.position is not None
        if is_numbered or item.dialect == SGLangGenerate.name:
            self.possible = False  # these count their events, so their readers know a copy
            return False
        single, self._single = self._single, None
        if single is not None:
            self.possible = _are_alike(single, item)
            self._varies |= self._paired is not None and not _are_alike(self._paired, item)
            self._paired = item
            return False
        self._single = item
        if not (self._varies and (item.cues.finished or item.cues.ends)):
            return False
        nearby = islice(ahead.upcoming(_NEARBY_ITEMS), _NEARBY_ITEMS)
        return any(_are_alike(item, other) for other in nearby)


def _are_alike(one: Item, other: Item) -> bool:
    try:
        return one.cues == other.cues and loads(one.event.data) == loads(other.event.data)
    except Unreadable:
        return False
