"""`prune`: frees the space of the episodes that a cursor has passed.

It goes in three steps, and a kill after any of them leaves a ledger that tells no lie:

1. It stores the `PruneMark`, so that an older cursor is refused and skips nothing in silence.
2. It stores a tombstone for each episode, so that what is left of one is never trained on.
3. It removes their entries. A prune that is run again takes what this one has left.

A full disk has no room for the first two. There it begins by removing the episodes' calls, which
tells no lie either: an end lists its calls, so an episode that lacks them is dropped as incomplete.
"""

import os
import sqlite3
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from .._core.errors import UsageError
from .._ledger import Sink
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
from .._ledger.errors import is_disk_full
from .._ledger.format.episode_entries import EpisodeEntry, retired_entry, unnumbered_entry
from .._ledger.reader import Reader
from .._ledger.reading import StrPath, as_path, open_reader
from .._ledger.removal import Pruner, pruner_of
from .cursor import Cursor, CursorError, Passed
from .prune_mark import PruneMark, Retired, Taken, ledger_ids, prune_mark_of, resume


class Pruned(NamedTuple):
    episodes: int
    freed_bytes: int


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
    with pruner_of(found) as pruner:
        with open_reader(found) as reader:
            plan = _Plan(reader, before.strip())
        if not plan.takes_anything:
            return Pruned(0, 0)
        size = pruner.size()
        try:
            _announce(pruner, plan)
        except (OSError, sqlite3.Error) as error:
            if not is_disk_full(error):
                raise
            with suppress(OSError, sqlite3.Error):  # what it did free may be enough
                pruner.remove(plan.bulk)
            _announce(pruner, plan)
        pruner.remove(plan.doomed)
        return Pruned(len(plan.tombstones), max(size - pruner.size(), 0))


class _Plan:
    """What a prune up to one cursor takes, and what it leaves to say so."""

    def __init__(self, reader: Reader, before: str) -> None:
        old = prune_mark_of(reader)
        cursor = resume(before, reader, old)
        self.tombstones: dict[str, Tombstone] = {}
        self.doomed: dict[str | None, set[str]] = defaultdict(set)
        """By rollout, the ids of the calls and episode entries to remove."""
        self.bulk: dict[str | None, set[str]] = defaultdict(set)
        """Those of them that no cursor has to pass."""
        self._number = old.prunes + 1
        self._taken = dict(old.taken)

        # A call that came after its episode's end may also have come after the cursor was made.
        # It gets one prune's grace.
        overdue = set(old.late) if before != old.before else set()
        late = set(old.late) - overdue
        for episode in overdue:
            self._doom(episode, set(reader.calls(episode)))
        for episode, entries in _handed_out(reader, cursor):
            calls, ends = reader.calls(episode).keys(), bodies(EndEntry, entries)
            in_time = {call for end in ends for call in (*end.calls, *end.running)}
            self._doom(episode, calls & in_time)
            self._take_entries(episode, entries, cursor)
            if calls - in_time and episode not in overdue:
                late.add(episode)
        self.takes_anything = bool(self.doomed)

        self.doomed[None] = {it.id for it in reader.episode_entries(None) if is_a(PruneMark, it)}
        self.retired = self._retire(reader, known=Cursor.decode(before).prunes)
        self.mark = PruneMark(
            prunes=self._number,
            id=os.urandom(4).hex(),
            before=before,
            ledgers=tuple(sorted(ledger_ids(reader, old))),
            taken=self._taken,
            retired_to=max([old.retired_to, *(it.taken.prune for it in self.retired)]),
            late=tuple(sorted(late)),
        )

    def _doom(self, episode: str, ids: set[str]) -> None:
        if ids:
            self.doomed[episode] |= ids
            self.bulk[episode] |= ids

    def _take_entries(self, episode: str, entries: list[EpisodeEntry], cursor: Cursor) -> None:
        if (state := episode_from(entries, ())) is not None and not state.pruned:
            self.tombstones[episode] = tombstone_of(state)
        self._doom(episode, {it.id for it in entries if not (it.number or is_a(Tombstone, it))})
        for entry in entries:
            if entry.number:
                self.doomed[episode].add(entry.id)
                self._note_taken(entry, cursor.passed[entry.stream])

    def _note_taken(self, entry: EpisodeEntry, passed: Passed) -> None:
        so_far = self._taken[entry.stream].progress if entry.stream in self._taken else Passed()
        if entry.number > so_far.last:
            self._taken[entry.stream] = Taken(passed.up_to(entry.number, entry.id), self._number)
        elif entry.number not in so_far:  # its file came late, and fills a gap
            self._taken[entry.stream] = Taken(passed.up_to(so_far.last, so_far.entry), self._number)

    def _retire(self, reader: Reader, known: int) -> list[Retired]:
        """Take out of the mark the streams that are gone since one of the first `known` prunes."""
        live = reader.streams()
        gone = [s for s, taken in self._taken.items() if s not in live and taken.prune <= known]
        return [Retired(stream=stream, taken=self._taken.pop(stream)) for stream in gone]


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


def _announce(pruner: Pruner, plan: _Plan) -> None:
    ledger = plan.mark.ledgers[0]
    pruner.add([retired_entry(it.stream, tagged(it)) for it in plan.retired], for_good=True)
    pruner.add([unnumbered_entry(ledger, None, tagged(plan.mark))], for_good=False)
    tombstones = [unnumbered_entry(ledger, id, tagged(it)) for id, it in plan.tombstones.items()]
    pruner.add(tombstones, for_good=True)
