"""Moves items through a line of stages. `Capture` and `pipe` are both this, with an end added.

Invariants:
- A stage that has raised is fed nothing more, as it may have lost a token. What it gave before
  then goes on, and a fault tells the merger, so the record keeps what had come and is not `exact`.
- Every stage is closed once, in order, whatever the others do.
- A stage's failure never leaves here as an exception. The owner finds it in `failures`.
"""

from collections.abc import Awaitable, Callable, Generator, Iterable, Iterator, Sequence
from functools import partial
from inspect import isawaitable
from types import coroutine
from typing import Any, NamedTuple, Protocol

from .._core.deltas import Fault
from .._core.errors import UsageError
from .._core.findings import CAPTURE_FAULT, STAGE_FAILED
from ._body import BodyParser
from ._detector import DialectDetector
from ._merger import DeltaMerger
from ._reconciler import TokenReconciler
from ._sse import SSEParser

_OWN_STAGES = (BodyParser, SSEParser, DialectDetector, DeltaMerger, TokenReconciler)

FeedAll = Callable[[Sequence[Any], list[Any]], None]
"""Feeds a stage many items in one call, and appends what it gives to the list."""


class Work(Protocol):
    """A generator that yields only when a stage has to be awaited.

    An async owner awaits it. A synchronous one, whose stages may not wait, runs it out with `for`.
    """

    def __iter__(self) -> Iterator[Any]: ...
    def __await__(self) -> Generator[Any, Any, None]: ...


class Stage(Protocol):
    """One step of the pipeline. It holds one stream's state. In `pipe`, it may be `async`."""

    def feed(self, item: Any, /) -> Iterable[Any] | Awaitable[Iterable[Any]]:
        """Take one item, and return the items for the next stage."""

    def close(self) -> Iterable[Any] | Awaitable[Iterable[Any]]:
        """The input has ended: return whatever is still held."""


class Failure(NamedTuple):
    stage: int
    """Its place in the line."""
    error: Exception
    fault: Fault
    in_record: bool
    """Whether the fault reached the merger in time to be among the record's findings."""


class Driver:
    """One stream's stages. `merger` is for a line that holds its merger inside a wrapper."""

    def __init__(
        self, stages: Sequence[Stage], *, may_wait: bool, merger: DeltaMerger | None = None
    ) -> None:
        self.stages = stages
        self.merger = next((s for s in stages if isinstance(s, DeltaMerger)), merger)
        self.output: list[Any] = []
        self.failures: list[Failure] = []
        self._may_wait = may_wait
        self._feeds = list(map(_feed_all_of, stages, [*stages[1:], None]))
        self._feeds.append(partial(_keep, self.output))
        self._closed = 0  # how many stages have been closed

    def place_of(self, kind: type) -> int | None:
        return next((at for at, stage in enumerate(self.stages) if isinstance(stage, kind)), None)

    def feed(self, items: Sequence[Any], at: int = 0) -> Work | None:
        """Give `items` to the stage at place `at`, and all that comes of them to those after it.

        Our own stages never wait, so they run at once. From the first other one, the rest of the
        work is returned.
        """
        while (feed_all := self._feeds[at]) is not None:
            given: list[Any] = []
            try:
                feed_all(items, given)
            except Exception as error:
                self._fail(at, error)
            if not given:
                return None
            items = given
            at += 1
        return self._feed_each(items, at)

    @coroutine
    def _feed_each(self, items: Sequence[Any], at: int) -> Generator[Any, Any, None]:
        given: list[Any] = []
        try:
            for item in items:
                result = self.stages[at].feed(item)
                given += result if type(result) is list else (yield from self._get(result))
        except Exception as error:
            self._fail(at, error)
        yield from self.feed(given, at + 1) or ()

    @coroutine
    def close(self) -> Generator[Any, Any, None]:
        """Close the stages that are still open. If this is interrupted, call it again."""
        while (at := self._closed) < len(self.stages):
            self._closed += 1
            try:
                held = list((yield from self._get(self.stages[at].close())))
            except Exception as error:
                self._fail(at, error)
            else:
                # What a user's stage held when it failed may be just what it was there to change.
                if self._feeds[at] is not _drop or type(self.stages[at]) in _OWN_STAGES:
                    yield from self.feed(held, at + 1) or ()

    def _get(self, result: Any) -> Generator[Any, Any, Iterable[Any]]:
        """The items that a stage's method gave."""
        if type(result) is not list and isawaitable(result):
            if not self._may_wait:
                getattr(result, "close", bool)()  # or Python warns that it was never awaited
                raise UsageError("it is async, which only `pipe` allows")
            result = yield from _awaited(result).__await__()
        # Bytes can be iterated too, and would go on as numbers.
        if not isinstance(result, Iterable) or isinstance(result, bytes | str):
            raise UsageError(f"it must return a list of items, not {type(result).__name__}")
        return result

    def _fail(self, at: int, error: Exception) -> None:
        self._feeds[at] = _drop
        fault = self._fault(self.stages[at], error)
        in_record = self.merger is not None and not self.merger._done
        if self.merger is not None:
            self.merger.feed(fault)
        self.failures.append(Failure(at, error, fault, in_record))

    def _fault(self, stage: Stage, error: Exception) -> Fault:
        if all(map(_is_ours, self.stages)):
            return CAPTURE_FAULT.fault(f"streamtap failed with {error!r:.200}")
        return STAGE_FAILED.fault(f"The stage {type(stage).__name__} {failed_with(error)}")


def failed_with(error: Exception) -> str:
    """The message of a user's exception is left out: it could quote what a stage was to redact."""
    detail = f": {error}" if type(error) is UsageError else ""
    return f"failed with {type(error).__name__}{detail}"


def _is_ours(stage: Stage) -> bool:
    return type(stage) in _OWN_STAGES and getattr(stage, "_is_ours", True)


def _feed_all_of(stage: Stage, following: Stage | None) -> FeedAll | None:
    """A quicker way than item by item, if there is one. A subclass's own `feed` must be called."""
    if type(stage) is BodyParser or type(stage) is DeltaMerger:
        return stage._feed_all
    # A run joins many events' tokens, as many as one read happened to hold. A user's stage should
    # see the same deltas however the bytes were cut, so only the merger is given runs.
    if type(stage) is DialectDetector and type(following) is DeltaMerger:
        return stage._feed_all
    return None


def _keep(output: list[Any], items: Sequence[Any], given: list[Any]) -> None:
    """Stands after the last stage."""
    output += items


def _drop(items: Sequence[Any], given: list[Any]) -> None:
    """Takes the place of a stage that has failed."""


async def _awaited(result: Awaitable[Any]) -> Any:
    return await result
