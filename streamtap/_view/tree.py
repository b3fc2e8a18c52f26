"""Lays a rollout out as rows, much as `git log --graph` does.

A chain stays in its lane, however long it is. At a fork, the largest branch keeps the lane and goes
last, and the others move one lane to the right. So n calls never need more than log2(n) + 1 lanes,
and every lane to the left of a row has a line running through it.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple


class Place(NamedTuple):
    turn: int
    """1 for a call with no parent, 2 for its children, and so on."""
    lane: int
    forks: bool
    """Whether the row begins a branch off the lane to its left."""
    continued: bool


def lay_out(parents: Mapping[str, str | None]) -> Iterator[tuple[str, Place]]:
    """Yield each call of `parents`, which maps it to its parent, with its place, top to bottom."""
    children: defaultdict[str | None, list[str]] = defaultdict(list)
    for call, parent in parents.items():
        children[parent if parent in parents else None].append(call)
    sizes = _subtree_sizes(children)
    stack = [(root, 1, 0, False) for root in reversed(children[None])]
    while stack:
        call, turn, lane, forks = stack.pop()
        latest_first = children[call][::-1]
        yield call, Place(turn, lane, forks, continued=bool(latest_first))
        if latest_first:
            trunk = max(latest_first, key=sizes.__getitem__)
            stack.append((trunk, turn + 1, lane, False))
            stack += [(side, turn + 1, lane + 1, True) for side in latest_first if side != trunk]


def _subtree_sizes(children: defaultdict[str | None, list[str]]) -> dict[str, int]:
    top_down = list(children[None])
    for call in top_down:  # it grows as it is read: a long chain would overflow a recursion
        top_down += children[call]
    sizes: dict[str, int] = {}
    for call in reversed(top_down):
        sizes[call] = 1 + sum(sizes[child] for child in children[call])
    return sizes
