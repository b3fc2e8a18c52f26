"""A file's content as UTF-8, however it was compressed and encoded."""

import codecs
import io
from collections.abc import Callable, Iterator
from importlib import import_module
from itertools import chain
from pathlib import Path
from typing import IO, Any

from .._core.errors import UsageError
from .notices import LogError

Line = tuple[int, bytes | None]
"""Its number in the file, and its text; `None` if it is too long to hold."""

CHUNK_BYTES = 1 << 18
_COMPRESSORS = {b"\x1f\x8b": "gzip", b"BZh91AY": "bz2", b"\xfd7zXZ\x00": "lzma"}
_FOREIGN = {b"PK\x03\x04": "a zip archive", b"\x28\xb5\x2f\xfd": "compressed with zstd"}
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
    head, chunks = peek(chunks, lambda head: len(head) >= 8)
    for magic, what in _FOREIGN.items():
        if head.startswith(magic):
            raise LogError(f"it is {what}; unpack it first")
    for magic, module in _COMPRESSORS.items():
        if head.startswith(magic):
            head, chunks = peek(_decompressed(chunks, module), lambda head: len(head) >= 8)
            break
    encoding = _encoding_of(head)
    yield from chunks if encoding is None else _transcoded(chunks, encoding)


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


def _decompressed(chunks: Iterator[bytes], module: str) -> Iterator[bytes]:
    with import_module(module).open(_Reader(chunks)) as file:
        while True:
            try:
                chunk = file.read1(CHUNK_BYTES)
            except Exception as error:  # each library has its own
                raise LogError(f"its {module} data is cut or damaged ({error})") from error
            if not chunk:
                return
            yield chunk


class _Reader(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._rest = memoryview(b"")

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._chunks, b""))
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size


def read_text(path: Path) -> bytes:
    """A small file, such as a request, as UTF-8 with no mark."""
    try:
        return b"".join(as_utf8(iter([path.read_bytes()]))).removeprefix(codecs.BOM_UTF8)
    except (OSError, LogError) as error:
        raise LogError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from error


def split_lines(chunks: Iterator[bytes], limit: int) -> Iterator[bytes | None]:
    """Each line without its LF, or its CR if that is all there is. `None` if over `limit` bytes."""
    head, chunks = peek(chunks, lambda head: b"\n" in head or len(head) > 1 << 16)
    if b"\r" in head and b"\n" not in head:
        chunks = (chunk.replace(b"\r", b"\n") for chunk in chunks)
    held: list[bytes] = []
    size = 0
    for chunk in chunks:
        first, *lines = chunk.split(b"\n")
        size += len(first)
        if size <= limit:
            held.append(first)
        if lines:
            whole = b"".join(held) if size <= limit else None
            held = [lines.pop()]
            size = len(held[0])
            yield whole
            yield from lines
    if size:
        yield b"".join(held) if size <= limit else None
