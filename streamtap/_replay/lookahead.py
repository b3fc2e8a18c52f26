"""A log's items, with a bounded view of those to come."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Self

from .items import Item

_MAX_ITEMS = 20_000
_MAX_BYTES = 8 << 20


class Lookahead:
    """Reads ahead only when asked, so a plain log is still read one event at a time."""

    def __init__(self, items: Iterator[Item]) -> None:
        self._items = items
        self._ahead: deque[Item] = deque()
        self._bytes = 0
        self._by_id: defaultdict[str, deque[Item]] = defaultdict(deque)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Item:
        if not self._ahead:
            return next(self._items)
        item = self._ahead.popleft()
        self._bytes -= item.size
        for id in _ids(item):
            self._by_id[id].popleft()
            if not self._by_id[id]:
                del self._by_id[id]
        return item

    @property
    def is_empty(self) -> bool:
        return not self._ahead

    def upcoming(self, most: int = _MAX_ITEMS) -> Iterable[Item]:
        while len(self._ahead) < most and self._bytes < _MAX_BYTES:
            if (item := next(self._items, None)) is None:
                break
            self._ahead.append(item)
            self._bytes += item.size
            for id in _ids(item):
                self._by_id[id].append(item)
        return self._ahead

    def nearest(self, count: int) -> Iterable[Item]:
        return islice(self.upcoming(count), count)

    def naming(self, id: str) -> Sequence[Item]:
        """The upcoming items that have this id of a response, or list it among their parts."""
        self.upcoming()
        return self._by_id.get(id, ())


def _ids(item: Item) -> tuple[str, ...]:
    return () if item.facts.id is None else (item.facts.id, *item.facts.parts)
