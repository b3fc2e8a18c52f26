"""Feeds a capture a few kilobytes at a time. The user still gets each chunk at once.

Between two events of a live stream the CPU's caches go cold, and a capture then takes several times
as long as it does in a run of events. A chunk is put off only if it cannot hold the terminal event.
"""

from ..stages._capture import Capture

_MIN_BYTES = 8192


class Batch:
    __slots__ = ("_can_wait", "_capture", "_held", "_limit", "_size")

    def __init__(self, capture: Capture) -> None:
        self._capture = capture
        self._held: list[bytes] = []
        self._size = 0
        self._can_wait = False
        # An engine steps all its streams together, and they should not all fall due together.
        self._limit = _MIN_BYTES + hash(capture._begin_mark.id) % _MIN_BYTES

    def add(self, chunk: bytes) -> bool:
        """Return whether the capture has now been fed."""
        # Only while each chunk ends an event is `[DONE]` sure to lie within one.
        whole = chunk.endswith(b"\n\n")
        if self._can_wait and whole and b"[DONE]" not in chunk:
            self._held.append(chunk)
            self._size += len(chunk)
            if self._size < self._limit:
                return False
            self.flush()
        else:
            self.flush()
            self._capture.feed(chunk)
            self._can_wait = whole and self._capture._waits_for_done
        return True

    def flush(self) -> None:
        if self._held:
            held, self._held, self._size = self._held, [], 0
            self._capture.feed(b"".join(held))
