"""What a dialect is, and the checked wire types that all of them use."""

from abc import ABC, abstractmethod
from typing import Annotated, Any, ClassVar

from msgspec import Meta

from ..._core.deltas import Delta, Event, Snapshot
from ..._core.findings import EVENT_UNREADABLE
from ..._core.limits import MAX_CHOICES, MAX_COUNT
from .cues import Cues

Index = Annotated[int, Meta(ge=0, lt=MAX_CHOICES)]
Size = Annotated[int, Meta(ge=0, le=MAX_COUNT)]


class Dialect(ABC):
    """Turns one stream's wire events into neutral deltas.

    Within an event, a choice's steps come first, then its finish reason, then its count: the
    merger takes a count as final only if the choice has finished.
    """

    name: ClassVar[str]
    ends_with_done: ClassVar[bool] = False
    """Its streams have no terminal event but `[DONE]`."""

    @staticmethod
    @abstractmethod
    def recognises(payload: dict[str, Any]) -> bool:
        """Whether this payload, from anywhere in a stream, can only be of this dialect."""

    @staticmethod
    def cues(payload: dict[str, Any]) -> Cues:
        """What tells this payload's response from others in a log. It must take any JSON."""
        return Cues()

    @abstractmethod
    def read(self, event: Event) -> list[Delta]:
        """Return the event's deltas, or raise `Unreadable`."""

    def close(self) -> list[Delta]:
        """Return whatever is still held when the body ends."""
        return []


class IndexCheck:
    """Some servers omit the index of their only choice. Otherwise, taking it for 0 is a guess.

    It is one if there are other choices, or if tokens lack the index that other events have.
    """

    def __init__(self) -> None:
        self._omitted = self._several = self._reported = False
        self._numbered = self._unnumbered_tokens = False

    def check(self, index: int | None, *, tokens: bool) -> list[Delta]:
        self._omitted |= index is None
        self._several |= bool(index)
        self._numbered |= index is not None
        self._unnumbered_tokens |= tokens and index is None
        guess = (self._omitted and self._several) or (self._unnumbered_tokens and self._numbered)
        if self._reported or not guess:
            return []
        self._reported = True
        return [EVENT_UNREADABLE.fault("An event does not say which of the choices it is for")]


def identity(**fields: object) -> list[Delta]:
    """Snapshots of fields such as `model`. Servers leave them blank or mistype them at no cost."""
    return [Snapshot(name, value) for name, value in fields.items() if value and type(value) is str]
