"""The protocol for a store of the user's own."""

from collections.abc import Iterable, Sequence
from typing import Protocol, runtime_checkable

from .._core.record import Record


@runtime_checkable
class Sink(Protocol):
    """A store for records. `streamtap.testing.SinkSuite` checks an implementation.

    A `Ledger` calls `write` and `close` from its writer thread, one at a time, so they may block.
    `read` can be called from another thread meanwhile.

    To hold episodes too, a sink needs two more methods. `write_episodes(entries)` stores a sequence
    of strings as `write` stores records, and `read_episodes()` gives all of them back, in order.
    """

    def write(self, marks: Sequence[Record], records: Sequence[Record], /) -> None:
        """Store begin marks and finished records, either of which may have been written before.

        Return once they would survive the process being killed. If this raises, the records count
        as lost, and it is called again with the next ones.
        """

    def read(self, rollout: str | None = None, /) -> Iterable[Record]:
        """One record for each id: the finished one if there is one, else its begin mark.

        With `rollout`, only the calls that have that `rollout` label.
        """

    def close(self) -> None:
        """Release what the sink holds. Nothing is written after this."""


@runtime_checkable
class EpisodeSink(Sink, Protocol):
    """A sink that can hold episodes."""

    def write_episodes(self, entries: Sequence[str], /) -> None: ...

    def read_episodes(self) -> Iterable[str]: ...
