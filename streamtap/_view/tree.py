"""Lays a rollout out as rows, much as `git log --graph` does.

A chain stays in its lane, however long it is. At a fork, the largest branch keeps the lane and goes
last, and the others move one lane to the right. So every lane to the left of a row has a line
running through it.

A conversation that begins while an earlier one is between two turns, as a sub-agent's does, stands
there, one lane to the right. Only the clock says so, which is good enough for reading.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from heapq import heappop, heappush
from typing import NamedTuple

_Children = defaultdict[str | None, list[str]]


class Place(NamedTuple):
    turn: str
    """1 for a call with no parent, and 2 for its child. A conversation within turn 9 has 9.1."""
    lane: int
    begins: bool
    """Whether it has no parent."""
    forks: bool
    """Whether the row begins a branch off the lane to its left."""
    continued: bool


def lay_out(parents: Mapping[str, str | None]) -> Iterator[tuple[str, Place]]:
    """Yield each call with its place, top to bottom.

    `parents` maps each call to its parent, in the order in which the calls began.
    """
    children: _Children = defaultdict(list)
    for call, parent in parents.items():
        children[parent if parent in parents else None].append(call)
    sizes = _subtree_sizes(children)
    guests = _roots_by_host(list(parents), children)
    stack = [(root, "", 1, 0, False) for root in reversed(guests[None])]
    while stack:
        call, within, turn, lane, forks = stack.pop()
        latest_first = children[call][::-1]
        yield call, Place(f"{within}{turn}", lane, turn == 1, forks, continued=bool(latest_first))
        if latest_first:
            trunk = max(latest_first, key=sizes.__getitem__)
            sides = [side for side in latest_first if side != trunk]
            stack.append((trunk, within, turn + 1, lane, False))
            stack += [(side, within, turn + 1, lane + 1, True) for side in sides]
            stack += [(it, f"{within}{turn}.", 1, lane + 1, False) for it in guests[call][::-1]]


def _top_down(roots: list[str], children: _Children) -> list[str]:
    calls = list(roots)
    for call in calls:  # it grows as it is read: a long chain would overflow a recursion
        calls += children[call]
    return calls


def _subtree_sizes(children: _Children) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for call in reversed(_top_down(children[None], children)):
        sizes[call] = 1 + sum(sizes[child] for child in children[call])
    return sizes


def _roots_by_host(calls: list[str], children: _Children) -> _Children:
    """A root's host is the latest turn of the oldest conversation that goes on after it began."""
    began = {call: at for at, call in enumerate(calls)}
    root_of = {call: root for root in children[None] for call in _top_down([root], children)}
    guests: _Children = defaultdict(list)
    hosts: list[tuple[int, int, str]] = []
    for now, call in enumerate(calls):
        while hosts and began[children[hosts[0][-1]][-1]] < now:
            heappop(hosts)  # its last child has begun
        if root_of[call] == call:
            has_host = hosts and hosts[0][0] < now  # with skewed clocks, it could host itself
            guests[hosts[0][-1] if has_host else None].append(call)
        if children[call]:
            heappush(hosts, (began[root_of[call]], -now, call))
    return guests
