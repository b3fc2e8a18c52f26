"""What a form is."""

from collections.abc import Sequence
from typing import NamedTuple


class Unread(NamedTuple):
    """Text that may hold a response, and that cannot be read without a guess."""

    text: bytes
    what: str
    """Completes "skipped ..."."""


Unwrapped = Sequence[bytes | Unread]


class Form:
    """One thing that gets put around a log's lines. It gives back unchanged what is not its own."""

    busy = False
    """It is in the middle of something, so it must see even lines that are plainly events."""

    def state(self) -> object:
        """All that it has learnt from earlier lines that could change how it reads the next."""
        return self.busy

    def unwrap(self, line: bytes) -> Unwrapped:
        """The lines inside this one. May raise `LogError`, to refuse the rest of the log."""
        raise NotImplementedError

    def flush(self) -> Unwrapped:
        """What is still held when the log ends."""
        return []
