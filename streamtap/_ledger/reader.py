"""The one interface by which a ledger is read, whatever holds it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

from .._core.record import Record
from .format.codec import RawCall
from .format.episode_entries import EpisodeEntry


class Filed(NamedTuple):
    """What a ledger holds of one call."""

    finished: bool
    """Whether its record is stored, and not only its begin mark."""
    file: int = 0
    """As `EpisodeEntry.file`."""


class RolloutEntries(NamedTuple):
    """What one `rollout` label had when a reader looked. Picklable, and small for a path."""

    rollout: str
    calls: int
    shared: tuple[str, ...]
    """The response ids of its records that also occur under another label."""
    content: Any
    """For `load_rollouts`: the places of its entries, or from a sink, what they hold."""


class Reader(ABC):
    """Cheap to open. It may not see what is written after that. Not for two threads at once."""

    in_order = True
    """Whether a stream's entries always arrive in order. A folder's files need not."""

    @abstractmethod
    def streams(self) -> dict[str, int]:
        """Each stream that has numbered entries, with its highest number."""

    @abstractmethod
    def stream_entries(
        self, stream: str, after: int, before: int | None = None
    ) -> Iterator[EpisodeEntry]:
        """The entries of one stream between two numbers, lazily and in order."""

    @abstractmethod
    def episode_entries(self, rollout: str | None) -> list[EpisodeEntry]:
        """The entries about one episode; for `None`, those about the ledger itself."""

    @abstractmethod
    def retired_streams(self, stream: str | None = None) -> list[EpisodeEntry]:
        """What `prune` has left of a stream that it took whole; for `None`, of every such one."""

    @abstractmethod
    def records(self, rollout: str | None) -> Iterator[Record]:
        """The calls with this label, without their episode; for `None`, those with no label."""

    @abstractmethod
    def calls(self, rollout: str) -> dict[str, Filed]:
        """The rollout's calls by id, without decoding any."""

    @abstractmethod
    def read(self, rollout: str | None) -> Iterator[Record]:
        """As `streamtap.read`, for which `None` means all, but without episodes."""

    @abstractmethod
    def raw_calls(self, rollout: str | None) -> Iterator[tuple[Record, RawCall]]:
        """As `read`, but only the calls whose bytes were kept."""

    @abstractmethod
    def by_rollout(self) -> Iterator[RolloutEntries]:
        """Each label that has calls or an episode, in the order of its first use."""

    @abstractmethod
    def offering(self, rollout: str | None, key: str, *, display: bool = False) -> Iterator[Record]:
        """The rollout's finished records that have `key` among their `offered_keys`, lazily."""

    @abstractmethod
    def rollouts_with_response(self, response_id: str) -> set[str | None]:
        """The labels under which a record has this response id. Of very many, only some."""

    @abstractmethod
    def other_recordings(self, response_id: str, rollout: str | None, limit: int) -> list[Record]:
        """Up to `limit` records with this response id and another label than `rollout`."""

    @abstractmethod
    def report_skipped(self) -> None:
        """Warn of the files and lines that are known to be unreadable."""

    @abstractmethod
    def close(self) -> None: ...

    def look_again(self) -> None:  # noqa: B027
        """From here on, see the ledger as it is now."""

    def episode_ids(self) -> list[str]:
        entries = (entry for stream in self.streams() for entry in self.stream_entries(stream, 0))
        return list(dict.fromkeys(entry.rollout for entry in entries if entry.rollout is not None))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
