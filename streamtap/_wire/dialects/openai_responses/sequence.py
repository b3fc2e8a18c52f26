"""Uses `sequence_number` to notice lost and repeated events."""

from ...._core.deltas import Fault
from ...._core.findings import EVENT_LOST, EVENT_REPEATED

_MAX_GAPS = 64


class SequenceCheck:
    def __init__(self) -> None:
        self.due: int | None = None  # a resumed stream starts anywhere
        self._gaps: list[range] = []
        self._late: set[int] = set()

    def advance(self, number: int) -> bool:
        """Whether `number` is in order. A negative one is a server's placeholder."""
        if number < 0:
            return True
        if self.due is None:
            self._gaps.append(range(number))
        elif number != self.due:
            return False
        self.due = number + 1
        return True

    def explain(self, number: int) -> tuple[bool, list[Fault]]:
        """For a number out of order: whether it is a repeat, and what to report."""
        expected = self.due or 0
        if number > expected:
            if len(self._gaps) < _MAX_GAPS:
                self._gaps.append(range(expected, number))
            self.due = number + 1
            return False, [EVENT_LOST.fault(f"Event {number} came where {expected} was due")]
        if number not in self._late and any(number in gap for gap in self._gaps):
            self._late.add(number)
            return False, [EVENT_LOST.fault(f"Event {number} came out of order")]
        return True, [EVENT_REPEATED.fault(f"Sequence number {number} came twice")]
