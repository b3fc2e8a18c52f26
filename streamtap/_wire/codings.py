"""Undoes compression: a body's `Content-Encoding`, or a file's own.

A few compressed bytes can stand for gigabytes, so every library is asked for a bounded piece at a
time, and the caller can stop between two pieces.
"""

import zlib
from collections.abc import Callable, Iterable, Iterator
from importlib import import_module
from typing import Any

Decode = Callable[[bytes], bytes]

# Not every library can limit its output, but this much gzip or zstd gives 16 MiB at the most.
_SLICE_BYTES = 512
_PIECE_BYTES = 1 << 18
_MAX_CHUNK_BYTES = 64 << 20

_HTTP_CODINGS = ("gzip", "x-gzip", "deflate", "zstd", "br")
_MAGIC = {
    b"\x1f\x8b": "gzip",
    b"\xfd7zXZ\x00": "xz",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\x50\x2a\x4d\x18": "zstd",  # a frame to be skipped, with which `pzstd` begins
} | {b"BZh%d1AY" % level: "bz2" for level in range(1, 10)}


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
    layers = [_Decompressor(name) for name in names if name in _HTTP_CODINGS]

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


def coding_of(head: bytes) -> str | None:
    """`gzip`, `bz2`, `xz` or `zstd`, if a file that begins with these 8 bytes is so compressed."""
    return next((name for magic, name in _MAGIC.items() if head.startswith(magic)), None)


def expand(chunks: Iterable[bytes], coding: str) -> Iterator[bytes]:
    """A whole file's content, in pieces. All that precedes a cut is given before that is raised."""
    decompressor = _Decompressor(coding)
    for chunk in chunks:
        yield from decompressor.pieces(chunk)
    if not decompressor.ended:
        raise Undecodable(f"its {coding} data is cut short")


class _Decompressor:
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
            # Zeros after a frame are padding, as tapes and `xz` add it.
            while rest := rest.lstrip(b"\0") if self.ended else rest:
                if self._frame is None or self._frame.eof:
                    self._frame = _open_frame(self._coding, rest)
                frame = self._frame
                if hasattr(frame, "needs_input"):  # it can limit its output, and bz2 must
                    yield frame.decompress(rest, _PIECE_BYTES)
                    while not (frame.eof or frame.needs_input):
                        yield frame.decompress(b"", _PIECE_BYTES)
                else:
                    yield frame.decompress(rest)
                rest = frame.unused_data if frame.eof else b""

    def _brotli(self, data: bytes) -> Iterator[bytes]:
        if not data:
            return
        frame = self._frame = self._frame or _library("brotli", "brotlicffi").Decompressor()
        if not hasattr(frame, "can_accept_more_data"):  # before Brotli 1.2, there is no limit
            yield frame.process(data)
            return
        while piece := frame.process(data, output_buffer_limit=_PIECE_BYTES):
            yield piece
            data = b""


def _open_frame(coding: str, opening: bytes) -> Any:
    if coding == "bz2":
        return _library("bz2").BZ2Decompressor()
    if coding == "xz":
        return _library("lzma").LZMADecompressor()
    if coding == "zstd":
        zstd = _library("zstandard", "backports.zstd", "compression.zstd").ZstdDecompressor()
        return zstd if hasattr(zstd, "eof") else zstd.decompressobj()
    if coding == "deflate":
        # RFC 9110, 8.4.1.2: some servers leave out the zlib header, whose first four bits are 8.
        has_header = opening[0] & 0x0F == 8
        return zlib.decompressobj(zlib.MAX_WBITS if has_header else -zlib.MAX_WBITS)
    return zlib.decompressobj(zlib.MAX_WBITS | 16)


def _library(*names: str) -> Any:
    for name in names:
        try:
            return import_module(name)
        except ImportError:
            continue
    raise Undecodable(f"the package `{names[0]}` is not installed")
