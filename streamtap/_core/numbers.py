"""Token ids and logprobs as little-endian bytes, in the narrowest form that loses nothing."""

import struct
import sys
import zlib
from array import array
from collections.abc import Callable, Sequence

from .packed import Logprobs, TokenIds

_AT_MOST_ZERO = bytes([0, *range(128, 256)])  # as the top byte of a float


def pack_ids(ids: TokenIds) -> tuple[str, bytes]:
    data = bytearray(little_endian(ids.tobytes(), "i"))
    if data[3::4].count(0) != len(ids):
        return "$i32", bytes(data)
    del data[3::4]  # every vocabulary in use fits in three bytes
    return "$u24", bytes(data)


def pack_logprobs(logprobs: Logprobs) -> tuple[str, bytes]:
    narrow = array("f", logprobs.tolist())
    if array("d", narrow.tolist()).tobytes() == logprobs.tobytes():
        return "$f32", little_endian(narrow.tobytes(), "f")
    return "$f64z", zlib.compress(little_endian(logprobs.tobytes(), "d"), 1)


def exceeds(values: Sequence[float], limit: float) -> bool:
    """`max(values) > limit`, with no float made for each where all are negative or zero."""
    if isinstance(values, Logprobs) and limit >= 1e-300:
        sign_and_exponent = little_endian(values.tobytes(), "d")[7::8]
        if not sign_and_exponent.translate(None, _AT_MOST_ZERO):
            return False
    return max(values, default=limit) > limit


def little_endian(data: bytes, typecode: str) -> bytes:
    """Convert between this machine's byte order and the ledger's, in either direction."""
    if sys.byteorder == "little":
        return data
    items = array(typecode, data)
    items.byteswap()
    return items.tobytes()


def _from_i32(data: bytes) -> TokenIds:
    return TokenIds.frombytes(little_endian(data, "i"))


def _from_u24(data: bytes) -> TokenIds:
    wide = bytearray(len(data) // 3 * 4)
    wide[0::4], wide[1::4], wide[2::4] = data[0::3], data[1::3], data[2::3]
    return _from_i32(bytes(wide))


def _from_f32(data: bytes) -> Logprobs:
    count = len(data) // 4
    return Logprobs.frombytes(struct.pack(f"{count}d", *struct.unpack(f"<{count}f", data)))


def _from_f64z(data: bytes) -> Logprobs:
    return Logprobs.frombytes(little_endian(zlib.decompress(data), "d"))


UNPACK: dict[str, Callable[[bytes], TokenIds | Logprobs]] = {
    "$i32": _from_i32,
    "$u24": _from_u24,
    "$f32": _from_f32,
    "$f64z": _from_f64z,
}
