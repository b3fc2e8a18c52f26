"""A call as the JSON that `assets/calls.js` draws."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

from ..._core.record import Choice, Record
from .. import describe
from ..calls import UNTROUBLED, Call, short_id, tone
from ..drift import parting
from ..text import clip, count
from ..tokens import Mark, Strip, Token, strips
from ..vocabulary import Vocabulary

Json = dict[str, Any]

_AROUND_A_MARK = 12
_ALTERNATIVES = 10
_CHARACTERS_PER_TOKEN = 4
_MAX_FINDINGS = 50
_MAX_PASSAGES = 50


def row_data(call: Call) -> Json:
    tones = {tone(word) for word in (call.link.kind, *call.outcomes)}
    return {
        "id": call.record.id,
        "short": short_id(call.record.id),
        "row": call.row,
        **call.place._asdict(),
        "tone": next((name for name in ("bad", "warn", "good") if name in tones), "plain"),
        "link": _badge(call.link.kind),
        "verdicts": [_badge(word) for word in call.outcomes],
        "size": describe.size(call.record),
        "trouble": describe.trouble(call),
        "troubled": call.rank < UNTROUBLED,
        "preview": describe.preview(call.record),
        "keywords": clip(" ".join(f"{k}={v}" for k, v in call.record.labels.items()), 300),
    }


def detail_data(call: Call, vocabulary: Vocabulary | None, longest: int, room: int) -> Json:
    """Each strip has at most about `longest` tokens, and choices stop once `room` is used up."""
    record, choices = call.record, []
    for choice in record.choices:
        if room > 0:
            choices.append(_choice(record, choice, vocabulary, longest))
            room -= _weight_of_choice(choices[-1])
    facts = describe.call_facts(call)
    if len(choices) < len(record.choices):
        facts.append(("left out", count(len(record.choices) - len(choices), "choice")))
    if len(record.findings) > _MAX_FINDINGS:
        facts.append(("left out", count(len(record.findings) - _MAX_FINDINGS, "finding")))
    severity = "bad" if "bad" in map(tone, call.outcomes) else "warn"
    return {
        "link": _link(call, vocabulary),
        "choices": choices,
        "findings": [
            (finding.code, describe.finding_text(record, finding), severity)
            for finding in record.findings[:_MAX_FINDINGS]
        ],
        "facts": facts,
    }


def weight_of(detail: Json) -> int:
    """Its size, in tokens."""
    return sum(map(_weight_of_choice, detail["choices"]))


def _weight_of_choice(choice: Json) -> int:
    items = (item for strip in choice["strips"] for item in strip["items"])
    tokens = sum(1 + len(item[-1]) if isinstance(item, list) else 1 for item in items)
    return 1 + tokens + sum(len(text) for _, text in choice["passages"]) // 32


def _badge(word: str) -> tuple[str, str]:
    return word, tone(word)


def _link(call: Call, vocabulary: Vocabulary | None) -> Json | None:
    if (explained := describe.link(call)) is None:
        return None
    pairs = [
        (left and left[:3], right and right[:3], same)
        for left, right, same in parting(call, vocabulary)
    ]
    return {"headline": explained[0], "explanation": explained[1], "pairs": pairs}


def _choice(record: Record, choice: Choice, vocabulary: Vocabulary | None, longest: int) -> Json:
    shown = strips(record, choice, vocabulary)
    passages = list(describe.passages(choice, shown))
    facts = describe.choice_facts(choice)
    if len(passages) > _MAX_PASSAGES:
        facts.append(("left out", count(len(passages) - _MAX_PASSAGES, "part")))
    characters = longest * _CHARACTERS_PER_TOKEN
    return {
        "title": f"Choice {choice.index}" if len(record.choices) > 1 else None,
        "verdict": _badge(choice.verdict),
        "strips": [
            {"note": strip.note, "items": [_item(item) for item in _shortened(strip, longest)]}
            for strip in shown
        ],
        "passages": [(name, clip(text, characters)) for name, text in passages[:_MAX_PASSAGES]],
        "facts": facts,
    }


def _shortened(strip: Strip, longest: int) -> Iterator[Token | Mark]:
    """The two ends of a long strip, and the tokens around its marks."""
    items = strip.items
    keep = {*range(longest * 3 // 4), *range(len(items) - longest // 4, len(items))}
    marks = [at for at, item in enumerate(items) if isinstance(item, Mark)]
    for at in marks[: longest // _AROUND_A_MARK]:
        keep.update(range(at - _AROUND_A_MARK, at + _AROUND_A_MARK + 1))
    for kept, run in groupby(range(len(items)), key=keep.__contains__):
        if kept:
            yield from (items[at] for at in run)
        else:
            skipped = sum(isinstance(items[at], Token) for at in run)
            yield Mark("skip", f"{count(skipped, 'token')} left out")


def _item(item: Token | Mark) -> Any:
    if isinstance(item, Mark):
        return item._asdict()
    others = [(o.id, o.token, _rounded(o.logprob)) for o in item.alternatives[:_ALTERNATIVES]]
    return [item.position, item.id, item.text, _rounded(item.logprob), item.shade, others]


def _rounded(logprob: float | None) -> float | None:
    return None if logprob is None else float(f"{logprob:.5g}")
