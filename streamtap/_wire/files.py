"""Tells a file's kind by how it begins, and reads a compressed one. For logs and ledgers alike."""

import re
from collections.abc import Iterable, Iterator
from importlib import import_module
from typing import NamedTuple

from .codings import PIECE_BYTES, Decompressor, Undecodable

SIGNATURE_BYTES = 512
"""As much of a file's start as any signature needs. Tar's is the longest."""


class Container(NamedTuple):
    """A kind of file that may well hold what we look for, out of our reach."""

    what: str
    """Completes "it is ..."."""
    remedy: str


UNPACK = "unpack it, and replay the folder"
_EXPORT = "export the responses as JSON lines"

ZIP = Container("a zip archive", UNPACK)
_TAR = Container("a tar archive", UNPACK)
OTHER_COMPRESSION = Container(
    "compressed in another way", "compress it with gzip, bzip2, xz or zstd, or not at all"
)

# A string is a compression that `expand` undoes.
_SIGNATURES: dict[bytes, str | Container] = {
    rb"\x1f\x8b": "gzip",
    rb"BZh[1-9]1AY": "bz2",
    rb"\xfd7zXZ\0": "xz",
    rb"\x28\xb5\x2f\xfd": "zstd",
    rb"\x50\x2a\x4d\x18": "zstd",  # a frame to be skipped, with which `pzstd` begins
    rb"\x04\x22\x4d\x18|\xff\x06\0\0sNaPpY|\x1f\x9d|LZIP|\x5d\0\0": OTHER_COMPRESSION,
    rb"PK\x03\x04": ZIP,
    rb"[^\0\n]{1,100}.{156,256}(?<=^.{257})ustar[\0 ]": _TAR,
    rb"[^\0\n]{1,99}\0+(?<=^.{100})(?:[0-7 ]{7}\0){3}": _TAR,  # from before POSIX
    rb"7z\xbc\xaf|Rar!\x1a|!<arch>\n|07070[127][0-9A-Fa-f]{60}": Container(
        "an archive of files", UNPACK
    ),
    rb"\d{2,12}:\d{1,2}:[a-z_]+[;,]\d": Container("a mitmproxy flow file", "export it as HAR"),
    rb"\xd4\xc3\xb2\xa1|\xa1\xb2\xc3\xd4|\n\r\r\n.{4}\x4d\x3c": Container(
        "a packet capture", "export the HTTP bodies from it"
    ),
    rb"PAR1|ARROW1|Obj\x01|\x80[\x04\x05]\x95": Container(
        "a Parquet, Arrow, Avro or pickle file", _EXPORT
    ),
    rb"\0.{12}[:\w-]{0,20}:event-type": Container("an AWS event stream, as Bedrock sends", _EXPORT),
    rb"%PDF-|\{\\rtf": Container("a PDF or RTF document", "save it as plain text"),
}
_MODULES = {"gzip": "gzip", "bz2": "bz2", "xz": "lzma"}


def coding_of(head: bytes) -> str | None:
    """`gzip`, `bz2`, `xz` or `zstd`, if a file that begins with these 8 bytes is so compressed."""
    kind = _kind_of(head)
    return kind if isinstance(kind, str) else None


def container_of(head: bytes) -> Container | None:
    """What a file that begins so is, if it is one that we know and do not open."""
    kind = _kind_of(head)
    return kind if isinstance(kind, Container) else None


def _kind_of(head: bytes) -> str | Container | None:
    for signature, kind in _SIGNATURES.items():
        if re.match(signature, head[:SIGNATURE_BYTES], re.DOTALL):
            return kind
    return None


def expand(chunks: Iterable[bytes], coding: str) -> Iterator[bytes]:
    """A compressed file's content, in bounded pieces.

    Raises `Undecodable` if the file is cut or damaged, after giving all that comes before.
    """
    if coding == "zstd":
        yield from _expand_zstd(chunks)
        return
    compressed = _File(chunks, coding)
    try:
        with import_module(_MODULES[coding]).open(compressed) as file:
            while piece := file.read1(PIECE_BYTES):
                yield piece
    except EOFError as error:
        raise Undecodable(f"its {coding} data is cut short") from error
    except Exception as error:  # each library has its own
        if error is compressed.failure:
            raise
        raise Undecodable(f"it is not valid {coding}") from error
    # `bz2` and `lzma` stop without a word at a damaged part of `cat a.xz b.xz`.
    if not compressed.is_read_through:
        raise Undecodable(f"it is not valid {coding} to its end")


def _expand_zstd(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """`zstandard.open` cannot serve: it reads a file that was cut as if it were whole."""
    decompressor = Decompressor("zstd")
    for chunk in chunks:
        yield from decompressor.pieces(chunk)
    if not decompressor.ended:
        raise Undecodable("its zstd data is cut short")


class _File:
    """Chunks, as the file that `gzip.open` and its like ask for."""

    def __init__(self, chunks: Iterable[bytes], coding: str) -> None:
        self._chunks = iter(chunks) if coding == "gzip" else self._unpadded(chunks)
        self._may_end_in_zeros = coding == "bz2"
        self._zeros = 0
        self._held = bytearray()
        self.is_read_through = False
        self.failure: Exception | None = None
        """From the chunks themselves: a failing disk is not to be reported as bad data."""

    def read(self, size: int) -> bytes:
        try:
            while len(self._held) < size and (chunk := next(self._chunks, None)) is not None:
                self._held += chunk
        except Exception as error:
            self.failure = error
            raise
        data = bytes(self._held[:size])
        del self._held[:size]
        self.is_read_through = not data
        if not data and self._may_end_in_zeros and self._zeros:
            self._zeros -= 1  # it may be a part of the checksum
            return b"\0"
        return data

    def _unpadded(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        """Without the zeros at its end, with which `dd` fills a block. Only gzip skips those."""
        for chunk in chunks:
            if data := chunk.rstrip(b"\0"):
                for left in range(self._zeros, 0, -PIECE_BYTES):
                    yield bytes(min(left, PIECE_BYTES))
                yield data
                self._zeros = 0
            self._zeros += len(chunk) - len(data)
