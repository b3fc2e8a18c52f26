"""Folds deltas into one reply.

Invariants:
- It knows no dialect. A delta's type, and a snapshot's field, choose the merge rule.
- It never drops, reorders or adds a token, and never mixes two witnesses of ids: judging them is
  the reconciler's job.
- A fault is never forgotten.
- It yields exactly one reply: at `End`, or else at `close`.
"""

import time
from array import array
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from .._core.deltas import Count, Delta, End, ExtraStep, Fault, Snapshot, Step, ToolCallStep
from .._core.errors import UsageError
from .._core.findings import PROMPT_FOREIGN, VALUES_DISAGREE
from .._core.packed import TokenIds
from ._fault_log import FaultLog
from ._merge.draft import DraftChoice
from ._merge.rules import DISPUTED, SNAPSHOT_RULES, merge_counts
from ._merge.witnesses import Witnesses
from ._reply import Reply


class DeltaMerger:
    """Turns a stream's deltas into one `Reply`."""

    def __init__(self) -> None:
        self._choices: defaultdict[int, DraftChoice] = defaultdict(DraftChoice)
        self._snapshots: dict[str, Any] = {}
        self._total: Count | None = None
        self._witnesses = Witnesses()
        self._faults = FaultLog()
        self._first_token_at: float | None = None
        self._flowing = False  # after the first token and before the end
        self._done = False

    def feed(self, delta: Delta) -> list[Reply]:
        """Add a delta. The `Reply` is returned once the terminal event has come."""
        if self._flowing and type(delta) is Step:
            self._add_step(delta)
            return []
        if self._done:
            return []
        match delta:
            case ToolCallStep():
                self._note_output()
                self._choices[delta.choice].add_tool_call(delta)
            case Count():
                self._add_count(delta)
            case Step():
                if delta.text or delta.reasoning or delta.token_ids or delta.logprobs:
                    self._note_output()
                self._add_step(delta)
            case ExtraStep():
                self._choices[delta.choice].add_extra(delta.extra)
            case Snapshot():
                self._add_snapshot(delta)
            case Fault():
                self._faults.add(delta)
            case End():
                return [self._reply(ended=True)]
            case _:
                raise UsageError(f"DeltaMerger takes deltas, not {type(delta).__name__}")
        return []

    def _feed_all(self, deltas: Sequence[Delta], replies: list[Reply]) -> None:
        for delta in deltas:
            if type(delta) is ToolCallStep and self._flowing:  # a run does not join these
                self._choices[delta.choice].add_tool_call(delta)
            else:
                replies += self.feed(delta)

    def close(self) -> list[Reply]:
        """Return the `Reply` so far, if no terminal event came."""
        return [] if self._done else [self._reply(ended=False)]

    def _note_output(self) -> None:
        if not self._flowing:
            self._flowing = True
            self._first_token_at = time.time()

    def _add_step(self, step: Step) -> None:
        self._witnesses.note_step(step)
        self._choices[step.choice].add_step(step)

    def _add_count(self, count: Count) -> None:
        self._witnesses.note_count(count)
        if count.choice is not None:
            self._choices[count.choice].add_count(count)
            return
        # A total that comes more than once is a running one, whatever it says of itself.
        only_total = self._total is None or not self._total.completion_tokens
        finished = bool(self._choices) and all(c.finished for c in self._choices.values())
        final = finished or (count.final and only_total)
        self._total = merge_counts(self._total, count, final=final)

    def _add_snapshot(self, snapshot: Snapshot) -> None:
        field, choice = snapshot.field, snapshot.choice
        if field not in SNAPSHOT_RULES:
            raise UsageError(f"{field!r} is not one of the fields {', '.join(SNAPSHOT_RULES)}")
        self._witnesses.note_snapshot(snapshot)
        if field == "text" and choice is not None:
            self._choices[choice].replace_text(snapshot.value)
            return
        values = self._snapshots if choice is None else self._choices[choice].snapshots
        value = [snapshot.value] if field == "token_ids" else snapshot.value
        if field == "prompt_token_ids" and type(value) is list:
            # It is held for the whole stream, and a list is nine times as large. An array takes
            # unsigned numbers at twice the speed, and an id has the same bytes either way.
            value = TokenIds.frombytes(array("I", value).tobytes())
        if field in values:
            values[field] = SNAPSHOT_RULES[field](values[field], value)
            return
        values[field] = value
        if field == "finish_reason" and self._total is not None:
            self._total = replace(self._total, final=False)  # it came before this finish

    def _check_witnesses(self) -> None:
        with_ids = {index for index, draft in self._choices.items() if draft.has_ids}
        for fault in self._witnesses.faults(set(self._choices), with_ids):
            self._faults.add(fault)
        for choice in self._witnesses.foreign_prompts() if with_ids else ():
            values = self._snapshots if choice is None else self._choices[choice].snapshots
            values["prompt_token_ids"] = None
            what = "The prompt's ids came under another response's id than the sampled ones"
            self._faults.add(PROMPT_FOREIGN.fault(what, choice))

    def _reply(self, *, ended: bool) -> Reply:
        self._done, self._flowing = True, False
        self._check_witnesses()
        self._drop_disputed(self._snapshots, None)
        choices = []
        for index, draft in sorted(self._choices.items()):
            for fault in draft.settle(index):
                self._faults.add(fault)
            self._drop_disputed(draft.snapshots, index)
            choices.append(draft.merged(index, self._faults.add))
        self._choices.clear()
        return Reply(
            self._snapshots.get("dialect"),
            tuple(choices),
            ended,
            self._snapshots,
            self._total,
            self._faults.faults(),
            self._first_token_at,
        )

    def _drop_disputed(self, values: dict[str, Any], choice: int | None) -> None:
        for field, value in values.items():
            if value is DISPUTED:
                values[field] = None
                what = f"The server sent two different values for {field}"
                self._faults.add(VALUES_DISAGREE.fault(what, choice))
