"""How a request asks for its tokens to be drawn, and what that means for training on them.

Settings keep the request's own names. Only numbers and switches are stored, as a string could be
content. So a grammar or a list of ids is stored as its name and `True`.
"""

import math
from collections.abc import Mapping, Sized
from numbers import Integral, Real
from typing import Any

from .._core.record import Choice, Record
from .._core.values import text_to_bytes
from .dialects import REQUEST_FIELDS

Settings = Mapping[str, Any]

# Where the dialects nest their settings, and where Dynamo and the SDKs put further ones.
_SECTIONS = (*REQUEST_FIELDS.settings, "nvext", "extra_body")
# Each setting that reshapes the distribution, with the values at which it does nothing.
_FILTERS: dict[str, tuple[float, ...]] = {
    **dict.fromkeys(["top_k", "topK", "top_n_sigma"], (0, -1)),
    **dict.fromkeys(["top_p", "topP", "typical_p", "tfs_z"], (1,)),
    **dict.fromkeys(["repetition_penalty", "repeat_penalty"], (1,)),
    **dict.fromkeys(["presence_penalty", "frequency_penalty"], (0,)),
    **dict.fromkeys(["presencePenalty", "frequencyPenalty"], (0,)),
    **dict.fromkeys(["min_p", "top_a", "xtc_probability", "dry_multiplier"], (0,)),
    **dict.fromkeys(["mirostat", "dynatemp_range", "min_tokens", "min_new_tokens"], (0,)),
    "no_repeat_ngram_size": (0,),
}
# Most filters only rule tokens out, which a sampling mask records. These also move the logits of
# the tokens that are left.
_REWEIGHING = frozenset(
    {
        *(name for name in _FILTERS if name.lower().endswith("penalty")),
        *("dry_multiplier", "dynatemp_range", "logit_bias"),
        *("custom_logit_processor", "logits_processors"),
    }
)
_BEAM_WIDTHS = ("beam_width", "num_beams")
_THINKING_BUDGETS = (
    *("thinking_token_budget", "thinking_budget", "thinking_budget_tokens"),
    *("reasoning_budget_tokens", "max_thinking_tokens"),
)
_AROUND_A_THOUGHT = 16
"""Tokens that a thought's text may not show: its marks, and the line breaks that are trimmed."""
_NUMBERS = frozenset(
    {
        *_FILTERS,
        *_BEAM_WIDTHS,
        *_THINKING_BUDGETS,
        *("temperature", "seed", "n", "n_cmpl", "candidateCount", "best_of", "use_beam_search"),
        *("max_tokens", "max_completion_tokens", "max_output_tokens", "max_new_tokens"),
        *("n_predict", "num_predict", "maxOutputTokens", "ignore_eos", "greed_sampling"),
        *("routed_experts_start_len", "routed_experts_prompt_start"),
        *("return_routed_experts", "return_sampling_mask"),
    }
)
# Each of these rules tokens out, or weighs them, whenever it is not empty.
_CONSTRAINTS = frozenset(
    {
        *("logit_bias", "allowed_token_ids", "bad_words", "bad", "bad_token_ids"),
        *("structured_outputs", "structural_tag", "guided_decoding"),
        *("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
        *("json_schema", "regex", "ebnf", "grammar", "format", "output_format"),
        *("responseSchema", "responseJsonSchema", "response_schema"),
        *("custom_logit_processor", "logits_processors", "trace_decode_token_ids"),
    }
)
# These name a kind of output, and constrain it unless the kind is one that leaves the model free.
_KINDS = frozenset({"response_format", "tool_choice", "function_call", "responseMimeType"})
_FREE_KINDS = (None, "text", "text/plain", "auto", "none")
FORCED = "forced"
"""Not a field of any request: it is set where the constraints leave only one reply."""


def read_settings(fields: Mapping[str, Any]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for section in (fields, *map(fields.get, _SECTIONS)):
        if not isinstance(section, Mapping):
            continue
        for name, value in section.items():
            if name in _NUMBERS:
                if (number := _number(value)) is not None:
                    settings[name] = number
            elif name in _CONSTRAINTS and _is_given(value):
                settings[name] = True
                if _leaves_one_reply(name, value):
                    settings[FORCED] = True
            elif name in _KINDS and _kind(value) not in _FREE_KINDS:
                settings[name] = True
            elif name in ("text", "output_config") and isinstance(value, Mapping):
                # Responses and Messages nest what Chat calls `response_format`.
                if _kind(value.get("format")) not in _FREE_KINDS:
                    settings[f"{name}.format"] = True
            elif name == "custom_params" and isinstance(value, Mapping):
                settings |= {
                    k: v for k, v in read_settings(value).items() if k in _THINKING_BUDGETS
                }
            elif (
                name == "tools" and isinstance(value, list | tuple) and any(map(_is_strict, value))
            ):
                settings["tools.strict"] = True
    return settings


def _number(value: object) -> float | None:
    """As a plain number: a request that is given as a dict may hold numpy's."""
    if isinstance(value, str):
        try:
            value = float(value)  # servers built on pydantic take "0.7" for 0.7
        except ValueError:
            return {"true": True, "false": False}.get(str(value).lower())
    if isinstance(value, int):
        return value
    if isinstance(value, Integral):
        return int(value)
    return float(value) if isinstance(value, Real) and math.isfinite(value) else None


def _is_given(value: object) -> bool:
    """An SDK's object for a constraint has every field, also where none is set."""
    if isinstance(value, Mapping):
        return any(field is not None for field in value.values())
    return len(value) > 0 if isinstance(value, Sized) else bool(value)


def _is_strict(tool: object) -> bool:
    """An engine holds the arguments of such a tool to its schema with a grammar."""
    if not isinstance(tool, Mapping):
        return False
    return _is_strict(tool["function"]) if "function" in tool else tool.get("strict") is True


def _kind(value: object) -> object:
    return value.get("type", "named" if value else None) if isinstance(value, Mapping) else value


def _leaves_one_reply(name: str, value: object) -> bool:
    if name in ("structured_outputs", "guided_decoding") and isinstance(value, Mapping):
        name, value = "guided_choice", value.get("choice")
    if name in ("guided_choice", "allowed_token_ids"):
        return isinstance(value, list | tuple) and len(value) == 1
    return name == "trace_decode_token_ids"


def settings_of(record: Record, choice: Choice) -> dict[str, Any]:
    """All the settings under which one choice was drawn."""
    return record.sampling | choice.sampling if choice.sampling else record.sampling


def not_sampled(record: Record, choice: Choice) -> bool:
    """Whether the engine searched for these tokens, or was told them, and so did not draw them."""
    settings = settings_of(record, choice)
    if settings.get(FORCED) or settings.get("use_beam_search"):
        return True
    # `best_of` draws several replies and returns the likeliest, which is a search too.
    if settings.get("best_of", 0) > max(settings.get("n", 1), 1):
        return True
    if any(settings.get(name, 0) > 1 for name in _BEAM_WIDTHS):
        return True
    return any(_may_have_spent(settings.get(name, -1), choice) for name in _THINKING_BUDGETS)


def _may_have_spent(budget: float, choice: Choice) -> bool:
    """At the budget's end the engine writes the closing tokens itself, and marks none of them.

    So the reply, or its thought, must be shown to be shorter. A reply with no `reasoning` shows
    nothing: an engine with no parser leaves the thought in the text.
    """
    if not 0 <= budget < len(choice.token_ids or ()):
        return False
    most_tokens = len(text_to_bytes(choice.reasoning)) + _AROUND_A_THOUGHT  # each has a byte
    return not choice.reasoning or most_tokens >= budget


def filters(settings: Settings) -> list[str]:
    """The names of all that made the draw differ from a softmax at the temperature."""
    active = [n for n, idle in _FILTERS.items() if n in settings and settings[n] not in idle]
    constraints = [name for name in settings if name not in _NUMBERS]
    return active + constraints


def unrecorded_filters(settings: Settings, choice: Choice) -> list[str]:
    """Those that a trainer cannot repeat, even with the choice's sampling mask."""
    return [n for n in filters(settings) if choice.sampling_mask is None or n in _REWEIGHING]
