"""Tells whoever is waiting how far a host's first look at a folder has got."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_on_indexing: ContextVar[Callable[[int, int], object] | None] = ContextVar(
    "streamtap.indexing", default=None
)


def report_indexing(done: int, total: int) -> None:
    if (callback := _on_indexing.get()) is not None:
        callback(done, total)


@contextmanager
def watching_indexing(callback: Callable[[int, int], object]) -> Iterator[None]:
    """While a look in this block reads much of a folder, say how many bytes of how many."""
    token = _on_indexing.set(callback)
    try:
        yield
    finally:
        _on_indexing.reset(token)
