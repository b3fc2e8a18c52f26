"""The one thread that calls a store, and the queue in front of it.

Invariants:

- `begin`, `commit` and `write_entry` never block or raise. The collector may call them on any
  thread, this one included, so the one lock is re-entrant and is never held during I/O.
- Every record ends up stored or counted as lost, exactly once.
- A long queue is no reason to drop a record: a group of streams that end together can queue
  hundreds of megabytes before a healthy disk. Only storage that has stopped is.
- The begin mark of a lost record is kept, and tried again until the store takes it. So the hole
  shows to other processes, also if this one has nothing more to write.
"""

import threading
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby
from typing import cast

from ..._core.record import Record
from ..errors import PartlyStored, StorageError, describe, log
from ..format.codec import RawCall
from ..format.entries import Entry
from ..format.marks import is_mark, mark_for
from ..store import Store
from .commit import Commit
from .jobs import CallJob, EpisodeJob, Job, JobQueue, size_of
from .stats import Counts, Stats

BATCH_BYTES = 2 << 20
_BATCH_JOBS = 256
_RETRY_SECONDS, _WATCH_SECONDS = 0.25, 2.0
_MAX_OWED_MARKS = 50_000


class Writer:
    def __init__(self, store: Store, *, commit_timeout: float, strict: bool) -> None:
        self._store = store
        self._limits = store.limits
        self._clock = store.limits.clock
        self.lost = 0
        self.lost_ids: deque[str] = deque(maxlen=_MAX_OWED_MARKS)
        self._commit_timeout = commit_timeout
        self._strict = strict
        self._queue = JobQueue()
        self._lock = threading.RLock()
        self._unsettled: dict[Job, None] = {}
        self._queued_bytes = 0
        self._counts = Counts()
        self._begun: set[str] = set()
        self._owed_marks: deque[Record] = deque(maxlen=_MAX_OWED_MARKS)
        self._failure: BaseException | None = None
        self._close_failure: BaseException | None = None
        self._moved_at = self._clock()
        self._doubted_at = 0.0
        self._batch_jobs = 2
        self._closed = False
        store.on_progress, store.on_loss = self._moved, self._count_loss
        self._thread = threading.Thread(target=self._run, name="streamtap-ledger", daemon=True)
        self._thread.start()

    def begin(self, mark: Record) -> Commit:
        marked = Commit(self._commit_timeout, self._strict, self)
        self._begun.add(mark.id)
        if (refusal := self._enqueue(CallJob(mark, size_of(mark), marked=marked))) is not None:
            self._owed_marks.append(mark)
            marked.settle(refusal)
        return marked

    def commit(self, record: Record, raw: RawCall | None = None) -> Commit:
        commit = Commit(self._commit_timeout, self._strict, self)
        try:
            with self._lock:
                self._counts.add(record)
            refusal = self._enqueue(CallJob(record, size_of(record, raw), commit, raw))
        except Exception as error:
            refusal = StorageError(f"the record is malformed: {error!r:.200}")
        if refusal is not None:
            self._lose(record, commit, refusal)
        return commit

    def write_entry(self, draft: Entry | None) -> Commit:
        """Queue an entry about an episode; with `None`, only a place in the queue to wait for."""
        commit = Commit(self._commit_timeout, self._strict, self)
        if (refusal := self._enqueue(EpisodeJob(draft, commit))) is not None:
            commit.settle(None if draft is None else refusal)
        return commit

    def queued(self) -> list[Record]:
        """The finished records that are not stored yet."""
        jobs = self._unsettled.copy()
        return [job.record for job in jobs if isinstance(job, CallJob) and job.commit is not None]

    def stats(self) -> Stats:
        with self._lock:
            return Stats(
                calls=dict(self._counts.calls),
                findings=dict(self._counts.findings),
                supply=dict(self._counts.supply),
                lost=self.lost,
                queued=len(self.queued()),
                queued_bytes=self._queued_bytes,
            )

    def is_current_thread(self) -> bool:
        return threading.current_thread() is self._thread

    def stall(self) -> StorageError | None:
        """The error to give if storage has stalled. Ask only while it has work."""
        now, moved_at = self._clock(), self._moved_at
        patience = self._limits.stall_seconds
        if now - moved_at < 0.9 * patience:
            return None
        # The whole process may have been suspended, or one long C call may have held the GIL. So
        # the last tenth counts from when someone first looks, which gives the writer its chance.
        if self._doubted_at < moved_at:
            self._doubted_at = now
        if now - self._doubted_at < 0.1 * patience:
            return None
        return StorageError(f"the ledger's storage did not answer for {patience:g} s")

    def close(self) -> None:
        """Store what is queued, close the sink, and raise if anything was ever lost."""
        with self._lock:
            if not self._unsettled:
                self._moved()
            self._closed = True
            self._queue.put(None)
        while self._thread.is_alive() and not self.is_current_thread():
            self._thread.join(self._limits.stall_seconds / 20)
            if self._thread.is_alive() and (stall := self.stall()) is not None:
                self._settle(list(self._unsettled.copy()), stall)
                break
        if self.lost:
            records = "1 record was" if self.lost == 1 else f"{self.lost} records were"
            raise StorageError(f"{records} lost: {describe(self._failure)}") from self._failure
        if failure := self._close_failure:
            raise StorageError(f"closing failed: {describe(failure)}") from failure

    def _moved(self) -> None:
        self._moved_at = self._clock()

    def _enqueue(self, job: Job) -> StorageError | None:
        """Queue `job`, or return the reason why not."""
        with self._lock:
            if self._closed:
                return StorageError("the ledger was closed before the call ended")
            if not self._unsettled:
                self._moved()  # having had nothing to do is no stall
            full = self._queued_bytes >= self._limits.queue_bytes and isinstance(job, CallJob)
            if full and (stall := self.stall()) is not None:
                return StorageError(f"{stall}, and is {self._queued_bytes >> 20} MiB behind")
            self._queued_bytes += job.size
            self._unsettled[job] = None
            self._queue.put(job)
            return None

    def _run(self) -> None:
        while self._write_next_batch():
            self._rest()
        self._write_owed_marks()
        try:
            self._store.close()
        except BaseException as error:
            self._close_failure = error

    def _rest(self) -> None:
        """Until there is work, let the store tidy up, and look now and then how it stands."""
        pause = self._limits.rest_seconds
        while not self._queue.wait(pause):
            with suppress(Exception):  # the next write meets the same fault, and reports it
                self._store.rest()
            self._write_owed_marks()
            pause = _RETRY_SECONDS if self._owed_marks else _WATCH_SECONDS

    def _write_owed_marks(self) -> None:
        while self._owed_marks and self._write_calls([]):
            pass

    def _write_next_batch(self) -> bool:
        """Group commit: take whatever came during the last write. False at the queue's end."""
        self._queue.wait()
        waiting, batch, size = self._queue.jobs, [], 0
        while (job := waiting.popleft()) is not None:
            if job in self._unsettled:  # else `close` has given up on it
                batch.append(job)
                size += job.size
            if size >= BATCH_BYTES or len(batch) >= self._batch_jobs or not waiting:
                break
        started = self._clock()
        # In the queue's order: an episode's start goes before its calls, and its end after them.
        for is_episode, run in groupby(batch, lambda job: isinstance(job, EpisodeJob)):
            if is_episode:
                self._write_episode_entries(cast(list[EpisodeJob], list(run)))
            else:
                self._write_calls(cast(list[CallJob], list(run)))
        self._pace(len(batch), self._clock() - started)
        return job is not None

    def _pace(self, jobs: int, seconds: float) -> None:
        """Keep each batch to what the sink can store well before it would count as stalled.

        A sink shows progress only by returning. One that takes a second for each record would,
        given a hundred at once, look the same as one that hangs.
        """
        affordable = jobs * (self._limits.stall_seconds / 2) / max(seconds, 1e-6)
        self._batch_jobs = max(1, min(round(affordable), 4 * jobs, _BATCH_JOBS))

    def _write_episode_entries(self, batch: Sequence[EpisodeJob]) -> None:
        drafts = [job.draft for job in batch if job.draft is not None]
        # First, or an episode could be seen to end without the hole that a lost call left.
        self._write_owed_marks()
        try:
            if drafts:
                self._store.write_episode_entries(drafts)
        except BaseException as error:
            self._settle([job for job in batch if job.draft is not None], error)
        self._settle(batch, None)

    def _write_calls(self, batch: Sequence[CallJob]) -> bool:
        count = min(len(self._owed_marks), self._batch_jobs if batch else _BATCH_JOBS)
        owed = [self._owed_marks.popleft() for _ in range(count)]
        try:
            self._send(owed, batch)
        except BaseException as error:
            self._recover(owed, batch, error)
            return False
        self._settle(batch, None)
        return True

    def _send(self, owed: list[Record], batch: Sequence[CallJob]) -> None:
        marks, records = list(owed), []
        for job in batch:
            if job.commit is None or is_mark(job.record):
                marks.append(job.record)
                continue
            records.append(job.record)
            if job.record.id not in self._begun:
                marks.append(mark_for(job.record))
        self._store.write(marks, records, {job.record.id: job.raw for job in batch if job.raw})

    def _recover(self, owed: list[Record], batch: Sequence[CallJob], error: BaseException) -> None:
        storage_failed = isinstance(error, OSError | StorageError)
        if not storage_failed and len(owed) + len(batch) > 1:
            # One odd record may be the cause, and it must not take the others with it.
            self._write_singly(owed, batch)
            return
        self._owed_marks.extendleft(reversed(owed))
        stored = error.stored if isinstance(error, PartlyStored) else frozenset()
        self._settle([job for job in batch if job.record.id in stored], None)
        self._settle(batch, error)

    def _write_singly(self, owed: list[Record], batch: Sequence[CallJob]) -> None:
        for job in batch:
            try:
                self._send([], [job])
            except BaseException as error:
                self._settle([job], error)
            else:
                self._settle([job], None)
        try:
            if owed:
                self._send(owed, [])
        except BaseException:
            self._owed_marks.extend(owed)

    def _settle(self, jobs: Sequence[Job], failure: BaseException | None) -> None:
        self._moved()
        for job in jobs:
            with self._lock:
                if self._unsettled.pop(job, False) is False:
                    continue
                self._queued_bytes -= job.size
            if isinstance(job, EpisodeJob):
                job.commit.settle(failure)
            elif job.commit is None:
                if failure is not None:
                    self._owed_marks.append(job.record)
                if job.marked is not None:
                    job.marked.settle(failure)
            elif failure is None:
                self._begun.discard(job.record.id)
                job.commit.settle()
            else:
                self._lose(job.record, job.commit, failure)

    def _lose(self, record: Record, commit: Commit, failure: BaseException) -> None:
        self.lost_ids.append(record.id)
        if record.id not in self._begun:
            self._owed_marks.append(mark_for(record))
        self._begun.discard(record.id)
        self._count_loss(1, failure)
        commit.settle(failure)

    def _count_loss(self, records: int, failure: BaseException) -> None:
        with self._lock:
            first = not self.lost
            self.lost += records
        if first:
            self._failure = failure
            log.error("The ledger is losing records, and streams go on: %s", describe(failure))
