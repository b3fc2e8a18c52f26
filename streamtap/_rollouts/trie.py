"""Finds the token sequences that a prompt starts with, in time linear in the prompt.

A radix tree over packed ids. Edges are compared whole, as bytes, so a step costs one `memcmp`, and
the tokens that sequences share are held once. Nothing is hashed: a match is a proof.
"""

from typing import Generic, TypeVar

from .._core.packed import TokenIds

T = TypeVar("T")

WIDTH = len(TokenIds([0]).tobytes())


class _Node(Generic[T]):
    __slots__ = ("children", "edge", "values")

    def __init__(self, edge: bytes) -> None:
        self.edge = edge
        self.children: dict[bytes, _Node[T]] = {}  # by the first token of their edge
        self.values: dict[object, T] = {}


class TokenTrie(Generic[T]):
    def __init__(self) -> None:
        self._root: _Node[T] = _Node(b"")

    def values_at(self, tokens: bytes) -> dict[object, T]:
        """The place for what belongs to exactly this sequence. It is made if need be."""
        node, at = self._root, 0
        while at < len(tokens):
            first = tokens[at : at + WIDTH]
            child = node.children.get(first)
            if child is None:
                child = node.children[first] = _Node(tokens[at:])
            elif not tokens.startswith(child.edge, at):
                shared = shared_length(child.edge, tokens[at : at + len(child.edge)])
                child = node.children[first] = _split(child, shared * WIDTH)
            node, at = child, at + len(child.edge)
        return node.values

    def prefixes_of(self, tokens: bytes) -> list[dict[object, T]]:
        """The values of each sequence that `tokens` starts with, longest first."""
        found, node, at = [], self._root, 0
        while (child := node.children.get(tokens[at : at + WIDTH])) is not None:
            if not tokens.startswith(child.edge, at):
                break
            node, at = child, at + len(child.edge)
            if node.values:
                found.append(node.values)
        return found[::-1]


def _split(node: _Node[T], at: int) -> _Node[T]:
    head: _Node[T] = _Node(node.edge[:at])
    node.edge = node.edge[at:]
    head.children[node.edge[:WIDTH]] = node
    return head


def shared_length(a: bytes, b: bytes) -> int:
    """How many tokens two packed sequences have in common at their start."""
    low, high = 0, min(len(a), len(b)) // WIDTH
    while low < high:
        middle = (low + high + 1) // 2
        if a.startswith(b[low * WIDTH : middle * WIDTH], low * WIDTH):
            low = middle
        else:
            high = middle - 1
    return low
