"""What a dialect is, and the checked wire types that all of them use."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, NamedTuple

from msgspec import Meta

from ..._core.deltas import Delta, Event, Snapshot
from ..._core.findings import EVENT_UNREADABLE
from ..._core.limits import MAX_CHOICES, MAX_COUNT
from .routing import RoutingFacts

Index = Annotated[int, Meta(ge=0, lt=MAX_CHOICES)]
Size = Annotated[int, Meta(ge=0, le=MAX_COUNT)]


class Dialect(ABC):
    """One wire format. Subclass it, and pass the class wherever `dialect=` takes a name.

    An instance is made, with no arguments, for each response. `[DONE]`, keep-alives and events
    named `error` are handled for you.
    """

    name: ClassVar[str]
    """What `Record.dialect` says."""
    paths: ClassVar[tuple[str | re.Pattern[str], ...]] = ()
    """How the URL paths of its calls end, such as `/v2/chat`. `attach` and the middleware record
    a POST to any of them."""

    @abstractmethod
    def read(self, event: Event) -> list[Delta]:
        """Return the event's deltas, or raise `ValueError` if it cannot be understood.

        Give a choice's steps first, then its finish reason, then its count: a count is final only
        once the choice has finished. A body that is not streamed comes as one event.
        """

    def close(self) -> list[Delta]:
        """Return whatever is still held when the body ends."""
        return []

    @staticmethod
    def request_as_chat(request: dict[str, Any]) -> Mapping[str, Any]:
        """The request under the names of OpenAI's Chat, if this format has others.

        Sampling settings are read from the result, and so are the messages that link calls. The
        request that is sent does not change. Leave the values inside `request` as they are.
        """
        return request


class RequestShape(NamedTuple):
    """The fields in which a dialect's requests keep each thing."""

    conversation: tuple[str, ...] = ()
    system: tuple[str, ...] = ()
    prompt: tuple[str, ...] = ()
    """Text or ids, or a batch of them."""
    prompt_ids: tuple[str, ...] = ()
    """Those of the prompt's fields that the server reads ids from."""
    settings: tuple[str, ...] = ()
    """Objects that hold sampling settings, beside the request's top level."""


class BuiltinDialect(Dialect):
    """A dialect that is found by detection. Its `read` raises `Unreadable`, and nothing else."""

    request: ClassVar[RequestShape] = RequestShape()
    ends_with_done: ClassVar[bool] = False
    """Its streams have no terminal event but `[DONE]`."""

    @staticmethod
    @abstractmethod
    def recognises(payload: dict[str, Any]) -> bool:
        """Whether this payload, from anywhere in a stream, can only be of this dialect."""

    @staticmethod
    def routing_facts(payload: dict[str, Any]) -> RoutingFacts:
        """What tells this payload's response from others in a log. It must take any JSON."""
        return RoutingFacts()

    def take_run(self, events: Sequence[Event]) -> int:
        """Hold the leading events that are ordinary (see `ordinary.py`), and return how many.

        They come out of `end_run`, which is called before the next `read` and before `close`.
        """
        return 0

    def end_run(self) -> list[Delta]:
        """Deltas that merge to just what `read` would have made of the held events."""
        return []


class IndexCheck:
    """Reports an event whose choice can only be guessed.

    Some servers leave out the index of their only choice, and to take that for 0 is safe. In two
    cases it is not:

    - Another event names a choice above 0. With `n=2`, an event with no index could be either's.
    - Other events have an index, and this one has tokens and none. Such a server does write
      indexes, so this one was lost, and the other choice may be one whose events never came.

    An event with no tokens is forgiven the second, as gateways add bare ones to greet or finish.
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
