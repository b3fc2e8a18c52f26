"""The `Ledger`: where live calls put their records."""

import threading
import warnings
import weakref
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol, Self

from .._core.errors import Error, UsageError
from .._core.labels import current_labels
from .._core.record import Record
from .._rollouts.prefix import Match, Prefix, PrefixSearch
from .episodes.episode import Episode
from .episodes.strays import Strays
from .errors import log
from .folder.store import FolderStore
from .format.codec import RawCall
from .format.episode_entries import draft_entry
from .parents import find_parent
from .reader import Reader
from .reading import StrPath, as_path, check_label
from .sink import Sink
from .sink_store import NoSink, SinkReader, as_store
from .sqlite.store import SqliteStore
from .store import Limits, Store
from .writer import lifetime
from .writer.commit import Commit
from .writer.stats import Stats
from .writer.thread import Writer

_NO_MESSAGES = (
    "This ledger keeps messages, but the record has none: "
    "pass keep_messages=True to the `Capture` or `replay` that makes it"
)


class Sealable(Protocol):
    def seal(self) -> object: ...


class Ledger:
    """Stores records, on a thread of its own. Share one between all threads and tasks.

    A failing disk never breaks a stream: the loss is counted in `lost`, logged once, and raised by
    `close`. Writing resumes when the disk does. A ledger that is still open at exit is closed then.

    Args:
        path: A directory for JSON Lines, a path that ends in `.db` for SQLite, or a `Sink`.
        commit_timeout: The longest time, in seconds, that the end of a stream waits to be stored.
        strict: Raise on a fault in capture or storage, instead of letting the stream go on.
        fsync: Make each commit survive a power cut, and not only the process being killed.
        keep_messages: Also store what each request adds to its conversation, and its tools.
        keep_raw: Also store each live call's request and response bodies, for `read_raw`.
        max_file_bytes: For a folder, the size at which to start a new file. By default, 256 MiB.

    Raises:
        Error: No ledger can be made at `path`, or it holds one in a newer format.
    """

    def __init__(
        self,
        path: StrPath | Sink,
        *,
        commit_timeout: float = 1.0,
        strict: bool = False,
        fsync: bool = False,
        keep_messages: bool = False,
        keep_raw: bool = False,
        max_file_bytes: int | None = None,
    ) -> None:
        if not isinstance(commit_timeout, int | float) or not commit_timeout >= 0:
            raise UsageError(f"commit_timeout must be 0 or more seconds, not {commit_timeout!r}")
        self._store = _open_store(path, fsync=fsync, keep_raw=keep_raw, max_bytes=max_file_bytes)
        self._commit_timeout = commit_timeout
        self._strict = strict
        self._keep_messages = keep_messages
        self._keep_raw = keep_raw
        self._closed = False
        self._strays = Strays()
        self._running: Writer | None
        self._starting: threading.RLock
        self._reset()
        self._writer()
        lifetime.open_ledgers.add(self)

    @property
    def lost(self) -> int:
        """How many records this process could not store."""
        return self._running.lost if self._running else 0

    def stats(self) -> Stats:
        """What this process has given the ledger so far. It does no I/O, and waits for nothing."""
        return self._running.stats() if self._running else Stats()

    def write(self, record: Record) -> None:
        """Store a finished record, and wait for that as the end of a stream does.

        On an event loop use `stages.LedgerSink`, which does not wait.
        """
        check_record(record)
        if self._closed:
            raise UsageError("this ledger is closed")
        if self._keep_messages and _lacks_its_messages(record):
            warnings.warn(_NO_MESSAGES, stacklevel=2)
        self._commit(record).wait()

    def episode(
        self,
        *,
        group: str | None = None,
        rollout: str | None = None,
        labels: Mapping[str, str] | None = None,
        sampling: Mapping[str, Any] | None = None,
        train: bool = True,
    ) -> Episode:
        """Open an episode, or take up the one whose id is `rollout`. Use it as a `with` block.

        Args:
            group: The episodes that a trainer compares with each other, such as those of one task.
            rollout: Its id, which is the `rollout` label of its calls. By default, a new one.
                An id is one attempt, so a block refuses one that has calls or an end.
            labels: More labels for its calls, its rollout and its rows.
            sampling: Settings that its steered calls get in place of the agent's, such as
                `temperature`. It also takes `model`, and `max_tokens` as a cap.
            train: False for an evaluation, which is in no group and is never trained on.

        Raises:
            Error: The ledger is closed, or is a `Sink` that cannot hold episodes.
        """
        episode = Episode(
            self, group=group, rollout=rollout, labels=labels, sampling=sampling, train=train
        )
        return episode._announce()

    def prefix(
        self, request: Mapping[str, Any] | bytes | str, *, rollout: str | None = None
    ) -> Prefix:
        """The exact prompt and completion ids of the call that `request` continues.

        It reads the ledger, so on an event loop run it in a thread. Records that are still queued
        count. `rollout` defaults to the label in force.
        """
        return self._match(PrefixSearch(request), rollout).prefix

    def close(self) -> None:
        """Seal the taps that are still open, and store what is queued. Closing again does nothing.

        Raises:
            Error: Records were lost, now or earlier. It waits for as long as storage moves, and
                gives up on storage that gets nothing done for 10 s.
        """
        with self._closing:
            if self._closed:
                return
            self._closed = True
            try:
                self._seal_tracked()
            finally:
                lifetime.open_ledgers.discard(self)
                if self._running is not None:
                    self._running.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self.close()
        except Error as loss:
            if error is None:
                raise
            log.error("On closing the ledger: %s", loss)  # the caller's own exception comes first

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        import anyio.to_thread

        try:
            self._seal_tracked()  # here, as a tap belongs to its event loop's thread
        finally:
            with anyio.CancelScope(shield=True):
                await anyio.to_thread.run_sync(self.__exit__, kind, error, traceback)

    def __repr__(self) -> str:
        return f"Ledger({self._store!r})"

    def __reduce__(self) -> Any:
        raise UsageError("a Ledger cannot be pickled; pass its path, and open one in each process")

    # For the rest of the package. `_begin` and `_commit` never block, and never raise.

    def _begin(self, mark: Record) -> Commit:
        self._strays.see(mark, finished=False)
        return self._writer().begin(mark)

    def _commit(self, record: Record, *, raw: RawCall | None = None) -> Commit:
        self._strays.see(record, finished=True)
        return self._writer().commit(record, raw if self._keep_raw else None)

    def _write_entry(self, rollout: str | None, body: Any, *, numbered: bool = True) -> Commit:
        """Queue an entry about an episode, behind all that is queued already."""
        self._check_holds_episodes()
        return self._writer().write_entry(draft_entry(rollout, body, numbered=numbered))

    def _check_holds_episodes(self) -> None:
        if self._closed:
            raise UsageError("this ledger is closed")
        if not self._store.holds_episodes:
            raise UsageError(
                f"the sink {self._store!r} cannot hold episodes: "
                "it needs the methods write_episodes and read_episodes"
            )

    def _may_have_episodes(self) -> bool:
        return self._store.holds_episodes

    def _wait_for_queued_start(self) -> None:
        """An episode that is opened on an event loop does not wait for its start to be stored."""
        if (start := self._queued_start) is not None:
            with suppress(Error):  # the episode's own next step reports it
                start.wait_stored()

    def _flush(self) -> Commit:
        """Settles when all that is queued now has been stored, or counted as lost."""
        return self._writer().write_entry(None)

    def _queued(self) -> list[Record]:
        return self._running.queued() if self._running else []

    def _reader(self) -> Reader:
        return SinkReader(NoSink()) if self._store.is_gone() else self._store.reader()

    def _track(self, tap: Sealable) -> None:
        """Have `close` seal `tap`, which is held weakly."""
        key, tracked = id(tap), self._tracked
        tracked[key] = weakref.ref(tap, lambda _: tracked.pop(key, None))

    def _untrack(self, tap: Sealable) -> None:
        self._tracked.pop(id(tap), None)

    def _match(self, search: PrefixSearch, rollout: str | None) -> Match:
        """`prefix`, with what a splice must know of the parent."""
        check_label(rollout)
        rollout = current_labels().get("rollout") if rollout is None else rollout
        if not search.keys:
            return search.match(())
        queued = self._queued()
        with self._reader() as reader:
            return find_parent(search, rollout, reader, queued)

    def _seal_tracked(self) -> None:
        for key, reference in self._tracked.copy().items():
            if (tap := reference()) is not None:
                tap.seal()  # if another thread is ending it, this waits until it is queued
            self._tracked.pop(key, None)

    def _writer(self) -> Writer:
        """This process's writer. A forked child starts its own only if it has work for it."""
        if self._running is None:
            with self._starting:
                if self._running is None:
                    lifetime.drain_when_worker_exits()
                    self._running = Writer(
                        self._store, commit_timeout=self._commit_timeout, strict=self._strict
                    )
        return self._running

    def _reset(self) -> None:
        self._running = None
        self._queued_start: Commit | None = None
        self._strays.reset()
        self._tracked: dict[int, weakref.ref[Sealable]] = {}
        self._starting = threading.RLock()
        self._closing = threading.RLock()

    def _forked(self) -> None:
        """The queue, the open taps and the file are the parent's to finish."""
        self._reset()
        self._store = self._store.for_child()


def check_record(record: object) -> None:
    if not isinstance(record, Record):
        raise UsageError(f"a ledger stores Records, not {type(record).__name__}")
    current_labels(record.labels)  # raises unless they are strings


def _lacks_its_messages(record: Record) -> bool:
    asked = record.conversation
    return record.messages is None and asked is not None and bool(asked.opening)


def _open_store(
    path: StrPath | Sink, *, fsync: bool, keep_raw: bool, max_bytes: int | None
) -> Store:
    if max_bytes is not None:
        if type(max_bytes) is not int or max_bytes < 1:
            raise UsageError(f"max_file_bytes must be a whole number above 0, not {max_bytes!r}")
        if isinstance(path, Sink) or as_path(path).suffix == ".db":
            raise UsageError("max_file_bytes applies to a folder; to keep a .db small, use prune")
    if isinstance(path, Sink):
        if fsync or keep_raw:
            raise UsageError("fsync and keep_raw apply to a ledger at a path, not to your own Sink")
        return as_store(path)
    limits = Limits() if max_bytes is None else Limits(file_bytes=max_bytes)
    return store_at(as_path(path), limits, fsync=fsync)


def store_at(path: Path, limits: Limits, *, fsync: bool = False) -> Store:
    store = (SqliteStore if path.suffix == ".db" else FolderStore)(path, limits, fsync=fsync)
    store.create()
    return store
