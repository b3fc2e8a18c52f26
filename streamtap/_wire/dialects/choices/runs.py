"""Gathers the ordinary events of a stream that has a `choices` list."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

from msgspec import Raw, Struct
from msgspec.json import Decoder

from ...._core.deltas import NOT_PAYLOADS, Event, Fault
from ...._core.findings import RESPONSES_MIXED
from ..ordinary import narrowed
from .wire import Chunk, Envelope

_OBJECTS = Literal["chat.completion.chunk", "chat.completion", "text_completion", ""]
_FEW = 8
_LEARN_EVERY = 32  # events that do not fit the frame, as some servers make each one differ


class Run(Struct):
    """One choice's ordinary events that have been decoded and not yet read."""

    id: Any
    choices: list[Any] = []

    def cut(self) -> "Run":
        """Hand over what is held, and go on empty."""
        held, self.choices = Run(self.id, self.choices), []
        return held


class RunTypes:
    """What a dialect's ordinary event is: one such `choice`, and perhaps a running count.

    `commonest` is a smaller type for the same choice, which is tried first.
    """

    def __init__(self, choice: type[Struct], commonest: type[Struct] | None = None) -> None:
        text = dict.fromkeys(["id", "request_id", "model", "system_fingerprint"], str | None)
        one: Any = tuple[choice]  # type: ignore[valid-type]
        chunk = narrowed(
            Chunk, Envelope, keep=["usage"], choices=one, object=_OBJECTS | None, **text
        )
        self.decode_chunk = Decoder(chunk).decode
        self.decode_choice: Callable[[bytes], Any] = Decoder(choice).decode
        self.decode_commonest: Callable[[bytes], Any] = Decoder(commonest or choice).decode


class _Frame(Struct, frozen=True):
    head: bytes
    tail: bytes
    size: int
    """Of both together."""
    choice: int
    run: Run
    """That of the choice whose event it was learnt from."""


_NO_FRAME = _Frame(b"", b"", -1, 0, Run(None))


class _Undecoded(Struct):
    choices: tuple[Raw]


_UNDECODED = Decoder(_Undecoded)


class Runs:
    """Knows which choices are under way, and holds their runs.

    A choice is under way once it has said something under the same id as its event before, and
    until it finishes or the id changes. Only then can an event be ordinary: its choice is known,
    its first token has been timed, and nothing about it needs reporting.

    Most servers write the very same bytes around each event's choice. That is the frame, here
    `{"id":"c1","model":"m","choices":[` and `]}`. An event in a frame that has been checked once
    has the same id and no other field, so only its choice is decoded, which saves a third.
    """

    def __init__(self, types: RunTypes) -> None:
        self._types = types
        self._decode_choice = types.decode_commonest
        self._ended: list[tuple[Run, Any]] = []  # each with the chunk whose count ended it
        self._frame = _NO_FRAME
        self.known_names: tuple[Any, ...] = ()
        """The model and fingerprint of the event last read in full."""
        self._misfits = 0
        self._last_ids: dict[int, Any] = {}
        self._finished: set[int] = set()
        self._under_way: dict[int, Run] = {}

    def take(self, events: Sequence[Event]) -> int:
        """Hold events up to the first that is not ordinary, and return how many those are."""
        taken = 0
        for event in events:
            # The first has gone alone, so that a stream with few ordinary events wastes little.
            if taken == 1 and len(events) > _FEW and self._take_all(events[1:]):
                return len(events)
            if event.event in NOT_PAYLOADS:
                break
            data, frame = event.data, self._frame
            inside = data.removeprefix(frame.head).removesuffix(frame.tail)
            if len(data) - len(inside) == frame.size:
                try:
                    choice = self._decode_choice(inside)
                except (ValueError, RecursionError):
                    if not self._take_unframed(data):
                        break
                    self._decode_choice = self._types.decode_choice  # this server adds some field
                else:
                    if choice.index == frame.choice:
                        frame.run.choices.append(choice)
                    elif not self._take_choice(choice, frame.run.id):
                        break
            elif not self._take_unframed(data):
                break
            taken += 1
        return taken

    def _take_all(self, events: Sequence[Event]) -> bool:
        """`take` in fewer steps, if every event is in the frame and of the frame's choice."""
        frame, head, tail = self._frame, self._frame.head, self._frame.tail
        datas = [event.data for event in events if event.event not in NOT_PAYLOADS]
        insides = [data.removeprefix(head).removesuffix(tail) for data in datas]
        if sum(map(len, datas)) - sum(map(len, insides)) != frame.size * len(events):
            return False
        try:
            choices = list(map(self._decode_choice, insides))
        except (ValueError, RecursionError):
            return False
        if {choice.index for choice in choices} != {frame.choice}:
            return False
        frame.run.choices += choices
        return True

    def _take_choice(self, choice: Any, id: Any) -> bool:
        run = self._under_way.get(choice.index)
        if run is None or run.id != id:
            return False
        run.choices.append(choice)
        return True

    def _take_unframed(self, data: bytes) -> bool:
        if not self._under_way:
            return False
        try:
            chunk = self._types.decode_chunk(data)
        except (ValueError, RecursionError):
            return False
        (choice,) = chunk.choices
        if any(
            name and name not in self.known_names
            for name in (chunk.model, chunk.system_fingerprint)
        ):
            return False
        if not self._take_choice(choice, chunk.id or chunk.request_id):
            return False
        if chunk.usage is not None:
            # A running count is about the tokens so far, so it ends the run.
            self._ended.append((self._under_way[choice.index].cut(), chunk))
            return True
        if self._misfits % _LEARN_EVERY == 0:
            head, *rest = data.split(bytes(_UNDECODED.decode(data).choices[0]))
            if len(rest) == 1:  # or else the choice's bytes stand somewhere else as well
                size = len(head) + len(rest[0])
                self._frame = _Frame(
                    head, rest[0], size, choice.index, self._under_way[choice.index]
                )
        self._misfits += 1
        return True

    def drain(self) -> list[tuple[Run, Any]]:
        """The runs held, each with the chunk that has its count, or `None`."""
        ended, self._ended = self._ended, []
        return ended + [(run.cut(), None) for run in self._under_way.values() if run.choices]

    def begins_again(self, index: int, id: Any, *, has_prompt: bool) -> list[Fault]:
        """Check an event that opens a choice and says nothing, as a stream's first event does.

        Some servers repeat the role in every event, and some give each event a new id. But one
        that has kept its id does not change it, and none sends the prompt's ids in the middle.
        """
        run = self._under_way.get(index)
        if run is None or not (has_prompt or (id and id != run.id)):
            return []
        return [RESPONSES_MIXED.fault("A reply begins again after it has said something", index)]

    def learn(self, index: int, id: Any, *, spoke: bool, finished: bool) -> None:
        """Learn from an event that was read in full."""
        steady = index in self._last_ids and self._last_ids[index] == id
        self._last_ids[index] = id
        if finished:
            self._finished.add(index)
        if index in self._finished or not steady:
            if self._under_way.pop(index, None) is self._frame.run:
                self._frame, self._misfits = _NO_FRAME, 0
        elif spoke and index not in self._under_way:
            self._under_way[index] = Run(id)
