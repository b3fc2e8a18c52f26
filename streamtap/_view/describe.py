"""The words that the terminal and the page share. They are not yet safe to print."""

import json
from collections.abc import Iterator
from datetime import UTC, datetime

from .._core.labels import is_aside
from .._core.record import Choice, Finding, Record
from .._rollouts import Rollout
from .._training.advice import REASONS
from .calls import ShownCall, short_id
from .text import clip, count, figure

Fact = tuple[str, str]

_PREVIEW = 140
_FACTS = 20
_CAUSES = {
    "system_prompt_changed": "The system prompt is not the one that the parent had.",
    "tools_changed": "The list of tools is not the one that the parent had.",
    "model_changed": "This call asked for another model.",
    "template_changed": "The messages are the same, but the chat template wrote them otherwise.",
    "history_edited": "An earlier message was changed or removed.",
    "reasoning_dropped": "The client or the chat template left out earlier reasoning.",
    "reasoning_changed": "The client sent back other reasoning than was sampled.",
    "arguments_reserialised": "A tool call's arguments were parsed and written out again.",
    "tool_call_ids_changed": "The client gave earlier tool calls other ids.",
    "whitespace_changed": "A reply was trimmed, or its spacing was changed.",
    "retokenised": "The text is the same, but the tokenizer cuts it otherwise than it was sampled.",
    "stop_string": "The parent's ids hold a stop string, which the client never saw.",
    "media_changed": "The ids agree, but an image, a sound or a file is not the parent's.",
    "parent_not_found": "It continues a reply that no call here produced.",
    "parent_ambiguous": "Several different calls produced the reply that it continues.",
}


def size(record: Record) -> str:
    sizes = [len(choice.token_ids) for choice in record.choices if choice.token_ids is not None]
    return count(sum(sizes), "token") if sizes else "no ids"


def preview(record: Record) -> str:
    """The beginning of the reply, on one line."""
    text = record.error.message if record.error else ""
    for choice in record.choices[:1]:
        called = " ".join(f"{tool.name}({tool.arguments})" for tool in choice.tool_calls)
        text = choice.text.strip() or called or choice.reasoning or text
    return clip(" ".join(text[: 4 * _PREVIEW].split()), _PREVIEW)


def trouble(call: ShownCall) -> str:
    """The link's cause, the findings' codes, and the reasons for not training on it."""
    reasons = [f"not trained: {reason}" for reason in call.reasons]
    return ", ".join(word for word in (call.link.cause, *call.codes, *reasons) if word)


def why_not_trained(reason: str) -> str:
    return f"These tokens are not trained on: {REASONS.get(reason, reason)}."


def speaker(call: ShownCall) -> str:
    """Who made the call and why, unless it is a turn of the main conversation."""
    agent = call.labels.get("agent", "main")
    purpose = call.labels.get("purpose") or ("aside" if is_aside(call.labels) else None)
    is_guest = "." in call.place.turn
    if agent != "main":
        who = f"{'sub-agent' if is_guest else 'agent'} {short_id(agent)}"
        return f"{who}, {purpose}" if purpose else who
    return purpose or ("side conversation" if is_guest else "")


def episode_words(rollout: Rollout) -> list[str]:
    words = [rollout.status, "evaluation" * (not rollout.train)]
    return [word for word in (*words, "incomplete" * (not rollout.complete)) if word]


def episode_facts(rollout: Rollout) -> list[Fact]:
    rewards = [(name, figure(value)) for name, value in rollout.rewards.items()]
    labels = [(name, value) for name, value in rollout.labels.items() if name != "rollout"]
    return [*labels[:_FACTS], *rewards[:_FACTS]]


def link(call: ShownCall) -> Fact | None:
    """A headline and an explanation, for a link that needs them."""
    found = call.link
    if found.kind not in ("drifted", "unresolved"):
        return None
    headline = found.cause or found.kind
    if found.diverges_at is not None:
        headline += f" at position {found.diverges_at:,}"
    return headline, _CAUSES.get(found.cause or "", "")


def finding_text(record: Record, finding: Finding) -> str:
    if finding.choice is None or len(record.choices) < 2:
        return finding.message
    return f"Choice {finding.choice}: {finding.message}"


def call_facts(call: ShownCall) -> list[Fact]:
    record, link = call.record, call.link
    parent = link.parent and short_id(link.parent)
    if parent and call.parent and len(call.parent.choices) > 1:
        parent += f", choice {link.parent_choice}"
    first_token = record.first_token_at and record.first_token_at - record.started_at
    facts = {
        "id": record.id,
        "parent": parent,
        "response": record.response_id,
        "model": record.model,
        "supply": record.supply,
        "engine": record.engine,
        "dialect": record.dialect,
        "prompt": record.prompt_token_ids and count(len(record.prompt_token_ids), "token"),
        "began": None if record.source else _moment(record.started_at),
        "first token": first_token and duration(first_token),
        "source": record.source,
        "labels": " ".join(f"{k}={v}" for k, v in call.labels.items() if k != "rollout"),
    }
    return [(name, value) for name, value in facts.items() if value]


def choice_facts(choice: Choice) -> list[Fact]:
    spans = choice.weight_versions or ()
    facts = {
        "finish": choice.finish_reason,
        "weights": ", ".join(dict.fromkeys(span.version for span in spans)),
    }
    return [(name, value) for name, value in facts.items() if value]


def passages(choice: Choice) -> Iterator[Fact]:
    """The reply as prose. Tokens cut characters apart, and undo right-to-left order."""
    for name, text in (("reasoning", choice.reasoning), ("text", choice.text)):
        if text.strip():
            yield name, text
    for tool in choice.tool_calls:
        yield "tool call", f"{tool.name}({tool.arguments})"
    for extra in choice.extras:
        if extra.kind != "signature":
            data = extra.data
            yield extra.kind, data if isinstance(data, str) else json.dumps(data, default=repr)


def duration(seconds: float) -> str:
    return f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else f"{seconds:,.1f} s"


def _moment(seconds: float) -> str | None:
    try:
        return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M:%S} UTC" if seconds else None
    except (ValueError, OverflowError, OSError):
        return None
