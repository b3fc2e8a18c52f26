"""One step of a follower: from where it stands to the next group, without waiting.

A step works on a copy of the cursor, and keeps it only if all went well. So after an error, or a
prune that came in between, the next step starts from the same place, and nothing is skipped.
"""

import math
import time
from pathlib import Path
from typing import NamedTuple

from .._core.episodes import EpisodeState
from .._core.errors import UsageError
from .._ledger import Sink, open_reader
from .._ledger.episodes.state import EndEntry, Tombstone, bodies, is_a
from .._ledger.format.episode_entries import EpisodeEntry
from .._ledger.reader import Reader
from .._rollouts import Rollout
from .cursor import Cursor
from .members import load_members, state_of
from .merging import Merge
from .prune_mark import prune_mark_of, resume
from .silence import silent_seconds

ABANDON_SECONDS = 3600.0
"""How long an open episode may be silent, by default."""
_ARRIVAL_SECONDS = 300.0
"""How long to wait for what an ended episode lacks."""


class Delivery(NamedTuple):
    group: str
    members: list[Rollout]
    cursor: str


class _Look(NamedTuple):
    """One episode in the ledger."""

    state: EpisodeState
    entries: int
    """It changes with each sign of life."""
    awaits_files: bool
    """Calls that its end saw stored are in a file that has not arrived."""
    awaits_calls: bool
    """Calls that were running at its end have no record yet, or are still being served."""


class Follower:
    def __init__(
        self,
        ledger: Path | Sink,
        *,
        after: str | None,
        group_size: int | None,
        abandon_after: float | None,
    ) -> None:
        self._ledger = ledger
        self._group_size = group_size
        self._abandon_after = abandon_after
        with open_reader(ledger) as reader:
            self._prune_mark = prune_mark_of(reader)
            self._cursor = resume(after, reader, self._prune_mark)
            reader.report_skipped()
        self._forget()

    @property
    def position(self) -> Cursor:
        """What is open and what waits, after the last step. It is not to be changed."""
        return self._cursor

    def cursor(self) -> str:
        """It stands after the last step that was taken."""
        return self._prune_mark.shortest(self._cursor)

    def step(self) -> Delivery | None:
        """The next group that is in the ledger now."""
        try:
            while True:
                cursor = self._cursor.copy()
                with open_reader(self._ledger) as reader:
                    self._prune_mark = prune_mark_of(reader)
                    self._prune_mark.admit(cursor, reader)
                    found = self._advance(reader, cursor)
                if (found is None and cursor == self._cursor) or not self._was_pruned_meanwhile():
                    break
                self._forget()
            step = found and Delivery(*found, self._prune_mark.shortest(cursor))
        except BaseException:
            self._forget()
            raise
        self._cursor = cursor
        return step

    def _forget(self) -> None:
        """Drop all that the cursor does not hold."""
        self._merge = Merge()
        self._next_looks = dict.fromkeys(self._cursor.waiting, 0.0)
        """When to look at a waiting episode again, though no entry says to."""

    def _was_pruned_meanwhile(self) -> bool:
        with open_reader(self._ledger) as reader:
            return prune_mark_of(reader).prunes != self._prune_mark.prunes

    def _advance(self, reader: Reader, cursor: Cursor) -> tuple[str, list[Rollout]] | None:
        self._merge.look_again(reader, cursor)
        now = time.monotonic()
        for episode in [episode for episode, due in self._next_looks.items() if due <= now]:
            self._settle(reader, cursor, episode)
        while (full := self._take_full_group(cursor)) is None:
            if (entry := self._merge.next_entry()) is None:
                return None
            self._meet(reader, cursor, entry)
            self._merge.pass_entry(reader, cursor)
        group, members = full
        return group, load_members(reader, cursor, members)

    def _meet(self, reader: Reader, cursor: Cursor, entry: EpisodeEntry) -> None:
        if entry.ledger not in cursor.ledgers:
            cursor.belong_to([entry.ledger])
        if (episode := entry.rollout) is None:
            return
        if is_a(EndEntry, entry) and entry.body.get("retry"):
            _give_up_place(cursor, episode)
        if episode not in cursor.waiting:
            if any(
                is_a(Tombstone, n) or cursor.has_passed(n) for n in reader.episode_entries(episode)
            ):
                return  # it is over: in a group that is filling, or in one that was handed out
            cursor.forget(episode)
            cursor.waiting[episode] = None
        if is_a(EndEntry, entry) or self._abandon_after is not None:
            self._settle(reader, cursor, episode, at_its_end=is_a(EndEntry, entry))

    def _settle(
        self, reader: Reader, cursor: Cursor, episode: str, *, at_its_end: bool = False
    ) -> None:
        """Move a waiting episode to its group if it is over, or else say when to look again."""
        self._next_looks.pop(episode, None)
        look = _look_at(reader, episode)
        if not look.state.train or look.state.retry:
            del cursor.waiting[episode]  # it takes no place in any group
            return
        has_ended = look.state.status != "open"
        if has_ended and not at_its_end and not _has_passed_an_end(reader, cursor, episode):
            return  # its end is ahead, and keeps its place in the order
        if (patience := self._patience_with(look)) == math.inf and not has_ended:
            return
        if patience:
            path = self._ledger if isinstance(self._ledger, Path) else None
            left = patience - silent_seconds(cursor, episode, look.entries, path)
            if left > 0:
                pause = 0.0 if has_ended else min(left, patience / 8)
                self._next_looks[episode] = time.monotonic() + pause
                return
        del cursor.waiting[episode]
        if look.state.group is None:
            cursor.alone.append(episode)
        else:
            cursor.filling.setdefault(look.state.group, []).append(episode)

    def _patience_with(self, look: _Look) -> float:
        """How long an episode may be silent before it is judged as it stands."""
        limit = self._abandon_after
        if look.state.status == "open":
            return math.inf if limit is None else limit
        if look.awaits_files:
            return _ARRIVAL_SECONDS if limit is None else limit
        if look.awaits_calls:
            # An agent that timed out leaves a call running. To drop it for that would take just
            # the low rewards out of a group, and a later follower would find the episode whole.
            return _ARRIVAL_SECONDS if limit is None else min(limit, _ARRIVAL_SECONDS)
        return 0.0

    def _take_full_group(self, cursor: Cursor) -> tuple[str, list[str]] | None:
        if cursor.alone:
            episode = cursor.alone.pop(0)
            return episode, [episode]
        for group, members in cursor.filling.items():
            if (size := self._group_size) is None:
                raise UsageError(
                    f"episode {members[0]!r} is in the group {group!r}: pass group_size= "
                    "(--group-size) to say how many episodes fill a group"
                )
            if len(members) >= size:
                cursor.filling[group] = members[size:]
                if len(members) == size:
                    del cursor.filling[group]
                return group, members[:size]
        return None


def _give_up_place(cursor: Cursor, episode: str) -> None:
    """It may have taken one already: it was abandoned, or its block ended it as failed."""
    for group, members in cursor.filling.items():
        if episode in members:
            members.remove(episode)
            if not members:
                del cursor.filling[group]
            return


def _has_passed_an_end(reader: Reader, cursor: Cursor, episode: str) -> bool:
    return any(
        is_a(EndEntry, entry) and cursor.has_passed(entry)
        for entry in reader.episode_entries(episode)
    )


def _look_at(reader: Reader, episode: str) -> _Look:
    entries, calls = reader.episode_entries(episode), reader.calls(episode)
    finished = {call for call in calls if calls[call].finished}
    state = state_of(episode, entries, finished)
    # The end saw these stored. One that began in the end's own file was written before the end
    # there, so it is damaged. Any other may be in a file that another host has yet to deliver.
    unrecorded, being_served = state.missing - finished, state.missing & finished
    ends_files = {entry.file for entry in entries if is_a(EndEntry, entry)}
    awaits_files = (state.status == "finished" and not reader.in_order) and any(
        call not in calls or calls[call].file not in ends_files for call in unrecorded & state.calls
    )
    awaits_calls = state.status == "finished" and bool(being_served or unrecorded & state.running)
    if awaits_calls and any(end.lost for end in bodies(EndEntry, entries)):
        awaits_calls = False  # it can never be whole
    return _Look(state, len(entries) + len(calls) + len(finished), awaits_files, awaits_calls)
