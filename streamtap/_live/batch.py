"""Feeds a capture many events at a time. The user still gets each chunk at once.

Between two events of a live stream the CPU's caches go cold, and a capture then takes several times
as long as it does in a run of events. A chunk is put off only if it cannot hold the terminal event.
"""

from .._wire.events import pieces_of
from ..stages._hosted import HostedCapture

_MIN_BYTES = 32 << 10


class Batch:
    __slots__ = ("_capture", "_held", "_limit", "_room")

    def __init__(self, capture: HostedCapture) -> None:
        self._capture = capture
        self._held: list[bytes] = []
        self._room = 0  # how many more bytes may be put off
        # An engine steps all its streams together, and they should not all fall due together.
        self._limit = _MIN_BYTES + hash(capture.begin_mark.id) % _MIN_BYTES

    def hold(self, chunk: object) -> bool:
        """Put the chunk off, if it can be. For nearly every event, this is all that a tap does.

        It needs no lock. Another thread can only end the call, and then no later chunk matters.
        """
        # Only while each chunk ends an event is `[DONE]` sure to lie within one.
        if type(chunk) is bytes and len(chunk) < self._room and chunk.endswith(b"\n\n"):
            if chunk.find(b"[DONE]") >= 0:  # `in` is slower: it first tries it as an integer
                return False
            self._held.append(chunk)
            self._room -= len(chunk)
            return True
        return False

    def feed(self, chunk: bytes) -> bytes:
        """Feed the capture what was put off, and `chunk`. Returns what follows a terminal event."""
        held, self._held, self._room = self._held, [], 0
        capture, pieces = self._capture, pieces_of(chunk)
        if held:
            capture.feed(b"".join(held))
        for at, piece in enumerate(pieces):
            capture.feed(piece)
            if capture.record is not None:
                return b"".join(pieces[at + 1 :])
        if chunk.endswith(b"\n\n") and capture.record is None and capture.waits_for_done:
            self._room = self._limit
        return b""

    def flush(self) -> None:
        self.feed(b"")
