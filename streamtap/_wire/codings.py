"""Undoes a `Content-Encoding` on our own copy of a body."""

import zlib
from collections.abc import Callable
from importlib import import_module
from typing import Any

from .._core.limits import MAX_EVENT_BYTES

Decode = Callable[[bytes], bytes]

# Not every library can limit its output, but this much gzip or zstd gives 16 MiB at the most.
_SLICE_BYTES = 512
_TOO_LARGE = f"it expands to more than {MAX_EVENT_BYTES >> 20} MiB at once"


class Undecodable(Exception):
    """The message completes "the body cannot be decoded, because ..."."""


def decoder_for(content_encoding: str) -> Decode | None:
    """A function from a body's next chunk to its decoded bytes, or `None` if it is not encoded."""
    names = [name.strip() for name in reversed(content_encoding.lower().split(","))]
    # Like HTTP clients, ignore unknown names: some servers put a charset here.
    layers = [(name, _CODINGS[name]()) for name in names if name in _CODINGS]

    def decode(data: bytes) -> bytes:
        for name, layer in layers:
            try:
                data = layer(data)
            except Undecodable:
                raise
            except Exception as error:  # each library has its own
                raise Undecodable(f"it is not valid {name}") from error
        return data

    return decode if layers else None


class _Frames:
    """Decodes a body made of one or more compressed frames, each with its own decompressor."""

    def __init__(self, open_frame: Callable[[bytes], Any]) -> None:
        self._open_frame = open_frame
        self._frame: Any = None

    def __call__(self, data: bytes) -> bytes:
        decoded = bytearray()
        for start in range(0, len(data), _SLICE_BYTES):
            piece = data[start : start + _SLICE_BYTES]
            while piece:
                if self._frame is None or self._frame.eof:
                    self._frame = self._open_frame(piece)
                decoded += self._frame.decompress(piece)
                piece = self._frame.unused_data if self._frame.eof else b""
            if len(decoded) > MAX_EVENT_BYTES:
                raise Undecodable(_TOO_LARGE)
        return bytes(decoded)


class _Brotli:
    def __init__(self) -> None:
        self._decompressor: Any = None

    def __call__(self, data: bytes) -> bytes:
        if self._decompressor is None:
            self._decompressor = _library("brotli", "brotlicffi").Decompressor()
        can_limit = hasattr(self._decompressor, "can_accept_more_data")  # from Brotli 1.2
        limit = {"output_buffer_limit": MAX_EVENT_BYTES} if can_limit else {}
        decoded: bytes = self._decompressor.process(data, **limit) if data else b""
        if len(decoded) >= MAX_EVENT_BYTES:
            raise Undecodable(_TOO_LARGE)
        return decoded


def _open_gzip(opening: bytes) -> Any:
    return zlib.decompressobj(zlib.MAX_WBITS | 16)


def _open_deflate(opening: bytes) -> Any:
    # RFC 9110, 8.4.1.2: some servers leave out the zlib header, whose first four bits are 8.
    has_header = opening[0] & 0x0F == 8
    return zlib.decompressobj(zlib.MAX_WBITS if has_header else -zlib.MAX_WBITS)


def _open_zstd(opening: bytes) -> Any:
    decompressor = _library("zstandard", "backports.zstd", "compression.zstd").ZstdDecompressor()
    return decompressor if hasattr(decompressor, "eof") else decompressor.decompressobj()


def _library(*names: str) -> Any:
    for name in names:
        try:
            return import_module(name)
        except ImportError:
            continue
    raise Undecodable(f"the package `{names[0]}` is not installed")


_CODINGS: dict[str, Callable[[], Decode]] = {
    "gzip": lambda: _Frames(_open_gzip),
    "x-gzip": lambda: _Frames(_open_gzip),
    "deflate": lambda: _Frames(_open_deflate),
    "zstd": lambda: _Frames(_open_zstd),
    "br": _Brotli,
}
