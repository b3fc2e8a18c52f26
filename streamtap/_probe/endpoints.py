"""The requests that the probe tries on each engine, and what one reply cannot show about them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from msgspec import Struct

from .._core.record import Verdict

_TOKENS = 8
_MESSAGES = [{"role": "user", "content": "Hi"}]


class Trial(NamedTuple):
    path: str
    body: Mapping[str, Any]
    stream: bool = False
    caveat: str | None = None
    """A loss that is known of this endpoint, whether or not this reply shows it."""
    lossy: bool = False
    """Whether that loss is of ids. An exact reply is then only luck."""
    must_end: bool = False
    """Whether only a reply that ends by itself shows the loss."""

    def streamed(self, caveat: str | None = None) -> "Trial":
        return self._replace(stream=True, caveat=caveat or self.caveat)

    def losing(self, caveat: str) -> "Trial":
        return self._replace(caveat=caveat, lossy=True)


class Result(Struct, frozen=True, kw_only=True):
    """What one endpoint gave, streamed or not."""

    path: str
    stream: bool
    flags: dict[str, Any]
    exact: bool = False
    """Whether exact capture can be relied on here, which takes more than one `exact` verdict."""
    verdict: Verdict | None = None
    aligned: bool = False
    prompt_ids: bool = False
    weight_versions: bool = False
    caveat: str | None = None
    error: str | None = None


CHAT = Trial("/v1/chat/completions", {"messages": _MESSAGES, "max_tokens": _TOKENS})
COMPLETIONS = Trial("/v1/completions", {"prompt": "Hi", "max_tokens": _TOKENS})
MESSAGES = Trial("/v1/messages", CHAT.body)
RESPONSES = Trial("/v1/responses", {"input": "Hi", "max_output_tokens": _TOKENS, "store": False})
_VLLM_GENERATE = Trial(
    "/inference/v1/generate", {"token_ids": [11, 12], "sampling_params": {"max_tokens": _TOKENS}}
)
_SGLANG_GENERATE = Trial(
    "/generate", {"text": "Hi", "sampling_params": {"max_new_tokens": _TOKENS}}
)
_SGLANG_CHAT_STREAM = Trial(
    CHAT.path,
    {"messages": [{"role": "user", "content": "Say OK."}], "max_tokens": 32, "temperature": 0},
    stream=True,
    caveat="drops the logprob of every token that adds no text, such as the end token, "
    "unless the server is started with a parser (--tool-call-parser)",
    must_end=True,
)

# llama.cpp looks exact on plain text. This grammar forces a character (an Egyptian hieroglyph)
# that vocabularies have to split, so that the reply shows the loss.
_SPLIT_CHARACTER = {"grammar": 'root ::= "\U00013000"'}
_DROPS_SPLIT = "drops every token that ends inside a character"
_LLAMACPP_CHAT = Trial(CHAT.path, {**CHAT.body, **_SPLIT_CHARACTER})
_LLAMACPP_COMPLETIONS = Trial(COMPLETIONS.path, {**COMPLETIONS.body, **_SPLIT_CHARACTER})
_LLAMACPP_NATIVE = Trial("/completion", {"prompt": "Hi", "n_predict": _TOKENS, **_SPLIT_CHARACTER})


def _both_ways(*trials: Trial) -> list[Trial]:
    return [way for trial in trials for way in (trial.streamed(), trial)]


TRIALS: dict[str | None, list[Trial]] = {
    "vllm": _both_ways(CHAT, COMPLETIONS, _VLLM_GENERATE, RESPONSES),
    "sglang": [
        _SGLANG_CHAT_STREAM,
        CHAT,
        *_both_ways(COMPLETIONS, _SGLANG_GENERATE),
    ],
    "llamacpp": [
        _LLAMACPP_CHAT.streamed().losing(f"{_DROPS_SPLIT}, the end token, and markup"),
        _LLAMACPP_CHAT.losing(_DROPS_SPLIT),
        *_both_ways(_LLAMACPP_COMPLETIONS.losing(_DROPS_SPLIT)),
        _LLAMACPP_NATIVE.streamed().losing(_DROPS_SPLIT),
        _LLAMACPP_NATIVE._replace(caveat="has no logprob for a token that ends inside a character"),
    ],
    "tensorrt-llm": _both_ways(CHAT, COMPLETIONS._replace(caveat="sends the ids, but no text")),
    "dynamo": _both_ways(CHAT, COMPLETIONS),
    "ollama": _both_ways(CHAT),
    None: _both_ways(CHAT),
}

ADVICE = {
    "vllm": [
        "With flags alone, /v1/messages carries no ids, and `include_reasoning: false` hides them "
        "on chat. `ask=` deals with both.",
    ],
    "sglang": [
        "With flags alone, /v1/responses and /v1/messages carry no ids. `ask=` deals with both.",
        "Its logprobs come before top-p, top-k and min-p, so calls that name those are left out.",
    ],
    "llamacpp": [
        "llama.cpp drops tokens from every stream and from its /v1 endpoints, although a call on "
        "plain text may come out exact. streamtap marks each short one `partial`.",
    ],
    "ollama": ["Ollama sends no ids: its `context` is the text tokenised again."],
}
