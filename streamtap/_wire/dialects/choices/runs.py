"""Gathers the ordinary events of a stream that has a `choices` list."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

from msgspec import Struct
from msgspec.json import Decoder

from ...._core.deltas import NOT_PAYLOADS, Event, Fault
from ...._core.findings import RESPONSES_MIXED
from ..ordinary import narrowed
from .wire import Chunk, Envelope

_OBJECTS = Literal["chat.completion.chunk", "chat.completion", "text_completion", ""]


def ordinary_decoder(choice: type[Struct]) -> Callable[[bytes], Any]:
    """Decodes a chunk that has exactly one such choice, and perhaps a running count."""
    chunk = narrowed(
        Chunk,
        Envelope,
        keep=["usage"],
        ignore=["model", "system_fingerprint"],  # the opening events have given these
        id=str | None,
        request_id=str | None,
        object=_OBJECTS | None,
        choices=tuple[choice],  # type: ignore[valid-type]
    )
    return Decoder(chunk).decode


class Run(Struct):
    """One choice's ordinary events that have been decoded and not yet read."""

    id: Any
    choices: list[Any] = []


class Runs:
    """Knows which choices are under way, and holds their runs.

    A choice is under way once it has said something under the same id as its event before, and
    until it finishes or the id changes. Only then can an event be ordinary: its choice is known,
    its first token has been timed, and nothing about it needs reporting.
    """

    def __init__(self, decode: Callable[[bytes], Any]) -> None:
        self._decode = decode
        self._last_ids: dict[int, Any] = {}
        self._finished: set[int] = set()
        self.under_way: dict[int, Run] = {}

    def take(self, events: Sequence[Event], counted: Callable[[Any, Run], None]) -> int:
        """Hold events up to the first that is not ordinary, and return how many those are.

        A running count is about the tokens so far, so `counted` must read the run at once.
        """
        decode, find_run, taken = self._decode, self.under_way.get, 0
        for event in events if self.under_way else ():
            try:
                chunk = decode(event.data)
            except (ValueError, RecursionError):
                break
            (choice,) = chunk.choices
            run = find_run(choice.index)
            if run is None or run.id != (chunk.id or chunk.request_id):
                break
            if event.event in NOT_PAYLOADS:
                break
            run.choices.append(choice)
            if chunk.usage is not None:
                counted(chunk, run)
            taken += 1
        return taken

    def begins_again(self, index: int, id: Any, *, has_prompt: bool) -> list[Fault]:
        """Check an event that opens a choice and says nothing, as a stream's first event does.

        Some servers repeat the role in every event, and some give each event a new id. But one
        that has kept its id does not change it, and none sends the prompt's ids in the middle.
        """
        run = self.under_way.get(index)
        if run is None or not (has_prompt or (id and id != run.id)):
            return []
        return [RESPONSES_MIXED.fault("A reply begins again after it has said something", index)]

    def note(self, index: int, id: Any, *, spoke: bool, finished: bool) -> None:
        """Learn from an event that was read in full."""
        steady = index in self._last_ids and self._last_ids[index] == id
        self._last_ids[index] = id
        if finished:
            self._finished.add(index)
        if index in self._finished or not steady:
            self.under_way.pop(index, None)
        elif spoke:
            self.under_way[index] = Run(id)
