"""Read-only number sequences at 4 or 8 bytes an item, where a list takes 32 to 40."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar, Self, TypeVar, overload

N = TypeVar("N", int, float)


class Packed(Sequence[N]):
    """Behaves like a tuple, and also equals a list with the same items."""

    __slots__ = ("_items",)
    _typecode: ClassVar[str]

    def __init__(self, items: Iterable[N] = ()) -> None:
        source = items._items if isinstance(items, Packed) else items
        self._items: array[N] = array(self._typecode, source)

    @classmethod
    def frombytes(cls, data: bytes) -> Self:
        """The inverse of `tobytes`."""
        packed = cls()
        packed._items.frombytes(data)
        return packed

    def tobytes(self) -> bytes:
        """The items in this machine's byte order."""
        return self._items.tobytes()

    def tolist(self) -> list[N]:
        return self._items.tolist()

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[N]:
        return iter(self._items)

    @overload
    def __getitem__(self, at: int) -> N: ...
    @overload
    def __getitem__(self, at: slice) -> Self: ...
    def __getitem__(self, at: int | slice) -> N | Self:
        return type(self)(self._items[at]) if isinstance(at, slice) else self._items[at]

    def __add__(self, other: Iterable[N]) -> Self:
        return type(self)(self._items + type(self)(other)._items)

    def __radd__(self, other: Iterable[N]) -> list[N]:
        return list(other) + self._items.tolist()

    def __mul__(self, times: int) -> Self:
        return type(self)(self._items * times)

    def __eq__(self, other: object) -> bool:
        if type(other) is type(self):
            return self._same_items(other)
        if isinstance(other, list | tuple):
            return self._items.tolist() == list(other)
        return NotImplemented

    def _same_items(self, other: Self) -> bool:
        return self._items == other._items

    def __hash__(self) -> int:
        return hash(tuple(item for item in self._items if item == item))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._items,)

    def __repr__(self) -> str:
        return repr(self._items.tolist())


class TokenIds(Packed[int]):
    __slots__ = ()
    _typecode = "i"


class Logprobs(Packed[float]):
    __slots__ = ()
    _typecode = "d"

    def _same_items(self, other: Self) -> bool:
        # NaN stands for "no value", and a record that holds one must still equal its stored copy.
        return self._items == other._items or (
            len(self) == len(other)
            and all(a == b or (a != a and b != b) for a, b in zip(self, other, strict=True))
        )
