"""How a request asks for its tokens to be drawn, and what that means for training on them.

Settings keep the request's own names. Only numbers and switches are stored, as a string could be
content. So a grammar or a list of ids is stored as its name and `True`.
"""

import math
from collections.abc import Mapping, Sized
from numbers import Integral, Real
from typing import Any

from .._core.errors import UsageError
from .._core.record import Choice, LogprobsMode, Record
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
# Messages, OpenRouter, Gemini and SGLang each keep theirs inside an object.
_NESTED_BUDGETS = {
    "thinking": "budget_tokens",
    "reasoning": "max_tokens",
    "thinkingConfig": "thinkingBudget",
    "custom_params": "thinking_budget",
}
LEAST_TEMPERATURE = 1e-5
"""Engines take any below this for 0."""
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
_TOKEN_RULES = frozenset(
    {
        *("logit_bias", "allowed_token_ids", "bad_words", "bad", "bad_token_ids"),
        *("custom_logit_processor", "logits_processors", "trace_decode_token_ids"),
    }
)
_GRAMMARS = frozenset(
    {
        *("structured_outputs", "structural_tag", "guided_decoding"),
        *("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
        *("json_schema", "regex", "ebnf", "grammar", "format", "output_format"),
        *("responseSchema", "responseJsonSchema", "response_schema"),
    }
)
# These name a kind of output, and constrain it unless the kind is one that leaves the model free.
_KINDS = frozenset({"response_format", "tool_choice", "function_call", "responseMimeType"})
_FREE_KINDS = (None, "text", "text/plain", "auto", "none")
FORCED = "forced"
"""Not a field of any request: it is set where the constraints leave only one reply."""


# vLLM and SGLang mask the logits with a grammar before their samplers take any logprob.
_GRAMMAR_COMES_FIRST = ("vllm", "sglang")
_OVERRIDABLE = sorted(_FILTERS.keys() - {"topK", "topP", "presencePenalty", "frequencyPenalty"})


def read_settings(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of a request, from its top level and from the objects that hold more."""
    settings: dict[str, Any] = {}
    for section in (fields, *map(fields.get, _SECTIONS)):
        if isinstance(section, Mapping):
            for name, value in section.items():
                settings |= _settings_in(name, value)
    return settings


def _settings_in(name: str, value: Any) -> dict[str, Any]:
    """What one field of a request says of sampling."""
    if name in _NUMBERS:
        return _numeric(name, value)
    if name in _NESTED_BUDGETS and isinstance(value, Mapping):
        return _numeric("thinking_budget", value.get(_NESTED_BUDGETS[name]))
    if (name in _TOKEN_RULES or name in _GRAMMARS) and _is_given(value):
        return {name: True, FORCED: True} if _leaves_one_reply(name, value) else {name: True}
    if name in _KINDS and _kind(value) not in _FREE_KINDS:
        return {name: True}
    if name in ("text", "output_config") and isinstance(value, Mapping):
        # Responses and Messages nest what Chat calls `response_format`.
        return {} if _kind(value.get("format")) in _FREE_KINDS else {f"{name}.format": True}
    if name == "tools" and isinstance(value, list | tuple) and any(map(_is_strict, value)):
        return {"tools.strict": True}
    return {}


def _numeric(name: str, value: object) -> dict[str, float]:
    return {} if (number := _number(value)) is None else {name: number}


def adapter_of(fields: Mapping[str, Any]) -> str | None:
    """The LoRA adapters that a request picks beside its model: by SGLang's name or llama.cpp's."""
    for section in (fields, fields.get("extra_body")):
        if isinstance(section, Mapping) and (
            given := section.get("lora_path") or section.get("lora")
        ):
            listed = given if isinstance(given, list | tuple) else [given]
            return ",".join(dict.fromkeys(map(_adapter_name, listed))) or None
    return None


def _adapter_name(adapter: object) -> str:
    if isinstance(adapter, Mapping):
        return f"lora{adapter.get('id')}*{adapter.get('scale', 1)}"
    return "" if adapter is None else str(adapter)


def checked_overrides(sampling: object) -> dict[str, Any]:
    """A copy of what a trainer gave as `sampling=`. A misspelt name would be ignored in silence."""
    if sampling is None:
        return {}
    if not isinstance(sampling, Mapping):
        raise UsageError(f"sampling must be a dict, such as {{'top_p': 1}}, not {sampling!r:.60}")
    return {name: _checked_override(name, value) for name, value in sampling.items()}


def _checked_override(name: object, value: object) -> object:
    if name == "model":
        if not (isinstance(value, str) and value):
            raise UsageError(f"sampling's model must be a name, not {value!r:.60}")
        return value
    known = ("temperature", "max_tokens", "seed", *_OVERRIDABLE)
    if name not in known:
        raise UsageError(f"sampling takes model, {', '.join(known)}; not {name!r:.60}")
    number = None if isinstance(value, str | bool) else _number(value)
    if number is None:
        raise UsageError(f"sampling's {name} must be a finite number, not {value!r:.60}")
    if name in ("max_tokens", "seed", "top_k", "min_tokens") and not isinstance(number, int):
        raise UsageError(f"sampling's {name} must be a whole number, not {number}")
    in_range = {
        "temperature": number >= 0,
        "max_tokens": number >= 1,
        "top_p": 0 < number <= 1,
        "min_p": 0 <= number <= 1,
        "top_k": number >= -1,
        "repetition_penalty": number > 0,
    }
    if not in_range.get(name, True):
        raise UsageError(f"sampling's {name} cannot be {number}")
    return number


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


def temperature_of(record: Record, choice: Choice) -> float:
    """What a choice was drawn at. Where no setting names it, that is 1."""
    return float(settings_of(record, choice).get("temperature", 1))


def has_raw_logprobs(record: Record, choice: Choice) -> bool:
    """Whether a choice's logprobs may not be those of the distribution that it was drawn from."""
    settings = settings_of(record, choice)
    return not are_the_samplers(settings, _mode_of(record, choice), record.engine)


def are_the_samplers(settings: Settings, mode: LogprobsMode | None, engine: str | None) -> bool:
    """Whether logprobs of this mode come after all that these settings do."""
    if is_greedy(settings):
        return False  # each token was certain, and yet engines give it the softmax's logprob
    if mode == "processed":
        return True
    if mode != "tempered" and settings.get("temperature", 1) != 1:
        return False
    active = filters(settings)
    if engine in _GRAMMAR_COMES_FIRST:
        active = [name for name in active if name in _FILTERS or name in _TOKEN_RULES]
    return not active


def is_greedy(settings: Settings) -> bool:
    """By its temperature, or by a top-k of 1, which SGLang takes for the same."""
    only_the_best = settings.get("greed_sampling") or 1 in map(settings.get, ("top_k", "topK"))
    return bool(only_the_best or settings.get("temperature", 1) < LEAST_TEMPERATURE)


def _mode_of(record: Record, choice: Choice) -> LogprobsMode | None:
    """What `ask` found out, or else what the reply itself shows."""
    if record.logprobs_mode is not None:
        return record.logprobs_mode
    if record.engine == "sglang":
        return "tempered"
    # vLLM refuses to give sampling masks beside any other kind.
    return None if choice.sampling_mask is None else "processed"


def filters(settings: Settings) -> list[str]:
    """The names of all that made the draw differ from a softmax at the temperature."""
    active = [n for n, idle in _FILTERS.items() if n in settings and settings[n] not in idle]
    constraints = [name for name in settings if name not in _NUMBERS]
    return active + constraints


def unrecorded_filters(settings: Settings, choice: Choice) -> list[str]:
    """Those that a trainer cannot repeat, even with the choice's sampling mask."""
    return [n for n in filters(settings) if choice.sampling_mask is None or n in _REWEIGHING]
