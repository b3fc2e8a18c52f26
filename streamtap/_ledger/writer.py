"""The one thread that calls a sink, and the bounded queue in front of it.

Invariants:

- `begin` and `commit` never block and never raise. The collector may call them on any thread,
  this one included, so the queue is a `SimpleQueue`, and the one lock is re-entrant and is never
  held during I/O.
- Every record ends up stored or counted as lost, exactly once.
- The begin mark of a lost record is kept and written when the sink recovers, so the hole shows.
"""

import logging
import threading
from collections import deque
from collections.abc import Sequence
from queue import SimpleQueue

from .._core.record import Record
from .codec import RawCall
from .commit import Commit
from .errors import PartlyStored, StorageError
from .jobs import Job, size_of
from .marks import is_mark, mark_for
from .sink import Sink
from .store import Store

QUEUE_BYTES = 128 << 20
BATCH_BYTES = 2 << 20
STALL_SECONDS = 10.0
"""How long `close` waits for a sink that gets nothing done."""
_MAX_OWED_MARKS = 50_000

log = logging.getLogger("streamtap")


class Writer:
    def __init__(self, sink: Sink, *, commit_timeout: float, strict: bool) -> None:
        self.sink = sink
        self.lost = 0
        self._commit_timeout = commit_timeout
        self._strict = strict
        self._queue: SimpleQueue[Job | None] = SimpleQueue()
        self._lock = threading.RLock()
        self._unsettled: dict[Job, None] = {}
        self._queued_bytes = 0
        self._begun: set[str] = set()
        self._owed_marks: deque[Record] = deque(maxlen=_MAX_OWED_MARKS)
        self._failure: BaseException | None = None
        self._close_failure: BaseException | None = None
        self._writes = 0
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="streamtap-ledger", daemon=True)
        self._thread.start()

    def begin(self, mark: Record) -> None:
        self._begun.add(mark.id)
        if self._enqueue(Job(mark, size_of(mark))) is not None:
            self._owed_marks.append(mark)

    def commit(self, record: Record, raw: RawCall | None = None) -> Commit:
        commit = Commit(self._commit_timeout, self._strict, self._thread)
        try:
            refusal = self._enqueue(Job(record, size_of(record, raw), commit, raw))
        except Exception as error:
            refusal = StorageError(f"the record is malformed: {error!r:.200}")
        if refusal is not None:
            self._lose(record, commit, refusal)
        return commit

    def queued(self) -> list[Record]:
        """The finished records that are not stored yet."""
        return [job.record for job in self._unsettled.copy() if job.commit is not None]

    def close(self) -> None:
        """Store what is queued, close the sink, and raise if anything was ever lost."""
        with self._lock:
            self._closed = True
            self._queue.put(None)
        if not self._drain():
            stall = StorageError(f"the ledger's storage did not answer for {STALL_SECONDS:g} s")
            self._settle(list(self._unsettled.copy()), stall)
        if self.lost:
            records = "1 record was" if self.lost == 1 else f"{self.lost} records were"
            raise StorageError(f"{records} lost: {_describe(self._failure)}") from self._failure
        if failure := self._close_failure:
            raise StorageError(f"closing failed: {_describe(failure)}") from failure

    def _drain(self) -> bool:
        while threading.current_thread() is not self._thread:
            writes = self._writes
            self._thread.join(STALL_SECONDS)
            if not self._thread.is_alive() or self._writes == writes:
                return not self._thread.is_alive()
        return True

    def _enqueue(self, job: Job) -> StorageError | None:
        """Queue `job`, or return the reason why not."""
        with self._lock:
            # A job is let in while there is any room, so that no record is too large to store.
            if not self._closed and self._queued_bytes < QUEUE_BYTES:
                self._queued_bytes += job.size
                self._unsettled[job] = None
                self._queue.put(job)
                return None
        if self._closed:
            return StorageError("the ledger was closed before the call ended")
        return StorageError(f"the ledger's storage is {QUEUE_BYTES >> 20} MiB behind")

    def _run(self) -> None:
        while self._write_next_batch():
            pass
        while self._owed_marks and self._write([]):
            pass
        try:
            self.sink.close()
        except BaseException as error:
            self._close_failure = error

    def _write_next_batch(self) -> bool:
        """Group commit: take whatever came during the last write. False at the queue's end."""
        batch, size = [], 0
        while (job := self._queue.get()) is not None:
            if job in self._unsettled:  # else `close` has given up on it
                batch.append(job)
                size += job.size
            if size >= BATCH_BYTES or self._queue.empty():
                break
        if batch:
            self._write(batch)
        return job is not None

    def _write(self, batch: Sequence[Job]) -> bool:
        owed = [self._owed_marks.popleft() for _ in range(min(len(self._owed_marks), 256))]
        try:
            self._send(owed, batch)
        except BaseException as error:
            self._recover(owed, batch, error)
            return False
        else:
            self._settle(batch, None)
            return True
        finally:
            self._writes += 1

    def _send(self, owed: list[Record], batch: Sequence[Job]) -> None:
        marks, records = list(owed), []
        for job in batch:
            if job.commit is None or is_mark(job.record):
                marks.append(job.record)
                continue
            records.append(job.record)
            if job.record.id not in self._begun:
                marks.append(mark_for(job.record))
        if isinstance(self.sink, Store):
            self.sink.write(marks, records, {job.record.id: job.raw for job in batch if job.raw})
        else:
            self.sink.write(marks, records)

    def _recover(self, owed: list[Record], batch: Sequence[Job], error: BaseException) -> None:
        storage_failed = isinstance(error, OSError | StorageError)
        if not storage_failed and len(owed) + len(batch) > 1:
            # One odd record may be the cause, and it must not take the others with it.
            self._write_singly(owed, batch)
            return
        self._owed_marks.extendleft(reversed(owed))
        stored = error.stored if isinstance(error, PartlyStored) else frozenset()
        self._settle([job for job in batch if job.record.id in stored], None)
        self._settle(batch, error)

    def _write_singly(self, owed: list[Record], batch: Sequence[Job]) -> None:
        for job in batch:
            try:
                self._send([], [job])
            except BaseException as error:
                self._settle([job], error)
            else:
                self._settle([job], None)
            self._writes += 1
        try:
            if owed:
                self._send(owed, [])
        except BaseException:
            self._owed_marks.extend(owed)

    def _settle(self, jobs: Sequence[Job], failure: BaseException | None) -> None:
        for job in jobs:
            with self._lock:
                if self._unsettled.pop(job, False) is False:
                    continue
                self._queued_bytes -= job.size
            if job.commit is None:
                if failure is not None:
                    self._owed_marks.append(job.record)
            elif failure is None:
                self._begun.discard(job.record.id)
                job.commit.settle()
            else:
                self._lose(job.record, job.commit, failure)

    def _lose(self, record: Record, commit: Commit, failure: BaseException) -> None:
        with self._lock:
            self.lost += 1
            first = self.lost == 1
        if record.id not in self._begun:
            self._owed_marks.append(mark_for(record))
        self._begun.discard(record.id)
        if first:
            self._failure = failure
            log.error("The ledger is losing records, and streams go on: %s", _describe(failure))
        commit.settle(failure)


def _describe(error: BaseException | None) -> str:
    return str(error) if isinstance(error, StorageError) else repr(error)
