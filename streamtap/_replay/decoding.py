"""A file's content as UTF-8, however it was compressed and encoded."""

import codecs
import re
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import IO

from .._core.errors import UsageError
from .._wire.codings import Undecodable, coding_of, expand
from .._wire.sizes import SizeLimit
from .notices import LogError, refusal

CHUNK_BYTES = 1 << 18
_MAX_LAYERS = 3
_UNPACK = "unpack it, and replay the folder"
_EXPORT = "export the responses as JSON lines"
# Files that may well hold responses, out of reach. Each is known by how it begins.
_CONTAINERS = [
    (rb"PK\x03\x04", "a zip archive", _UNPACK),
    (rb"[^\0\n]{1,99}\0.{99,255}(?<=^.{257})ustar", "a tar archive", _UNPACK),
    (rb"[^\0\n]{1,99}\0+(?<=^.{100})(?:[0-7 ]{7}\0){3}", "a tar archive", _UNPACK),
    (rb"7z\xbc\xaf|Rar!\x1a|!<arch>\n|07070[127][0-9A-Fa-f]{60}", "an archive of files", _UNPACK),
    (rb"\x04\x22\x4d\x18|\xff\x06\0\0sNaPpY|\x1f\x9d|LZIP|\x5d\0\0", "compressed in another way",
     "compress it with gzip, bzip2, xz or zstd, or not at all"),
    (rb"\d{2,12}:\d{1,2}:[a-z_]+[;,]\d", "a mitmproxy flow file", "export it as HAR"),
    (rb"\xd4\xc3\xb2\xa1|\xa1\xb2\xc3\xd4|\n\r\r\n.{4}\x4d\x3c", "a packet capture",
     "export the HTTP bodies from it"),
    (rb"PAR1|ARROW1|Obj\x01|\x80[\x04\x05]\x95", "a Parquet, Arrow, Avro or pickle file", _EXPORT),
    (rb"\0.{12}[:\w-]{0,20}:event-type", "an AWS event stream, as Bedrock sends", _EXPORT),
    (rb"%PDF-|\{\\rtf", "a PDF or RTF document", "save it as plain text"),
]  # fmt: skip
_MARKS = {  # UTF-32's begin with UTF-16's, so they come first
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def chunks_of(file: IO[bytes], on_read: Callable[[int], object]) -> Iterator[bytes]:
    read = getattr(file, "read1", file.read)  # `read` would wait for a pipe to fill the chunk
    while chunk := read(CHUNK_BYTES):
        if isinstance(chunk, str):
            raise UsageError('replay needs a binary file: open it with "rb"')
        on_read(len(chunk))
        yield chunk


def peek(chunks: Iterator[bytes], enough: Callable[[bytes], bool]) -> tuple[bytes, Iterator[bytes]]:
    """The start of the content, and the whole of it."""
    head = b""
    while not enough(head) and (chunk := next(chunks, None)) is not None:
        head += chunk
    return head, chain([head], chunks)


def as_utf8(chunks: Iterator[bytes]) -> Iterator[bytes]:
    head, chunks = peek(chunks, _shows_container)
    for _ in range(_MAX_LAYERS):
        if coding := coding_of(head[:8]):
            head, chunks = peek(_decompressed(chunks, coding), _shows_container)
    for start, what, remedy in _CONTAINERS:
        if re.match(start, head[:512], re.DOTALL):
            raise refusal(what, remedy)
    encoding = _encoding_of(head)
    yield from chunks if encoding is None else _transcoded(chunks, encoding)


def _shows_container(head: bytes) -> bool:
    """A stream on a pipe is not kept waiting for the length of a tar file's header."""
    return len(head) >= 512 or (len(head) >= 8 and head.startswith((b"data:", b"event:")))


def _encoding_of(head: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    # With no mark, the zero half of each ASCII character gives UTF-16 away.
    zeros = [byte == 0 for byte in head[:8]]
    if zeros == [False, True] * 4:
        return "utf-16-le"
    return "utf-16-be" if zeros == [True, False] * 4 else None


def _transcoded(chunks: Iterator[bytes], encoding: str) -> Iterator[bytes]:
    decoder = codecs.getincrementaldecoder(encoding)("surrogatepass")
    try:
        for chunk in chunks:
            # A lone surrogate stays invalid, so its event is reported and not mended.
            yield decoder.decode(chunk).encode("utf-8", "surrogatepass")
    except UnicodeDecodeError as error:
        raise LogError(f"it is not valid {encoding}") from error


def _decompressed(chunks: Iterator[bytes], coding: str) -> Iterator[bytes]:
    try:
        yield from expand(chunks, coding)
    except Undecodable as reason:
        raise LogError(str(reason)) from reason


def read_text(path: Path) -> bytes:
    """A small file, such as a request, as UTF-8 with no mark."""
    try:
        return b"".join(as_utf8(iter([path.read_bytes()]))).removeprefix(codecs.BOM_UTF8)
    except (OSError, LogError) as error:
        raise LogError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from error


def line_batches(chunks: Iterator[bytes], limit: int) -> Iterator[list[bytes | None]]:
    """The lines that each chunk ends, without their ends. `None` is one of over `limit` bytes."""
    head, chunks = peek(chunks, lambda head: b"\n" in head or len(head) > 1 << 16)
    if b"\r" in head and b"\n" not in head:
        chunks = (chunk.replace(b"\r", b"\n") for chunk in chunks)
    held, size, most = bytearray(), 0, SizeLimit(limit)
    for chunk in chunks:
        first, *lines = (chunk.replace(b"\r\n", b"\n") if 13 in chunk else chunk).split(b"\n")
        size += len(first)
        if most.is_passed(size, held, first):
            held.clear()
        else:
            held += first
        if lines:
            whole = bytes(held) if size <= most.most else None
            held, most = bytearray(lines.pop()), SizeLimit(limit)
            size = len(held)
            yield [whole, *lines]
    if size:
        yield [bytes(held) if size <= most.most else None]
