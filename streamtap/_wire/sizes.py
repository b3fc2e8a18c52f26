"""How large one event may grow."""

from .._core.limits import MAX_EXPERTS_EVENT_BYTES

_EXPERTS = b"routed_experts"


class SizeLimit:
    """The limit on the event that is being gathered. Make a new one for the next.

    Routed experts come in the same event as the ids, and dwarf all else. Only an event that has
    them gets the higher limit, so that a line that never ends still costs little.
    """

    __slots__ = ("_decided", "most")

    def __init__(self, usual: int) -> None:
        self.most = usual
        self._decided = False

    def is_passed(self, size: int, *held: bytes | bytearray) -> bool:
        """`held` is the event so far, which is searched once, when it passes the usual limit."""
        if size > self.most and not self._decided:
            self._decided, seam = True, b""
            for piece in held:
                if _EXPERTS in piece or _EXPERTS in seam + piece[: len(_EXPERTS)]:
                    self.most = MAX_EXPERTS_EVENT_BYTES
                seam = (seam + piece[-len(_EXPERTS) :])[-len(_EXPERTS) :]
        return size > self.most
