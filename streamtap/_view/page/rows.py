"""A call as the JSON that `assets/calls.js` draws."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any, NamedTuple

from ..._core.record import Choice, Record
from .. import describe
from ..calls import UNTROUBLED, ShownCall, reason_tone, short_id, tone
from ..drift import parting
from ..text import clip, count
from ..tokens import Mark, Strip, Token, strips
from ..transcript import NOTE, Message
from ..vocabulary import Vocabulary
from .texts import Texts

Json = dict[str, Any]

_AROUND_A_MARK = 12
_ALTERNATIVES = 21  # OpenAI's limit of 20, and the sampled token beside them
_TOKENS_OF_ANY_CHOICE = 48
_TOKENS_OF_SEVERAL_CHOICES = 24_000  # they are all drawn at once
_LONGEST_NAME = 300
_TAGS = 100


class _Limits(NamedTuple):
    """How many of each a call may have on the page."""

    findings: int
    messages: int
    passages: int
    choices: int


_WITH_TOKENS = _Limits(findings=50, messages=400, passages=50, choices=64)
_WITHOUT_TOKENS = _Limits(findings=3, messages=24, passages=24, choices=4)


def tokens_in(record: Record) -> int:
    """The room that its tokens would take, with their alternatives."""
    return sum(_length(choice) * (1 + _alternatives(choice)) for choice in record.choices)


def _length(choice: Choice) -> int:
    return max(len(choice.token_ids or ()), len(choice.logprobs or ()))


def _alternatives(choice: Choice) -> int:
    return min(max(map(len, choice.top_logprobs or [()])), _ALTERNATIVES)


class Rows:
    def __init__(self, vocabulary: Vocabulary | None) -> None:
        self._vocabulary = vocabulary
        self.texts = Texts()

    def row(self, call: ShownCall, prompt: list[Message], room: int) -> Json:
        """With about `room` of its tokens. If that is 0, it has only its words."""
        record, limits = call.record, _WITH_TOKENS if room else _WITHOUT_TOKENS
        verdicts = [_verdict(word, trained=not call.left_out) for word in call.outcomes]
        tones = {tone(call.link.kind), *(it for _, it in verdicts), *map(reason_tone, call.reasons)}
        messages = [
            (it.role, clip(it.name, _LONGEST_NAME), it.rewritten, self._text(it.text, room))
            for it in _first_and_last(prompt, limits.messages)
        ]
        return {
            "id": record.id,
            "short": short_id(record.id),
            "row": call.row,
            **call.place._asdict(),
            "speaker": describe.speaker(call),
            "tone": next((name for name in ("bad", "warn", "good") if name in tones), "plain"),
            "link": _badge(call.link.kind),
            "verdicts": verdicts,
            "size": describe.size(record),
            "troubled": call.rank < UNTROUBLED,
            "cause": call.link.cause,
            "tags": _tags(call, prompt),
            "findings": _findings(call, limits.findings),
            "prompt": messages,
            "choices": self._choices(call, room, limits),
            "error": record.error and [self._text(record.error.message, room)],
            "unlisted": max(len(record.choices) - limits.choices, 0),
            "detail": self._detail(call) if room else None,
        }

    def _text(self, text: str, room: int) -> int:
        return self.texts.add(text.replace("\r\n", "\n").strip("\n"), favoured=room > 0)

    def _detail(self, call: ShownCall) -> Json:
        return {"link": _link(call, self._vocabulary), "facts": describe.call_facts(call)}

    def _choices(self, call: ShownCall, room: int, limits: _Limits) -> list[Json]:
        """If there are too many, the troubled ones are among those kept."""
        named = {finding.choice for finding in call.record.findings} | call.left_out.keys()
        kept = sorted(call.record.choices, key=lambda it: it.index not in named)[: limits.choices]
        if len(kept) > 1 and room:
            room = max(min(room, _TOKENS_OF_SEVERAL_CHOICES) // len(kept), 1)
        in_order = sorted(kept, key=lambda choice: choice.index)
        return [self._choice(call, choice, room, limits) for choice in in_order]

    def _choice(self, call: ShownCall, choice: Choice, room: int, limits: _Limits) -> Json:
        passages = list(describe.passages(choice))
        if (extra := len(passages) - limits.passages) > 0:
            passages[limits.passages :] = [("more", f"{count(extra, 'part')} left out")]
        reason = call.left_out.get(choice.index)
        longest = max(room // (1 + _alternatives(choice)), _TOKENS_OF_ANY_CHOICE)
        drawn = strips(call.record, choice, self._vocabulary) if room else []
        return {
            "title": f"Choice {choice.index}" if len(call.record.choices) > 1 else None,
            "training": (f"not trained: {reason}", reason_tone(reason)) if reason else None,
            "passages": [(name, self._text(text, room)) for name, text in passages],
            "strips": [
                {"note": strip.note, "items": [_item(item) for item in _shortened(strip, longest)]}
                for strip in drawn
            ],
            "facts": describe.choice_facts(choice) if room else [],
        }


def _first_and_last(prompt: list[Message], most: int) -> list[Message]:
    if len(prompt) <= most:
        return prompt
    note = Message(NOTE, f"{count(len(prompt) - most, 'message')} left out of this page.")
    return [*prompt[: most // 2], note, *prompt[-most // 2 :]]


def _tags(call: ShownCall, prompt: list[Message]) -> list[str]:
    """The names by which a search finds it, besides those of its rollout."""
    record = call.record
    tags = [record.model, record.response_id, record.supply, call.link.cause, call.link.kind]
    tags += [*call.outcomes, *call.codes, *call.reasons]
    tags += [f"{name}={value}" for name, value in record.labels.items() if name != "rollout"]
    tags += [message.name for message in prompt]
    for choice in record.choices:
        tags += [span.version for span in choice.weight_versions or ()]
        tags += [tool.name for tool in choice.tool_calls]
    return [clip(tag, _LONGEST_NAME) for tag in dict.fromkeys(tags) if tag][:_TAGS]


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


def _shortened(strip: Strip, longest: int) -> Iterator[Token | Mark]:
    """The two ends of a long strip, and the tokens around its marks."""
    items = strip.items
    if len(items) <= longest:
        yield from items
        return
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
