"""The sampling settings that a steered request goes with: the trainer's, the caller's, the rest.

A server fills in what a request leaves out, and no reply says with what. So every setting is sent.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from .._core.record import LogprobsMode
from .._wire.sampling import are_the_samplers, is_greedy, read_settings
from .endpoints import (
    CHAT,
    GEMINI,
    LLAMACPP_COMPLETION,
    OLLAMA,
    RESPONSES,
    SGLANG_GENERATE,
    VLLM_GENERATE,
)
from .knowledge import Knowledge
from .needs import Json, Steps

_OPENAIS = {"temperature": 1.0, "top_p": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
_USUAL = {**_OPENAIS, "top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0}
NEUTRAL: dict[str, Json] = {
    "vllm": _USUAL,
    "sglang": _USUAL,
    "dynamo": _USUAL,
    "tensorrt-llm": {**_USUAL, "top_k": 0},
    "llamacpp": {
        **_OPENAIS,
        "top_k": 0,
        "min_p": 0.0,
        "typical_p": 1.0,
        "top_n_sigma": -1,
        "repeat_penalty": 1.0,
        "xtc_probability": 0.0,
        "dry_multiplier": 0.0,
        "dynatemp_range": 0.0,
        "mirostat": 0,
    },
}
"""For each engine that gives ids: the settings it has defaults for, at values that do nothing."""


class _Layout(NamedTuple):
    """Where an endpoint takes its settings."""

    section: str | None = None
    limits: tuple[str, ...] = ("max_tokens",)
    """Its names for `max_tokens`. The first is used where the caller has used none."""
    renamed: dict[str, str] = {}


_GEMINIS = {"top_p": "topP", "top_k": "topK"}
_GEMINIS |= {"presence_penalty": "presencePenalty", "frequency_penalty": "frequencyPenalty"}
_LAYOUTS = {
    CHAT: _Layout(limits=("max_tokens", "max_completion_tokens")),
    RESPONSES: _Layout(limits=("max_output_tokens",)),
    VLLM_GENERATE: _Layout("sampling_params"),
    SGLANG_GENERATE: _Layout("sampling_params", ("max_new_tokens",), {"seed": "sampling_seed"}),
    LLAMACPP_COMPLETION: _Layout(limits=("n_predict", "max_tokens")),
    OLLAMA: _Layout("options", ("num_predict",), {"repetition_penalty": "repeat_penalty"}),
    GEMINI: _Layout("generationConfig", ("maxOutputTokens",), _GEMINIS),
}


def overridden(request: Json, endpoint: str, overrides: Json) -> Json:
    """The request with a trainer's `sampling=` over the caller's own."""
    layout = _LAYOUTS.get(endpoint, _Layout())
    settings = {
        layout.renamed.get(name, name): value
        for name, value in overrides.items()
        if name not in ("model", "max_tokens")
    }
    if settings:
        request = _with_settings(request, endpoint, lambda own: own | settings)
    if "model" in overrides and endpoint != GEMINI:  # whose path names the model
        request = {**request, "model": overrides["model"]}
    if "max_tokens" in overrides:
        request = capped(request, endpoint, overrides["max_tokens"])
    return request


def limit_of(request: Json, endpoint: str) -> int | None:
    """How many tokens a conversation's request allows its reply, if it says."""
    limits = map(request.get, _LAYOUTS.get(endpoint, _Layout()).limits)
    return max((limit for limit in limits if type(limit) is int), default=None)


def capped(request: Json, endpoint: str, cap: int) -> Json:
    """The request with a limit of at most `cap` tokens."""
    names = _LAYOUTS.get(endpoint, _Layout()).limits

    def lowered(own: Json) -> Json:
        given = read_settings({name: own.get(name) for name in names})  # engines take 99.0 and "99"
        # To llama.cpp and Ollama, a limit below 0 is none.
        limits = {name: limit if 0 <= limit < cap else cap for name, limit in given.items()}
        return own | (limits or {names[0]: cap})

    request = _with_settings(request, endpoint, lowered)
    thinking = request.get("thinking")
    budget = thinking.get("budget_tokens") if isinstance(thinking, dict) else None
    if type(budget) is int and budget >= cap:
        # Messages refuses a budget that cannot be reached. To think with no budget is the same.
        request = {**request, "thinking": {"type": "adaptive"}}
    return request


def with_every_setting(
    request: Json, endpoint: str, engine: str, known: Knowledge
) -> Steps[tuple[Json, LogprobsMode | None]]:
    """The request with nothing left to the server, and what its logprobs are if that matters.

    A default of the server's is kept only if the logprobs come after it. Otherwise the tokens could
    not be trained on, for a setting that nobody chose.
    """
    if engine not in NEUTRAL:
        return request, None
    neutral, model = NEUTRAL[engine], request.get("model")
    prompts = [read_settings(own) for own in _sections(request, endpoint)]
    left_out = {name for name in neutral for named in prompts if name not in named}
    told = (yield from known.defaults(engine, model)) if left_out else {}
    defaults = {
        name: value
        for name, value in read_settings(told).items()
        if name in left_out and _depends_on_logprobs({name: value}, engine)
    }
    mode = None
    if any(_depends_on_logprobs(defaults | named, engine) for named in prompts):
        mode = yield from known.logprobs_mode(model)
    kept = {n: value for n, value in defaults.items() if are_the_samplers({n: value}, mode, engine)}
    return _with_settings(request, endpoint, lambda own: _filled(own, neutral | kept)), mode


def why_untrainable(settings: Json, mode: LogprobsMode | None, engine: str) -> str | None:
    """For the log: why a call with these settings will be left out, and the remedy."""
    if engine not in NEUTRAL or are_the_samplers(settings, mode, engine):
        return None
    neutral = NEUTRAL[engine]
    spoilers = [
        n for n, value in settings.items() if not are_the_samplers({n: value}, mode, engine)
    ]
    remedies = []
    if engine == "vllm" and not is_greedy(settings):
        remedies.append("start vLLM with --logprobs-mode processed_logprobs")
    if set(spoilers) <= neutral.keys():
        remedies.append(f"overrule the agent with sampling={ {n: neutral[n] for n in spoilers} }")
    return (
        f"Under the caller's {' and '.join(spoilers)}, this server's logprobs are not those that "
        "tokens are drawn with, so such calls are left out as `raw_logprobs`. To train on them, "
        + (", or ".join(remedies) or "leave that setting out")
    )


def _depends_on_logprobs(settings: dict[str, Any], engine: str) -> bool:
    """Whether these settings leave some kinds of logprob true, and others not."""
    return not is_greedy(settings) and not are_the_samplers(settings, "raw", engine)


def _filled(own: Json, settings: Json) -> Json:
    return own | {name: value for name, value in settings.items() if own.get(name) is None}


def _sections(request: Json, endpoint: str) -> list[Json]:
    """The objects that hold its settings. SGLang takes one for each prompt of a batch."""
    section = _LAYOUTS.get(endpoint, _Layout()).section
    given = request if section is None else request.get(section) or {}
    return [own for own in (given if isinstance(given, list) else [given]) if isinstance(own, dict)]


def _with_settings(request: Json, endpoint: str, change: Callable[[Json], Json]) -> Json:
    """A section of the wrong type stays, for the engine to refuse in its own words."""
    section = _LAYOUTS.get(endpoint, _Layout()).section
    if section is None:
        return change(request)
    given = request.get(section) or {}
    if isinstance(given, list):
        return {**request, section: [change(o) if isinstance(o, dict) else o for o in given]}
    return {**request, section: change(given)} if isinstance(given, dict) else request
