"""Watches the order in which one choice's deltas come, which its counts alone cannot vouch for.

Eight ids and a count of eight look exact even if five are one response's and three another's, as
when a proxy retries in mid-stream, or if two events changed places. What gives those away is lost
once the deltas are merged, so it is noted here. None of it matters to a choice that has no ids.
"""

from collections.abc import Iterator

from .._core.deltas import Fault, Step
from .._core.findings import EVENTS_REORDERED, RESPONSES_MIXED


class RunningCount:
    def __init__(self) -> None:
        self._last = 0
        self.fall: tuple[int, int] | None = None

    def note(self, count: int | None) -> None:
        if count is not None:
            if count < self._last and self.fall is None:
                self.fall = self._last, count
            self._last = count


class Witnesses:
    def __init__(self) -> None:
        self.count = RunningCount()
        self.response_ids: list[str] = []
        """The first two under which tokens came. One would be right."""
        self._list_ids: set[str] = set()
        self._finished = False
        self._finished_under: str | None = None
        self._ids_after_finish = False
        self._second_message = False

    def note_step(self, step: Step, response_id: str | None) -> None:
        if step.token_ids or step.logprobs:
            known = self.response_ids
            if response_id is not None and response_id not in known and len(known) < 2:
                known.append(response_id)
            # Logprobs alone may follow the finish: SGLang's parsers flush them last.
            self._ids_after_finish |= self._finished and _names_ids(step)
        if self._finished and (step.text or step.reasoning):
            self._second_message |= self._finished_under not in (None, response_id)

    def note_whole_list(self, response_id: str | None) -> None:
        if response_id is not None:
            self._list_ids.add(response_id)

    def note_finish(self, response_id: str | None) -> None:
        self._finished, self._finished_under = True, response_id

    def faults(self, index: int, reply_ids: set[str], *, has_ids: bool) -> Iterator[Fault]:
        """`reply_ids` are those under which any choice's tokens came.

        SGLang gives each choice an id of its own, and sends all their lists under one of them.
        """
        if self._second_message:
            yield RESPONSES_MIXED.fault("Another response goes on after this one's finish", index)
        if not has_ids:
            return
        strangers = sorted(self._list_ids - reply_ids) if self.response_ids else []
        if len(ids := [*self.response_ids, *strangers]) > 1:
            what = f"The tokens came under the ids {ids[0]!r:.80} and {ids[1]!r:.80}"
            yield RESPONSES_MIXED.fault(what, index)
        if self._ids_after_finish:
            yield EVENTS_REORDERED.fault("Token ids came after the finish", index)
        if self.count.fall is not None:
            what = "The running count fell from {} to {}".format(*self.count.fall)
            yield EVENTS_REORDERED.fault(what, index)


def _names_ids(step: Step) -> bool:
    return bool(step.token_ids) or any(
        entry.id is not None or (entry.token or "").startswith("token_id:")
        for entry in step.logprobs or ()
    )
