"""Watches the order in which deltas come, and the response ids that they come under.

Eight ids and a count of eight look exact even if five are one response's and three another's, as
when a proxy retries in mid-stream, or if two events changed places. What gives those away is lost
once the deltas are merged, so it is noted here.

Hosted APIs give every event a new id, or end with a count of zero. They send no token ids, so these
signs count only against a choice that has some.
"""

from collections import defaultdict
from collections.abc import Iterator

from msgspec import Struct

from ..._core.deltas import Count, Fault, Snapshot, Step
from ..._core.findings import EVENTS_REORDERED, RESPONSES_MIXED


class _Seen(Struct):
    """What has been seen of one choice. Of response ids, two are enough to keep."""

    steps_under: list[str] = []
    """The response ids beside its streamed ids and logprobs."""
    lists_under: list[str] = []
    """Those beside a whole list of its ids."""
    prompt_under: str | None = None
    finished: bool = False
    finished_under: str | None = None
    count: int = 0
    prompt_count: int | None = None
    fall: str | None = None
    ids_after_finish: bool = False
    spoke_after_finish: bool = False
    spoke_again: bool = False
    """After the finish, and under another response id."""
    mixture: str | None = None
    """Any other sign of a second response."""


class Witnesses:
    def __init__(self) -> None:
        self._response_id: str | None = None  # that of the event being merged
        self._seen: defaultdict[int | None, _Seen] = defaultdict(_Seen)  # `None`: the whole reply

    def note_step(self, step: Step) -> None:
        seen = self._seen[step.choice]
        if step.token_ids or step.logprobs:
            self._note_id(seen.steps_under)
        if seen.finished:
            # Logprobs alone may follow the finish: SGLang's parsers flush them last.
            seen.ids_after_finish |= _names_ids(step)
            if step.text or step.reasoning:
                seen.spoke_after_finish = True
                seen.spoke_again |= seen.finished_under not in (None, self._response_id)

    def note_count(self, count: Count) -> None:
        if count.choice is not None and count.prompt_tokens:
            # llama.cpp's own stream has no response id, but counts its prompt in every event.
            seen, now = self._seen[count.choice], count.prompt_tokens
            if seen.prompt_count not in (None, now):
                seen.mixture = f"The prompt's count changed from {seen.prompt_count} to {now}"
            seen.prompt_count = now
        if count.completion_tokens is not None:
            seen = self._seen[count.choice]
            if count.completion_tokens < seen.count:
                seen.fall = f"The running count fell from {seen.count} to {count.completion_tokens}"
            seen.count = count.completion_tokens

    def note_snapshot(self, snapshot: Snapshot) -> None:
        if snapshot.field == "response_id":
            self._response_id = snapshot.value
        elif snapshot.field == "prompt_token_ids":
            self._seen[snapshot.choice].prompt_under = self._response_id
        elif snapshot.field == "token_ids":
            self._note_id(self._seen[snapshot.choice].lists_under)
        elif snapshot.field == "change_of_id":
            self._seen[snapshot.choice].mixture = snapshot.value
        elif snapshot.field == "finish_reason":
            seen = self._seen[snapshot.choice]
            # A parser may flush its last text late, and a gateway may repeat the finish. Both
            # together are a second message, even under the same id.
            if seen.spoke_after_finish:
                seen.mixture = "The reply finishes, says more, and finishes again"
            seen.finished, seen.finished_under = True, self._response_id

    def _note_id(self, ids: list[str]) -> None:
        if self._response_id is not None and self._response_id not in ids and len(ids) < 2:
            ids.append(self._response_id)

    def faults(self, choices: set[int], with_ids: set[int]) -> Iterator[Fault]:
        only_id = self._only_id()
        # The total of a reply with one choice is that choice's own count.
        total_fall = self._seen[None].fall if len(choices) == 1 else None
        for index in sorted(choices):
            seen = self._seen[index]
            if seen.spoke_again:
                yield RESPONSES_MIXED.fault("Another response follows this one's finish", index)
            if index not in with_ids:
                continue
            strangers = [id for id in seen.lists_under if only_id not in (None, id)]
            if len(ids := seen.steps_under + strangers) > 1:
                what = f"The tokens came under the ids {ids[0]!r:.80} and {ids[1]!r:.80}"
                yield RESPONSES_MIXED.fault(what, index)
            elif seen.mixture and not (seen.spoke_again or seen.ids_after_finish):
                yield RESPONSES_MIXED.fault(seen.mixture, index)
            if seen.ids_after_finish:
                yield EVENTS_REORDERED.fault("Token ids came after the finish", index)
            if fall := seen.fall or total_fall:
                yield EVENTS_REORDERED.fault(fall, index)

    def foreign_prompts(self) -> Iterator[int | None]:
        """The sampled ids may all be one response's, and follow the opening event of another."""
        only_id = self._only_id()
        for choice, seen in self._seen.items():
            own = seen.steps_under or ([] if only_id is None else [only_id])
            if own and seen.prompt_under not in (None, *own):
                yield choice

    def _only_id(self) -> str | None:
        """The id that every choice's tokens came under, if there is such a one.

        SGLang gives each choice an id of its own, and sends all their lists under any one of them.
        Then the id beside a list shows nothing.
        """
        each = {tuple(seen.steps_under) for at, seen in self._seen.items() if at is not None}
        ids = each.pop() if len(each) == 1 else ()
        return ids[0] if len(ids) == 1 else None


def _names_ids(step: Step) -> bool:
    return bool(step.token_ids) or any(
        entry.id is not None or (entry.token or "").startswith("token_id:")
        for entry in step.logprobs or ()
    )
