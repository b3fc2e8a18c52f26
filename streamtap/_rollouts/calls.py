"""Turns records into calls: each record once, and the two sides of an exchange as one."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from .._core.errors import UsageError
from .._core.findings import PROMPT_COUNT_MISMATCH, RECORD_MISSING, FindingKind
from .._core.packed import TokenIds
from .._core.record import Choice, Record
from .._wire.conversation.hashing import digest_turn
from .._wire.conversation.reading import read_reply

EXCHANGE_AMBIGUOUS = FindingKind(
    "exchange_ambiguous", "Label only the upstream attempt that is served with the call's exchange."
)
_ABORTS = ("abort", "aborted", "cancelled")


class Call(NamedTuple):
    record: Record
    """For a call through a proxy, the served side's content with the upstream side's tokens."""
    sides: tuple[Record, ...]
    """The stored records behind it."""
    unserved: tuple[tuple[Record, Choice], ...] = ()
    """What was sampled upstream but is not known to have reached the client."""

    @property
    def lost(self) -> bool:
        return any(map(_is_hole, self.sides))

    def aborted(self, choice: Choice) -> bool:
        """Stopped from outside: by the engine, or by a client that was served only a part."""
        return choice.finish_reason in _ABORTS or self.record.status != "complete"


def calls_of(records: Iterable[Record]) -> list[Call]:
    """In the order in which they began."""
    calls: list[Call] = []
    exchanges: dict[str, list[Record]] = defaultdict(list)
    for record in sorted(_distinct(records), key=_begin):
        if "exchange" in record.labels and record.labels.get("side") in ("served", "upstream"):
            exchanges[record.labels["exchange"]].append(record)
        else:
            calls.append(Call(record, (record,)))
    for sides in exchanges.values():
        for exchange in _apart_by_rollout(sides):
            calls += _join_exchange(exchange)
    return sorted(_without_clients_copies(calls), key=lambda call: _begin(call.record))


def trusted_prompt(record: Record, choice: Choice | None = None) -> TokenIds | None:
    """The prompt ids of a choice or a whole call, unless the server's count contradicts them."""
    for finding in record.findings:
        if finding.code == PROMPT_COUNT_MISMATCH.code and (
            choice is None or finding.choice in (None, choice.index)
        ):
            return None
    return (choice or record).prompt_token_ids or None


def _begin(record: Record) -> tuple[float, str]:
    return record.started_at, record.id


def _is_hole(record: Record) -> bool:
    return any(finding.code == RECORD_MISSING.code for finding in record.findings)


def _distinct(records: Iterable[Record]) -> Iterable[Record]:
    if isinstance(records, str | bytes) or not isinstance(records, Iterable):
        raise UsageError(
            f"Expected records, as `streamtap.read(path)` gives them, not {type(records).__name__}"
        )
    by_id: dict[str, Record] = {}
    for record in records:
        if not isinstance(record, Record):
            raise UsageError(f"Expected records, but one is {type(record).__name__}")
        if record.id not in by_id or _is_hole(by_id[record.id]):
            by_id[record.id] = record
    return by_id.values()


def _without_clients_copies(calls: list[Call]) -> Iterator[Call]:
    """An attached client in front of a recording proxy records the proxy's reply a second time."""
    served = {_generation(call.record) for call in calls if "exchange" in call.record.labels}
    served.discard(None)
    for call in calls:
        if not served or "exchange" in call.record.labels or _generation(call.record) not in served:
            yield call


def _generation(record: Record) -> Hashable:
    rollout = record.labels.get("rollout")
    if rollout is None or record.response_id is None or not _has_ids(record):
        return None
    return rollout, record.response_id, *((c.token_ids, c.logprobs) for c in record.choices)


def _apart_by_rollout(sides: list[Record]) -> Iterable[list[Record]]:
    """Two rollouts may number their exchanges alike. One side alone may carry the label."""
    groups: dict[str | None, list[Record]] = defaultdict(list)
    for record in sides:
        groups[record.labels.get("rollout")].append(record)
    return [sides] if len(groups.keys() - {None}) <= 1 else groups.values()


def _join_exchange(sides: list[Record]) -> Iterator[Call]:
    served = [record for record in sides if record.labels["side"] == "served"]
    attempts = [record for record in sides if record.labels["side"] == "upstream"]
    answered = [record for record in served if record.status == "complete"] or served
    if len(answered) == 1 and attempts:
        yield _join(answered[0], attempts)
        yield from (Call(record, (record,)) for record in served if record is not answered[0])
        return
    # The exchange has one side only, or its label was used again: then only content can pair them.
    by_content: dict[tuple[str, ...], list[Record]] = defaultdict(list)
    for record in sides:
        by_content[(record.status, *map(_content, record.choices))].append(record)
    for alike in by_content.values():
        alike.sort(key=lambda record: record.labels["side"])
        if alike[0].choices and [r.labels["side"] for r in alike] == ["served", "upstream"]:
            yield _join(alike[0], alike[1:])
        else:
            yield from (Call(record, (record,)) for record in alike)


def _join(served: Record, attempts: list[Record]) -> Call:
    sampled = [(attempt, choice) for attempt in attempts for choice in attempt.choices]
    source, choices = _source(served, attempts)
    if source is None:
        what = "Nothing shows which of the upstream replies was served, so none gave its tokens"
        record = replace(served, findings=(*served.findings, EXCHANGE_AMBIGUOUS.finding(what)))
    elif _has_ids(served) and not _has_ids(source):
        record, sampled = served, []
    else:
        record = _with_tokens(served, source, choices)
        sampled = [(a, c) for a, c in sampled if not any(c is used for used in choices)]
    record = replace(record, labels={**(source or attempts[-1]).labels, **served.labels})
    return Call(record, (served, *attempts), tuple(sampled))


def _source(served: Record, attempts: list[Record]) -> tuple[Record | None, tuple[Choice, ...]]:
    """The attempt that was served, and its choice for each served choice."""
    answers = [attempt for attempt in attempts if attempt.choices] or attempts
    last, sizes = answers[-1], {len(served.choices), len(answers[-1].choices)} - {0}
    if len(sizes) <= 1 and all(attempt.status != "complete" for attempt in answers[:-1]):
        return last, last.choices
    # The proxy tried again after a whole reply, or picked among choices.
    found = [(attempt, picked) for attempt in answers if (picked := _picked(served, attempt))]
    found = [pair for pair in found if pair[0].status == "complete"] or found
    tokens = {tuple((c.prompt_token_ids, c.token_ids) for c in picked) for _, picked in found}
    return found[-1] if len(tokens) == 1 else (None, ())


def _picked(served: Record, attempt: Record) -> tuple[Choice, ...]:
    """The attempt's choices that say what the served ones do, if there is just one for each."""
    by_content: dict[str, list[Choice]] = defaultdict(list)
    for choice in attempt.choices:
        by_content[_content(choice)].append(choice)
    matches = [by_content.pop(_content(choice), []) for choice in served.choices]
    return tuple(m[0] for m in matches) if all(len(m) == 1 for m in matches) else ()


def _with_tokens(served: Record, source: Record, sampled: tuple[Choice, ...]) -> Record:
    choices = tuple(map(_served_as, sampled, served.choices)) or served.choices or sampled
    index = {old.index: new.index for old, new in zip(sampled, choices, strict=False)}
    findings = [
        finding if finding.choice is None else replace(finding, choice=index[finding.choice])
        for finding in source.findings
        if finding.choice is None or finding.choice in index
    ]
    # The served side's prompt ids are replaced, and so is any doubt about them.
    own = [finding for finding in served.findings if finding.code != PROMPT_COUNT_MISMATCH.code]
    return replace(
        served,
        choices=choices,
        findings=tuple(dict.fromkeys([*own, *findings])),
        prompt_token_ids=source.prompt_token_ids,
        usage=source.usage or served.usage,
        engine=source.engine or served.engine,
        sampling=source.sampling or served.sampling,
    )


def _served_as(sampled: Choice, served: Choice) -> Choice:
    return replace(
        sampled,
        index=served.index,
        text=served.text,
        reasoning=served.reasoning,
        tool_calls=served.tool_calls,
        extras=served.extras,
        # A proxy has no word for an abort in most dialects.
        finish_reason=(sampled if sampled.finish_reason in _ABORTS else served).finish_reason,
    )


def _has_ids(record: Record) -> bool:
    return any(choice.token_ids is not None for choice in record.choices)


def _content(choice: Choice) -> str:
    return digest_turn(read_reply(choice)).content
