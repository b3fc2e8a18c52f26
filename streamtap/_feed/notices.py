"""What a follower tells its user in the log, each thing once.

A training loop reads `group.rollouts`, and seldom `group.dropped`. Without these lines, a run that
loses every episode would look like one that is slow.
"""

import logging
import time
from collections.abc import Mapping

from .cursor import Cursor
from .drops import DROPS

log = logging.getLogger("streamtap")

_LONG_WAIT_SECONDS = 600.0


class Notices:
    def __init__(self, group_size: int | None) -> None:
        self._group_size = group_size
        self._reasons_told: set[str] = set()
        self._has_told_of_waiting = False
        self._has_yielded = False
        self._waiting_since: dict[str, float] = {}
        """By the first member of each half-filled group."""

    def yielded(self, dropped: Mapping[str, str]) -> None:
        self._has_yielded = True
        for episode, reason in dropped.items():
            if reason not in self._reasons_told:
                self._reasons_told.add(reason)
                log.warning(
                    "Dropped episode %r as %s: %s. Any more are only in Group.dropped.",
                    *(episode, reason, DROPS[reason]),
                )

    def looked(self, cursor: Cursor) -> None:
        """Tell of the first group that has been half filled for long."""
        if self._has_told_of_waiting:
            return
        now, known = time.monotonic(), self._waiting_since
        self._waiting_since = {ids[0]: known.get(ids[0], now) for ids in cursor.filling.values()}
        for group, members in cursor.filling.items():
            waited = now - self._waiting_since[members[0]]
            if waited >= _LONG_WAIT_SECONDS:
                self._tell_of_waiting(f"Group {group!r} has waited {waited / 60:.0f} min", cursor)
                return

    def stopped(self, cursor: Cursor) -> None:
        """Tell why nothing came, if several groups wait and no open episode could fill one."""
        is_stuck = len(cursor.filling) > 1 and not cursor.waiting
        if is_stuck and not self._has_yielded and not self._has_told_of_waiting:
            self._tell_of_waiting("No group is full", cursor)

    def _tell_of_waiting(self, fact: str, cursor: Cursor) -> None:
        self._has_told_of_waiting = True
        log.warning("%s. %s", fact, half_filled(cursor, self._group_size))


def half_filled(cursor: Cursor, group_size: int | None) -> str:
    """What waits in groups that are not full, and what to do about it."""
    sizes = [len(members) for members in cursor.filling.values()]
    return (
        f"Half-filled groups: {len(sizes):,}, with {sum(sizes):,} ended episodes; the fullest has "
        f"{max(sizes)} of {group_size}. Open episodes: {len(cursor.waiting):,}. If no more are to "
        "come, lower group_size (--group-size), or fill a place with "
        "ledger.episode(group=...).finish(failed=True)."
    )
