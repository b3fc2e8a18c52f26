"""Read-only number sequences at 4 or 8 bytes an item, where a list takes 32 to 40."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar, Self, TypeVar, overload

N = TypeVar("N", int, float)


class Packed(Sequence[N]):
    """Behaves like a tuple, and also equals a list with the same items."""

    __slots__ = ("__weakref__", "_items")
    _typecode: ClassVar[str]

    def __init__(self, items: Iterable[N] = ()) -> None:
        values = items._array() if isinstance(items, Packed) else items
        self._items: array[N] | memoryview[N] = array(self._typecode, values)

    @classmethod
    def frombytes(cls, data: bytes) -> Self:
        """The inverse of `tobytes`."""
        return cls._holding(array(cls._typecode, bytes(data)))

    @classmethod
    def _holding(cls, items: array[N] | memoryview[N]) -> Self:
        """Made with no copy, so nothing may change `items` afterwards."""
        packed = cls.__new__(cls)
        packed._items = items
        return packed

    def _array(self) -> array[N]:
        """The items as an array, also where they are a view of a buffer that others share."""
        items = self._items
        return items if isinstance(items, array) else array(self._typecode, items.tobytes())

    def tobytes(self) -> bytes:
        """The items in this machine's byte order."""
        return self._items.tobytes()

    def tolist(self) -> list[N]:
        """The items as a list."""
        return self._items.tolist()  # type: ignore[return-value]

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[N]:
        return iter(self._items)

    @overload
    def __getitem__(self, at: int) -> N: ...
    @overload
    def __getitem__(self, at: slice) -> Self: ...
    def __getitem__(self, at: int | slice) -> N | Self:
        if not isinstance(at, slice):
            return self._items[at]
        part = self._items[at]
        # A view is copied, or a few items would keep the whole of a shared buffer alive.
        return self._holding(part) if isinstance(part, array) else self.frombytes(part.tobytes())

    def __add__(self, other: Iterable[N]) -> Self:
        return self._holding(self._array() + type(self)(other)._array())

    def __radd__(self, other: Iterable[N]) -> list[N]:
        return list(other) + self.tolist()

    def __mul__(self, times: int) -> Self:
        return self._holding(self._array() * times)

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
        return type(self), (self._array(),)

    def __repr__(self) -> str:
        return repr(self._items.tolist())


class TokenIds(Packed[int]):
    """Token ids: a read-only sequence of integers, at 4 bytes each."""

    __slots__ = ()
    _typecode = "i"

    def _same_items(self, other: Self) -> bool:
        # Bytes are compared at once, and views one item at a time.
        return len(self) == len(other) and self.tobytes() == other.tobytes()


class Logprobs(Packed[float]):
    """Logprobs: a read-only sequence of floats, at 8 bytes each. NaN stands for no value."""

    __slots__ = ()
    _typecode = "d"

    def _same_items(self, other: Self) -> bool:
        # NaN stands for "no value", and a record that holds one must still equal its stored copy.
        return self._items == other._items or (
            len(self) == len(other)
            and all(a == b or (a != a and b != b) for a, b in zip(self, other, strict=True))
        )
