"""Undoes a body's `Content-Encoding`, as its chunks arrive.

A few compressed bytes can stand for gigabytes, so every library is asked for a bounded piece at a
time, and the caller can stop between two pieces.
"""

import zlib
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any

Decode = Callable[[bytes], bytes]

# Not every library can limit its output, but this much gzip or zstd gives 16 MiB at the most.
_SLICE_BYTES = 512
PIECE_BYTES = 1 << 18
_MAX_CHUNK_BYTES = 64 << 20

_HTTP_CODINGS = ("gzip", "x-gzip", "deflate", "zstd", "br")


class Undecodable(Exception):
    """The message completes "the body cannot be decoded, because ..."."""


class TooLarge(Undecodable):
    """It is sound, for all we know, but more than we will hold."""


def decoder_for(content_encoding: str, *, limit: int = _MAX_CHUNK_BYTES) -> Decode | None:
    """A function from a body's next chunk to its decoded bytes, or `None` if it is not encoded.

    It raises `TooLarge` if one chunk gives more than `limit` bytes.
    """
    if not content_encoding:
        return None
    names = [name.strip() for name in reversed(content_encoding.lower().split(","))]
    # Like HTTP clients, ignore unknown names: some servers put a charset here.
    layers = [Decompressor(name) for name in names if name in _HTTP_CODINGS]

    def decode(data: bytes) -> bytes:
        for layer in layers:
            decoded = bytearray()
            for piece in layer.pieces(data):
                decoded += piece
                if len(decoded) > limit:
                    raise TooLarge(f"it expands to more than {limit:,} bytes at once")
            data = bytes(decoded)
        return data

    return decode if layers else None


class Decompressor:
    """Decodes data made of one or more compressed frames, as `cat a.gz b.gz` gives."""

    def __init__(self, coding: str) -> None:
        self._coding = coding
        self._frame: Any = None

    @property
    def ended(self) -> bool:
        if self._frame is None:
            return False
        return bool(self._frame.is_finished() if self._coding == "br" else self._frame.eof)

    def pieces(self, data: bytes) -> Iterator[bytes]:
        try:
            yield from filter(None, (self._brotli if self._coding == "br" else self._frames)(data))
        except Undecodable:
            raise
        except Exception as error:  # each library has its own
            raise Undecodable(f"it is not valid {self._coding}") from error

    def _frames(self, data: bytes) -> Iterator[bytes]:
        for start in range(0, len(data), _SLICE_BYTES):
            rest = data[start : start + _SLICE_BYTES]
            while rest := self._without_padding(rest):
                if self._frame is None or self._frame.eof:
                    self._frame = _open_frame(self._coding, rest)
                yield self._frame.decompress(rest)
                rest = self._frame.unused_data if self._frame.eof else b""

    def _without_padding(self, data: bytes) -> bytes:
        """Zeros after a frame are padding, as tapes add it."""
        return data.lstrip(b"\0") if self.ended else data

    def _brotli(self, data: bytes) -> Iterator[bytes]:
        if not data:
            return
        if self._frame is None:
            self._frame = _library("brotli").Decompressor()
        if not hasattr(self._frame, "can_accept_more_data"):
            yield self._frame.process(data)  # before Brotli 1.2, there is no limit
            return
        while piece := self._frame.process(data, output_buffer_limit=PIECE_BYTES):
            yield piece
            data = b""


def _open_frame(coding: str, opening: bytes) -> Any:
    if coding == "zstd":
        return _library("zstandard").ZstdDecompressor().decompressobj()
    if coding == "deflate":
        # RFC 9110, 8.4.1.2: some servers leave out the zlib header, whose first four bits are 8.
        has_header = opening[0] & 0x0F == 8
        return zlib.decompressobj(zlib.MAX_WBITS if has_header else -zlib.MAX_WBITS)
    return zlib.decompressobj(zlib.MAX_WBITS | 16)


def _library(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError as error:
        raise Undecodable(f"the package `{name}` is not installed") from error
