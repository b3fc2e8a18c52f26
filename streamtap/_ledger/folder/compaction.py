"""Takes lines out of a file where the disk has no room for a copy of it.

The lines that stay slide down over those that go, and then the end is cut off:

    A x x B C x D     B and C fit into the gap before them
    A B C B C x D     once those copies are on the disk, the originals join the gap
    A B C D

No step overwrites the only copy of a line, and a line that is there twice is read once. So a kill
loses nothing. The file gets a new name before each step, which tells a reader that is in the middle
of it to begin again.
"""

import os
from collections.abc import Callable, Iterator
from io import FileIO
from pathlib import Path

from ..format.entries import Head, salvage
from .files import COMPACTING, HEADER, lines_of

_STEP_BYTES = 16 << 20
_BLANK_LINE = b" " * 4095 + b"\n"
_LEAST_SHARE = 0.001
"""A step moves no more than the gap holds, so to free less of a file would take too many."""


def compact(path: Path, name: str, goes: Callable[[Head], bool]) -> Path | None:
    """Returns its new path, which is like `name`; or `None` if too little would be freed."""
    with FileIO(path, "r+") as file:
        size = os.fstat(file.fileno()).st_size
        # A call that stays may borrow from one that goes, and there is no room to store it again.
        heads = (entry.head for line in lines_of(file, 0, size) for _, entry in salvage(line))
        lenders = {head.rollout for head in heads if head.kind == "record" and not goes(head)}

        def kept_lines() -> Iterator[tuple[int, bytes]]:
            start = 0
            for line in lines_of(file, 0, size):
                found = [entry.head for _, entry in salvage(line)]
                if any(head.rollout in lenders or not goes(head) for head in found):
                    yield start, line
                elif not found and line.strip() and line.endswith(b"\n"):
                    yield start, line  # the header, or damage
                start += len(line)

        if size - sum(len(line) for _, line in kept_lines()) < size * _LEAST_SHARE:
            return None
        slide = _Slide(file, path, name)
        for start, line in kept_lines():
            slide.keep(start, line)
        return slide.finish()


class _Slide:
    def __init__(self, file: FileIO, path: Path, name: str) -> None:
        self._file, self._path, self._name = file, path, name
        self._end = 0
        """The lines before this offset have their final places."""
        self._gap_end = 0
        """From `_end` to here there is nothing that is needed."""
        self._blank_to = 0
        self._moving = bytearray()

    def keep(self, start: int, line: bytes) -> None:
        if len(self._moving) + len(line) > min(self._gap_end - self._end, _STEP_BYTES):
            self._step()
        if not self._moving:
            self._gap_end = start
        if self._moving or len(line) <= start - self._end:
            self._moving += line
        else:  # it would overwrite itself, so it stays, and the gap before it is given up
            self._step()
            self._end = start + len(line)

    def finish(self) -> Path:
        self._step()
        self._rename()
        self._file.truncate(self._end)
        os.fsync(self._file.fileno())
        if self._end <= len(HEADER):
            self._path.unlink()
            return self._path
        # Under its old name, its writer would take it for a file that someone has truncated.
        name = Path(self._name)
        stem = name.stem.partition("~")[0]
        return self._path.rename(name.with_stem(f"{stem}~{os.urandom(4).hex()}"))

    def _step(self) -> None:
        if self._gap_end <= self._end:
            return
        self._rename()
        # Blanked first, or the rest of a line that is half overwritten would show as damage.
        for start in range(max(self._end, self._blank_to), self._gap_end, len(_BLANK_LINE)):
            self._write(start, _BLANK_LINE[-(self._gap_end - start) :])
        self._blank_to = self._gap_end
        if self._moving:
            self._write(self._end, bytes(self._moving))
            os.fsync(self._file.fileno())
            self._end += len(self._moving)
            self._moving.clear()

    def _rename(self) -> None:
        self._path = self._path.rename(f"{self._name}{COMPACTING}{os.urandom(4).hex()}")

    def _write(self, start: int, data: bytes) -> None:
        self._file.seek(start)
        while data:
            data = data[self._file.write(data) :]
