"""Digests of what the forgiving ones leave out.

A client may leave out reasoning, trim a reply's ends, respell a tool call's JSON, or rename call
ids throughout. Any other difference shows either in the forgiving digests or in these.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from ..._core.digests import Verbatim
from .hashing import digest_detail, digest_values, framed
from .transcript import Input, ModelTurn, Transcript

# A digest for every turn's reasoning would make a ledger grow with the square of its rollouts.
# Clients keep all of it, none, or that of the last few turns, and this many covers those.
_REASONING_KEPT = 16
# Beside those that `Conversation.template` covers, these change how messages are rendered.
_OPTIONS = (
    *("enable_thinking", "think", "add_special_tokens", "truncate_prompt_tokens"),
    *("mm_processor_kwargs", "media_io_kwargs", "prompt", "cachedContent", "cached_content"),
)
# Claude Code opens its system prompt with this block, and changes it on every request.
_BILLING = "x-anthropic-billing-header"


def verbatim(request: Mapping[str, Any], transcript: Transcript) -> Verbatim:
    """Those of a request."""
    reasoning = reasoning_by_turn(transcript.history)
    return Verbatim(
        history=digest_verbatim(transcript.history),
        last_reasoning=tuple(reasoning[-_REASONING_KEPT:]),
        all_reasoning=digest_values(reasoning) if len(reasoning) > _REASONING_KEPT else None,
        system=digest_values(transcript.system_layout),
        tools=digest_values(transcript.tool_options),
        options=digest_values(_options(request)),
        system_without_billing=_system_without_billing(request, transcript),
    )


def with_replies(asked: Verbatim, replies: Sequence[ModelTurn]) -> Verbatim:
    return replace(
        asked,
        replies=tuple(digest_verbatim([reply]) for reply in replies),
        reply_reasoning=tuple(map(digest_reasoning, replies)),
    )


def digest_verbatim(entries: Iterable[Input | ModelTurn]) -> str:
    frames = []
    for position, entry in enumerate(entries):
        if isinstance(entry, Input):
            if entry.layout:
                frames.append(framed(str(position), entry.layout))
            continue
        frames.append(framed(split_turn(entry)[1].strip()))
        # Only JSON may be respelt. A custom tool's input can be code, whose indentation matters.
        free_text = [c.arguments for c in entry.calls if _is_padded_free_text(c.arguments)]
        if free_text or entry.unknown or entry.messages > 1:
            frames.append(framed([free_text, entry.unknown, max(entry.messages, 1)]))
    return digest_detail(b"".join(frames))


def digest_reasoning(turn: ModelTurn, place: str = "") -> str | None:
    reasoning = split_turn(turn)[0].strip()
    return digest_detail(framed(place, reasoning)) if reasoning else None


def reasoning_by_turn(entries: Iterable[Input | ModelTurn]) -> list[str]:
    """A digest of each turn's reasoning together with its place, for the turns that have some."""
    turns = (entry for entry in entries if isinstance(entry, ModelTurn))
    digests = []
    for number, turn in enumerate(turns):
        digests.append(digest_reasoning(turn, str(number)))
        if turn.encrypted:
            digests.append(digest_detail(framed(number, *turn.encrypted)))
    return [digest for digest in digests if digest]


def split_turn(turn: ModelTurn) -> tuple[str, str]:
    """Its reasoning and its text. Beside reasoning of its own, think tags in the text are text."""
    reasoning = "".join(turn.reasoning)
    return (reasoning, "".join(turn.text)) if reasoning else turn.reasoning_and_text()


def _is_padded_free_text(arguments: Any) -> bool:
    if not isinstance(arguments, str) or (bare := arguments.strip()) == arguments:
        return False
    return bare[:1] + bare[-1:] not in ("", "{}", "[]")


def _options(request: Mapping[str, Any]) -> dict[str, Any]:
    options = {name: request.get(name) for name in _OPTIONS}
    for name, field in (("thinking", "type"), ("output_config", "effort")):
        if isinstance(section := request.get(name), Mapping):
            options[name] = section.get(field)
    if request.get("tool_choice") in ("none", {"type": "none"}) and request.get("tools"):
        options["tool_choice"] = "none"  # some engines then leave the tools out of the prompt
    return {name: value for name, value in options.items() if value is not None}


def _system_without_billing(request: Mapping[str, Any], transcript: Transcript) -> str | None:
    blocks = request.get("system")
    if not isinstance(blocks, list) or _BILLING not in transcript.instructions:
        return None
    texts = (str(block.get("text") if isinstance(block, Mapping) else block) for block in blocks)
    kept = "".join(text for text in texts if not text.startswith(_BILLING))
    return digest_values(*filter(None, [kept, *transcript.system])) or ""
