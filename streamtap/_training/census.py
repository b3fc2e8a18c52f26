"""Counts rollouts into a `Summary`. Counts add up, so each worker can count its own part."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from .._calls.call import Call
from .._core.findings import SPANS_INVALID
from .._core.labels import is_aside
from .._core.record import Record
from .._core.text import natural_order
from .._engines.findings import OF_THE_SERVER
from .._rollouts import Rollout
from .._wire.sampling import unrecorded_filters
from .replay_data import routed_experts, sampling_masks
from .selection import Branch, Choices, policy_of, select
from .summary import Summary

_TOTAL = "total"


class _Rewards(NamedTuple):
    given: int
    total: float
    least: float
    most: float


class Census:
    def __init__(self) -> None:
        # A count's key is a table of `Summary` and its row, or `_TOTAL` and a plain field.
        # The table `labelled` only serves to decide on a warning.
        self._counts: defaultdict[tuple[str, str], int] = defaultdict(int)
        self._rewards: dict[tuple[str, str], _Rewards] = {}
        """By table and name."""
        self.models: set[str | None] = set()
        """Each that could be the policy, unless the user has named those to train."""
        self._damage: dict[str, None] = {}

    def add(self, rollout: Rollout, chosen: Choices[Any] | None = None) -> None:
        """Count a rollout, with what was chosen of it: by default, what an export would choose."""
        branches, left_out, models = chosen or select(rollout, policy_of())
        self.models |= models
        counts = self._counts
        counts[_TOTAL, "rollouts"] += 1
        counts[_TOTAL, "incomplete_rollouts"] += not rollout.complete
        counts["warnings", "duplicate_calls"] += rollout._lookalikes
        if rollout.status is not None:
            self._add_episode(rollout, rollout.status)
        for call in rollout._calls:
            self._add_call(call)
        for link in rollout.links:
            counts["links", link.kind] += 1
            if table := {"drifted": "drift", "unresolved": "unresolved"}.get(link.kind):
                counts[table, link.cause or "unknown"] += 1
        counts[_TOTAL, "samples"] += len(branches)
        for branch in branches:
            if isinstance(branch, Branch):  # the other shapes' rows have no tokens
                self._add_branch(branch)
        for reason, tokens in left_out:
            counts["left_out", reason] += 1
            counts["left_out_tokens", reason] += tokens

    def add_damage(self, messages: Iterable[str]) -> None:
        self._damage |= dict.fromkeys(messages)

    def merge(self, other: "Census") -> None:
        for key, count in other._counts.items():
            self._counts[key] += count
        for key, rewards in other._rewards.items():
            self._add_rewards(key, rewards)
        self.models |= other.models
        self._damage |= other._damage

    def summary(self) -> Summary:
        """Each table is in an order that does not depend on that of the rollouts."""
        tables: defaultdict[str, dict[str, int]] = defaultdict(dict)
        for (table, key), count in self._counts.items():
            if count:
                tables[table][key] = count
        totals = tables.pop(_TOTAL, {})
        lost = sum(tables["left_out_tokens"].values())
        totals["sampled_tokens"] = totals.get("trainable_tokens", 0) + lost
        if len(self.models) > 1:
            tables["warnings"]["several_models"] = len(self.models)
        if len(labelled := tables.pop("labelled", {})) > 1:
            tables["warnings"]["unlabelled_calls"] = labelled["no"]
        fields: dict[str, Any] = dict(totals)
        for name, rows in tables.items():
            order = _by_version if name == "weight_versions" else _by_count
            fields[name] = dict(sorted(rows.items(), key=order))
        for (table, name), it in sorted(self._rewards.items()):
            spread = {"mean": it.total / it.given, "min": it.least, "max": it.most}
            fields.setdefault(table, {})[name] = {"count": it.given, **spread}
        return Summary(**fields, damage=tuple(self._damage))

    def _add_episode(self, rollout: Rollout, status: str) -> None:
        self._counts["episodes" if rollout.train else "evaluations", status] += 1
        if status == "finished":
            table = "rewards" if rollout.train else "evaluation_rewards"
            for key, value in rollout.rewards.items():
                name, for_call, _ = key.partition("@")
                name += "@call" if for_call else ""
                self._add_rewards((table, name), _Rewards(1, value, value, value))

    def _add_rewards(self, key: tuple[str, str], new: _Rewards) -> None:
        if old := self._rewards.get(key):
            least, most = min(old.least, new.least), max(old.most, new.most)
            new = _Rewards(old.given + new.given, old.total + new.total, least, most)
        self._rewards[key] = new

    def _add_call(self, call: Call) -> None:
        counts, record = self._counts, call.record
        counts[_TOTAL, "calls"] += 1
        counts["statuses", record.status] += 1
        for choice in record.choices:
            counts["verdicts", choice.verdict] += 1
        for code in {finding.code for finding in record.findings}:
            counts["findings", code] += 1
        for message in {found.message for found in record.findings if found.code in OF_THE_SERVER}:
            counts["server_findings", message] += 1
        if record.supply is not None:
            counts["supply", record.supply] += 1
        if "rollout" in record.labels or not is_aside(record.labels):
            counts["labelled", "yes" if "rollout" in record.labels else "no"] += 1
        if call.copies:
            counts["warnings", "duplicate_calls"] += call.copies
        if call.no_upstream:
            counts["warnings", "no_upstream"] += 1
        recorded = 0
        for sampled in (*call.sampled_choices, *call.unserved):
            recorded += (tokens := len(sampled.choice.token_ids or ()))
            if sampled.model is not None:
                counts["models", sampled.model] += tokens
        # Tokens that a server counted and whose ids never came. Without them, loss would flatter.
        counted = (record.usage and record.usage.completion_tokens) or 0
        if counted > recorded:
            counts["left_out_tokens", "not_recorded"] += counted - recorded
        self._add_versions(record)

    def _add_versions(self, record: Record) -> None:
        doubted = {found.choice for found in record.findings if found.code == SPANS_INVALID.code}
        for choice in record.choices:
            if choice.weight_versions and doubted.isdisjoint((None, choice.index)):
                for span in choice.weight_versions:
                    self._counts["weight_versions", span.version] += span.end - span.start

    def _add_branch(self, branch: Branch) -> None:
        counts = self._counts
        counts["warnings", "routed_experts_missing"] += routed_experts(branch)[1] > 0
        counts["warnings", "sampling_mask_missing"] += sampling_masks(branch)[1] > 0
        for turn in branch.turns:
            if turn.segment.trained:
                counts[_TOTAL, "trainable_tokens"] += turn.segment.end - turn.segment.start
                if turn.settings:
                    filtered = unrecorded_filters(turn.settings, turn.choice)
                    counts["warnings", "filtered_sampling"] += bool(filtered)


def _by_count(item: tuple[str, int]) -> tuple[int, str]:
    return -item[1], item[0]


def _by_version(item: tuple[str, int]) -> tuple[str, str]:
    return natural_order(item[0])
