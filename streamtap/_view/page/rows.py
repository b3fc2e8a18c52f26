"""A call as the JSON that `assets/calls.js` draws."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

from ..._core.record import Choice
from .. import describe
from ..calls import UNTROUBLED, ShownCall, reason_tone, short_id, tone
from ..drift import parting
from ..filters import ShownRollout
from ..text import clip, count
from ..tokens import Mark, Strip, Token, strips
from ..vocabulary import Vocabulary

Json = dict[str, Any]

_AROUND_A_MARK = 12
_ALTERNATIVES = 21  # OpenAI's limit of 20, and the sampled token beside them
_CHARACTERS_PER_TOKEN = 4
_TOKENS_OF_ANY_CHOICE = 48
_FINDINGS_OF_ANY_ROW = 3
_MAX_FINDINGS = 50
_MAX_PASSAGES = 50
_MAX_CHOICES = 64
_TOKENS_OF_SEVERAL_CHOICES = 24_000  # they are all drawn at once


def heading_data(selection: ShownRollout) -> Json:
    rollout = selection.rollout
    return {
        "name": selection.name,
        "size": selection.size,
        "badges": [_badge(rollout.status)] * bool(rollout.status)
        + [("incomplete", "bad")] * (not rollout.complete),
        "facts": describe.episode_facts(rollout),
    }


def row_data(call: ShownCall) -> Json:
    """What every listed call has, whether or not there is room for its tokens."""
    record = call.record
    verdicts = [_verdict(word, trained=not call.left_out) for word in call.outcomes]
    tones = {tone(call.link.kind), *(it for _, it in verdicts), *map(reason_tone, call.reasons)}
    versions = {span.version for c in record.choices for span in c.weight_versions or ()}
    names = [record.response_id, record.model, record.supply, *sorted(versions)]
    labels = " ".join(f"{name}={value}" for name, value in call.labels.items())
    return {
        "id": record.id,
        "short": short_id(record.id),
        "row": call.row,
        **call.place._asdict(),
        "tone": next((name for name in ("bad", "warn", "good") if name in tones), "plain"),
        "link": _badge(call.link.kind),
        "verdicts": verdicts,
        "size": describe.size(record),
        "trouble": describe.trouble(call),
        "troubled": call.rank < UNTROUBLED,
        "preview": describe.preview(record),
        "keywords": f"{clip(' '.join(filter(None, names)), 400)} {clip(labels, 300)}",
        "findings": _findings(call, _FINDINGS_OF_ANY_ROW),
        "detail": None,
    }


def detail_data(call: ShownCall, vocabulary: Vocabulary | None, room: int) -> tuple[Json, int]:
    """More of a row, in about `room` tokens, and how many it took. Troubled choices go first."""
    named = {finding.choice for finding in call.record.findings} | call.left_out.keys()
    waiting = sorted(call.record.choices, key=lambda choice: choice.index not in named)
    drawn: dict[int, Json] = {}
    spent = 0
    if len(waiting) > 1:
        room = min(room, _TOKENS_OF_SEVERAL_CHOICES)
    for done, choice in enumerate(waiting[:_MAX_CHOICES]):
        if spent < room:
            share = (room - spent) // (len(waiting) - done)
            drawn[choice.index] = _choice(call, choice, vocabulary, share)
            spent += _weight(drawn[choice.index])
    facts = describe.call_facts(call)
    if len(drawn) < len(waiting):
        facts.append(("not shown", count(len(waiting) - len(drawn), "choice")))
    choices = [drawn[index] for index in sorted(drawn)]
    detail = {"link": _link(call, vocabulary), "choices": choices, "facts": facts}
    return {"detail": detail, "findings": _findings(call, _MAX_FINDINGS)}, spent


def _findings(call: ShownCall, most: int) -> list[tuple[str, str, str]]:
    """Why it is not trained on, then its findings: at most `most` of each code."""
    record = call.record
    severity = "bad" if "bad" in map(tone, call.outcomes) else "warn"
    shown: list[tuple[str, str, str]] = [
        (reason, describe.why_not_trained(reason), reason_tone(reason))
        for reason in call.reasons
        if reason not in call.outcomes or not record.findings
    ]
    for code in call.codes:
        found = [finding for finding in record.findings if finding.code == code]
        shown += [(code, describe.finding_text(record, it), severity) for it in found[:most]]
        if len(found) > most:
            shown.append((code, f"And {len(found) - most:,} more.", severity))
    return shown


def _weight(choice: Json) -> int:
    """Its size, in tokens."""
    items = (item for strip in choice["strips"] for item in strip["items"])
    tokens = sum(1 + len(item[-2]) if isinstance(item, list) else 1 for item in items)
    return 1 + tokens + sum(len(head) + len(tail) for _, head, _, tail in choice["passages"]) // 32


def _badge(word: str | None) -> tuple[str | None, str]:
    return word, tone(word or "")


def _verdict(word: str, *, trained: bool) -> tuple[str | None, str]:
    """Green would say that all is well with a call that is not trained on."""
    return (word, "plain") if tone(word) == "good" and not trained else _badge(word)


def _link(call: ShownCall, vocabulary: Vocabulary | None) -> Json | None:
    if (explained := describe.link(call)) is None:
        return None
    pairs = [
        (left and left[:3], right and right[:3], same)
        for left, right, same in parting(call, vocabulary)
    ]
    return {"headline": explained[0], "explanation": explained[1], "pairs": pairs}


def _choice(call: ShownCall, choice: Choice, vocabulary: Vocabulary | None, room: int) -> Json:
    passages = list(describe.passages(choice))
    facts = describe.choice_facts(choice)
    if len(passages) > _MAX_PASSAGES:
        facts.append(("not shown", count(len(passages) - _MAX_PASSAGES, "part")))
    alternatives = min(max(map(len, choice.top_logprobs or [()])), _ALTERNATIVES)
    longest = max(room // (1 + alternatives), _TOKENS_OF_ANY_CHOICE)
    characters = max(room, _TOKENS_OF_ANY_CHOICE) * _CHARACTERS_PER_TOKEN
    reason = call.left_out.get(choice.index)
    badges = [_verdict(choice.verdict, trained=reason is None)]
    if reason not in (None, choice.verdict):
        badges.append((f"not trained: {reason}", reason_tone(reason)))
    return {
        "title": f"Choice {choice.index}" if len(call.record.choices) > 1 else None,
        "badges": badges,
        "strips": [
            {"note": strip.note, "items": [_item(item) for item in _shortened(strip, longest)]}
            for strip in strips(call.record, choice, vocabulary)
        ],
        "passages": [(name, *_ends(text, characters)) for name, text in passages[:_MAX_PASSAGES]],
        "facts": facts,
    }


def _ends(text: str, longest: int) -> tuple[str, int, str]:
    """The beginning of a text, how many characters are left out, and its end."""
    if len(text) <= longest:
        return text, 0, ""
    return text[: longest // 2], len(text) - longest // 2 * 2, text[-(longest // 2) :]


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
    more = len(item.alternatives) - len(others)
    return [item.place, item.id, item.text, _rounded(item.logprob), item.shade, others, more]


def _rounded(logprob: float | None) -> float | None:
    return None if logprob is None else float(f"{logprob:.5g}")
