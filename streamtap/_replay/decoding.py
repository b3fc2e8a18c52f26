"""A file's content as UTF-8, however it was compressed and encoded."""

import codecs
import json
from collections.abc import Callable, Iterator
from itertools import chain, dropwhile
from pathlib import Path
from typing import IO

from .._core.errors import UsageError
from .._wire.codings import Undecodable
from .._wire.files import SIGNATURE_BYTES, coding_of, container_of, expand
from .._wire.sizes import SizeLimit
from .notices import LogError, NoStream, refusal

CHUNK_BYTES = 1 << 18
_MAX_LAYERS = 3
_HOLE = bytes(4)  # more zeros than a text begins with, in any encoding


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
    """A file's text. Raises `LogError` where it cannot go on, after all that came before."""
    head, chunks = peek(chunks, _shows_signature)
    for _ in range(_MAX_LAYERS):
        if coding := coding_of(head):
            head, chunks = peek(_decompressed(chunks, coding), _shows_signature)
    if container := container_of(head):
        raise refusal(container.what, container.remedy)
    if head.startswith(_HOLE):
        head, chunks = peek(_after_hole(chunks), _shows_signature)
    yield from _transcoded(chunks, json.detect_encoding(head))


def _shows_signature(head: bytes) -> bool:
    """A stream on a pipe is not kept waiting for the length of a tar file's header."""
    return len(head) >= SIGNATURE_BYTES or head.startswith((b"data:", b"event:"))


def _after_hole(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Logrotate's `copytruncate` leaves zeros in place of all that the program wrote before."""
    rest = dropwhile(lambda chunk: not chunk.strip(b"\0"), chunks)
    yield next(rest, b"").lstrip(b"\0")
    yield from rest


def _transcoded(chunks: Iterator[bytes], encoding: str) -> Iterator[bytes]:
    if encoding.startswith("utf-8"):
        yield from chunks  # undecoded, so that a bad byte costs only its own event
        return
    decoder = codecs.getincrementaldecoder(encoding)("surrogatepass")
    failure: type[LogError] = NoStream  # if it fails at once, it is some binary file
    try:
        for text in map(decoder.decode, chunks):
            # A lone surrogate stays invalid, so its event is reported and not mended.
            yield text.encode("utf-8", "surrogatepass")
            failure = LogError
    except UnicodeDecodeError as error:
        raise failure(f"it is binary data, or {encoding} that is damaged") from error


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
    unended = _UnendedLine(limit)
    for chunk in chunks:
        if b"\r" in chunk:
            chunk = chunk.replace(b"\r\n", b"\n")
        first, *lines = chunk.split(b"\n")
        unended.add(first)
        if lines:
            ended, unended = unended, _UnendedLine(limit)
            unended.add(lines.pop())
            yield [ended.line(), *lines]
    if unended.size:
        yield [unended.line()]


class _UnendedLine:
    """A line that spans chunks. Past the limit it is only measured, and no longer held."""

    def __init__(self, limit: int) -> None:
        self._limit = SizeLimit(limit)
        self._held = bytearray()
        self.size = 0

    def add(self, piece: bytes) -> None:
        self.size += len(piece)
        if self._limit.is_passed(self.size, self._held, piece):
            self._held.clear()
        else:
            self._held += piece

    def line(self) -> bytes | None:
        return bytes(self._held) if self.size <= self._limit.most else None
