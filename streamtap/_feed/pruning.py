"""`prune`: frees the space of the episodes that a cursor has passed.

It goes in three steps, and a kill after any of them leaves a ledger that tells no lie:

1. It stores the `PruneMark`, so that an older cursor is refused and skips nothing in silence.
2. It stores a tombstone for each episode, so that what is left of one is never trained on.
3. It removes their entries. A prune that is run again takes what this one has left.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from .._core.errors import UsageError
from .._ledger import Ledger, Sink
from .._ledger.episodes.state import (
    EndEntry,
    Tombstone,
    bodies,
    episode_from,
    is_a,
    start_of,
    tagged,
    tombstone_of,
)
from .._ledger.format.episode_entries import EpisodeEntry
from .._ledger.reader import Reader
from .._ledger.reading import StrPath, as_path, open_reader
from .._ledger.removal import pruning, remove
from .cursor import Cursor, CursorError, Passed
from .prune_mark import PruneMark, Taken, prune_mark_of, resume
from .tombstones import scattered_tombstones


class Pruned(NamedTuple):
    episodes: int
    freed_bytes: int


class _Plan(NamedTuple):
    prune_mark: PruneMark
    tombstones: dict[str, Tombstone]
    doomed: set[tuple[str | None, str]]
    """The rollout and the id of each call and entry to remove."""


def prune(path: StrPath, *, before: str) -> int:
    """Free the space of the episodes that were yielded up to a cursor. Returns how many it took.

    It is safe beside writers and followers. It never takes an open episode, a half-filled group,
    a call that is in no episode, or a prompt that a kept call borrows.

    Args:
        path: A ledger's folder or `.db` file.
        before: The oldest `Group.cursor` that any follower may still resume from.

    Raises:
        Error: The cursor is damaged, from another ledger, or older than an earlier prune.
    """
    return prune_and_measure(path, before).episodes


def prune_and_measure(path: StrPath, before: str) -> Pruned:
    if isinstance(path, Sink):
        raise UsageError("prune works on a ledger at a path, not on your own Sink")
    if before is None:
        raise CursorError("prune needs a cursor: pass a Group.cursor as before=")
    found = as_path(path)
    with open_reader(found) as reader:  # refuse what is no ledger, before a lock is made beside it
        resume(before, reader, prune_mark_of(reader))
    with pruning(found):
        with open_reader(found) as reader:
            plan = _plan(reader, before)
        if plan is None:
            return Pruned(0, 0)
        moving = scattered_tombstones(found, plan.prune_mark.prunes)
        _announce(found, plan, moving)
        plan.doomed.update((entry.rollout, entry.id) for entry in moving)
        freed = remove(found, lambda head: (head.rollout, head.id) in plan.doomed)
    return Pruned(len(plan.tombstones), freed)


def _plan(reader: Reader, before: str) -> _Plan | None:
    old = prune_mark_of(reader)
    cursor = resume(before, reader, old)
    taken, tombstones = dict(old.taken), {}
    doomed: set[tuple[str | None, str]] = set()
    # A call that came after its episode's end may also have come after the cursor was made.
    # It gets one prune's grace.
    overdue = set(old.late) if before.strip() != old.before else set()
    late = set(old.late) - overdue
    for episode in overdue:
        doomed.update((episode, call) for call in reader.calls(episode))
    for episode, entries in _handed_out(reader, cursor):
        ends, calls = bodies(EndEntry, entries), reader.calls(episode).keys()
        in_time = {call for end in ends for call in (*end.calls, *end.running)}
        doomed.update((episode, call) for call in calls & in_time)
        doomed.update((episode, entry.id) for entry in entries if not is_a(Tombstone, entry))
        if calls - in_time and episode not in overdue:
            late.add(episode)
        if (state := episode_from(entries, ())) is not None and not state.pruned:
            tombstones[episode] = tombstone_of(state)
        for entry in entries:
            so_far = taken[entry.stream].progress if entry.stream in taken else Passed()
            if entry.number and entry.number not in so_far:
                last = max(entry.number, so_far.last)
                taken[entry.stream] = Taken(cursor.passed[entry.stream].up_to(last), old.prunes + 1)
    if not doomed:
        return None
    doomed.update(
        (None, entry.id) for entry in reader.episode_entries(None) if is_a(PruneMark, entry)
    )
    prune_mark = PruneMark(
        prunes=old.prunes + 1, before=before.strip(), taken=taken, late=tuple(sorted(late))
    )
    return _Plan(prune_mark, tombstones, doomed)


def _handed_out(reader: Reader, cursor: Cursor) -> Iterator[tuple[str, list[EpisodeEntry]]]:
    """The episodes that have ended, were yielded, and have no entry ahead of the cursor.

    An abandoned one has not ended, and its writer may only be slow, so it stays. So does an
    evaluation, which is never yielded.
    """
    seen = set(cursor.episodes())
    for stream, progress in cursor.passed.items():
        for entry in reader.stream_entries(stream, 0, progress.last + 1):
            if entry.rollout is not None and entry.rollout not in seen:
                seen.add(entry.rollout)
                entries = reader.episode_entries(entry.rollout)
                has_ended = any(is_a(EndEntry, one) or is_a(Tombstone, one) for one in entries)
                is_passed = all(cursor.has_passed(one) for one in entries if one.number)
                if has_ended and is_passed and start_of(entries).train:
                    yield entry.rollout, entries


def _announce(path: Path, plan: _Plan, moving: list[EpisodeEntry]) -> None:
    """With `fsync`, as a power cut must not keep the removal and lose what explains it."""
    with Ledger(path, fsync=True) as ledger:
        ledger._write_entry(None, tagged(plan.prune_mark), numbered=False).wait_stored()
        commits = [
            ledger._write_entry(episode, tagged(tombstone), numbered=False)
            for episode, tombstone in plan.tombstones.items()
        ]
        commits += (
            ledger._write_entry(entry.rollout, entry.body, numbered=False) for entry in moving
        )
        for commit in commits:
            commit.wait_stored()
