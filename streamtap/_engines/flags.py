"""The request flags that make each engine send token ids, logprobs and a count."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from .._core.errors import UsageError
from .endpoints import (
    CHAT,
    COMPLETIONS,
    LLAMACPP_COMPLETION,
    MESSAGES,
    OLLAMA,
    RESPONSES,
    SGLANG_GENERATE,
    VLLM_GENERATE,
    endpoint_at,
    endpoint_of,
)

Flags = dict[str, Any]

_LOGPROB_SWITCHES = ("logprobs", "top_logprobs", "n_probs")


def with_token_flags(
    body: Mapping[str, Any],
    engine: str,
    *,
    endpoint: str | None = None,
    weight_versions: bool = False,
    flags_only: bool = False,
) -> dict[str, Any]:
    """A copy of a request body that asks for all the token data that its endpoint can give.

    A value that the body already sets is kept, and a list is extended. The flags depend on
    `stream`, so set that first. With the openai SDK:

        flags = with_token_flags(body, "vllm", flags_only=True)
        client.chat.completions.create(**body, extra_body=flags)

    Args:
        engine: `vllm`, `sglang`, `llamacpp`, `tensorrt-llm`, `dynamo` or `ollama`.
        endpoint: The request's path or URL. By default the body's fields tell, or else it is Chat.
        weight_versions: Ask for weight spans too, where they need a flag. This is not the default
            because vLLM's Rust front end refuses a request that has that flag.
        flags_only: Return only the fields that hold flags, and none of the conversation.
    """
    if not isinstance(body, Mapping):
        raise UsageError(f"the request body must be a mapping, not {type(body).__name__}")
    if not isinstance(engine, str) or engine not in ENGINES:
        raise UsageError(
            f"{engine!r} is not a known engine; use one of {', '.join(ENGINES)}. "
            "`streamtap probe URL` names a server's engine"
        )
    name = endpoint_of(body, engine) if endpoint is None else endpoint_at(endpoint)
    if name not in _RULES[engine]:
        raise UsageError(
            f"this is a request for {name}, but the flags known for {engine} are those for "
            + ", ".join(_RULES[engine])
        )
    flags = _RULES[engine][name](_Request(body, weight_versions))
    merged = _merged(body, flags)
    return {key: merged[key] for key in flags} if flags_only else merged


def impose_flags(
    body: Mapping[str, Any], engine: str, endpoint: str, *, weight_versions: bool
) -> tuple[dict[str, Any], frozenset[str]]:
    """The body with the flags set over the caller's own, and the names of those that it lacked.

    A name is that of the innermost field, such as `include_usage`, or an item that a list gained.
    A flag whose effect on the reply cannot be hidden again is left out.
    """
    rule = _RULES[engine].get(endpoint, _nothing)
    # To some engines a count of 0 means "none", and to others "the sampled token alone".
    zero_is_off = engine in ("llamacpp", "tensorrt-llm")
    own = {
        key: value
        for key, value in body.items()
        if key not in _LOGPROB_SWITCHES or not _is_off(value, zero_is_off)
    }
    flags = rule(_Request(own, weight_versions))
    flags.pop("detokenize", None)  # TensorRT-LLM would send no text
    if endpoint == COMPLETIONS and engine == "vllm" and body.get("echo"):
        del flags["return_token_ids"]  # vLLM would leave the echo out of the text
        flags["return_tokens_as_token_ids"] = True
    if "logprobs" in own:
        flags.pop("return_tokens_as_token_ids", None)  # the caller reads those labels
        if "top_logprobs" not in body:
            flags.pop("top_logprobs", None)  # and expects llama.cpp's default of 20
    if (engine, endpoint) == ("vllm", CHAT) and _hides_reasoning(body):
        flags["include_reasoning"] = True  # vLLM hides every id along with the reasoning
    added: set[str] = set()
    return _imposed(own, flags, added), frozenset(added)


def _is_off(value: object, zero_is_off: bool) -> bool:
    return value is None or value is False or (zero_is_off and value == 0)


def _hides_reasoning(body: Mapping[str, Any]) -> bool:
    """With a grammar, `include_reasoning` also decides where that begins, so it has to stay."""
    grammar = body.get("response_format") or body.get("structured_outputs")
    free = not grammar and body.get("tool_choice") in (None, "none", "auto")
    return free and body.get("include_reasoning") is False


def _imposed(body: Mapping[str, Any], flags: Flags, added: set[str]) -> dict[str, Any]:
    """A value of the wrong type stays, for the engine to refuse in its own words."""
    result = dict(body)
    for key, flag in flags.items():
        own = body.get(key)
        if isinstance(flag, dict):
            if isinstance(own, dict | None):
                result[key] = _imposed(own or {}, flag, added)
        elif isinstance(flag, list):
            if isinstance(own, list | None):
                lacking = [item for item in flag if item not in (own or ())]
                result[key] = [*(own or ()), *lacking]
                added.update(lacking)
        elif own is None or own is False:
            result[key] = flag
            added.add(key)
    return result


def _merged(body: Mapping[str, Any], flags: Flags) -> dict[str, Any]:
    merged = dict(body)
    for key, flag in flags.items():
        own = body.get(key)
        if own is None:
            merged[key] = flag
        elif isinstance(flag, dict):
            if not isinstance(own, Mapping):
                raise UsageError(f"`{key}` must be a mapping, not {type(own).__name__}")
            merged[key] = _merged(own, flag)
        elif isinstance(flag, list):
            if not isinstance(own, list | tuple):
                raise UsageError(f"`{key}` must be a list, not {type(own).__name__}")
            merged[key] = [*own, *(item for item in flag if item not in own)]
    return merged


class _Request(NamedTuple):
    body: Mapping[str, Any]
    wants_spans: bool

    @property
    def streamed(self) -> bool:
        return bool(self.body.get("stream"))

    @property
    def usage(self) -> Flags:
        """A whole reply always has the count, and vLLM refuses to be asked for it."""
        return {"stream_options": {"include_usage": True}} if self.streamed else {}

    @property
    def searches_beams(self) -> bool:
        """In SGLang's words. It then refuses to be asked for logprobs."""
        sections = (self.body, self.body.get("sampling_params"))
        return any(isinstance(s, Mapping) and s.get("beam_width") for s in sections)


def _nothing(request: _Request) -> Flags:
    return {}


def _plain_chat(request: _Request) -> Flags:
    return request.usage if request.searches_beams else {"logprobs": True, **request.usage}


def _plain_completions(request: _Request) -> Flags:
    if request.searches_beams:
        return request.usage
    return {"logprobs": 1, **request.usage}  # to llama.cpp and TensorRT-LLM, 0 means none


def _plain_responses(request: _Request) -> Flags:
    # Streamed, vLLM's logprobs skip tokens and SGLang refuses them. Both refuse them for gpt-oss.
    if request.streamed or "gpt-oss" in str(request.body.get("model")).lower():
        return {}
    return {"include": ["message.output_text.logprobs"]}


def _vllm_ids(request: _Request) -> Flags:
    spans = {"return_weight_versions": True} if request.wants_spans else {}
    return {"return_token_ids": True, **spans}


def _vllm_responses(request: _Request) -> Flags:
    return {"enable_response_messages": True}


def _vllm_generate(request: _Request) -> Flags:
    return {"return_token_ids": True, "sampling_params": {"logprobs": 0}, **request.usage}


def _sglang_chat(request: _Request) -> Flags:
    if request.streamed:  # where `return_token_ids` and `return_meta_info` are refused
        return {"return_input_ids_in_sglext": True, "return_output_ids_in_sglext": True}
    # Up to 0.5.15 it ignores the first flag, and gives the ids for the other two.
    return {"return_token_ids": True, "return_prompt_token_ids": True, "return_meta_info": True}


def _sglang_completions(request: _Request) -> Flags:
    return {"return_token_ids": True}


def _sglang_generate(request: _Request) -> Flags:
    logprobs = {} if request.searches_beams else {"return_logprob": True}
    embedded = request.body.get("input_embeds") is not None  # it fails to give ids for those
    return logprobs if embedded else {**logprobs, "return_prompt_token_ids": True}


def _llamacpp_chat(request: _Request) -> Flags:
    """Its ids travel inside the logprobs."""
    if request.body.get("logprobs") is False:
        return request.usage
    if request.streamed and request.body.get("tools"):  # where `logprobs` is refused
        return {"n_probs": 1, **request.usage}
    return {"top_logprobs": 1, **_plain_chat(request)}  # the default is 20, and 0 means none


def _llamacpp_positions(request: _Request) -> Flags:
    """A running count shows where a token was dropped."""
    return {"timings_per_token": True} if request.streamed else {}


def _llamacpp_completion(request: _Request) -> Flags:
    return {"n_probs": 1, "return_tokens": True}


def _tensorrt_completions(request: _Request) -> Flags:
    return {"detokenize": False}  # the ids come instead of the text


def _dynamo_ids(request: _Request) -> Flags:
    prompt = request.body.get("prompt")
    batched = isinstance(prompt, list) and len(prompt) > 1 and not isinstance(prompt[0], int)
    fields = ["prompt_token_ids", "detailed_finish_reason"]  # or an abort reads as `stop`
    if batched or request.body.get("n") not in (None, 1):
        # `nvext` lies outside the choices, so its output ids are refused when there are several.
        return {"return_tokens_as_token_ids": True, "nvext": {"extra_fields": fields}}
    return {"nvext": {"extra_fields": ["completion_token_ids", *fields, "engine_data"]}}


def _ollama_native(request: _Request) -> Flags:
    return {"logprobs": True}


_Rule = Callable[[_Request], Flags]


def _both(first: _Rule, second: _Rule) -> _Rule:
    return lambda request: first(request) | second(request)


_RULES: dict[str, dict[str, _Rule]] = {
    "vllm": {
        CHAT: _both(_vllm_ids, _plain_chat),
        COMPLETIONS: _both(_vllm_ids, _plain_completions),
        RESPONSES: _both(_vllm_responses, _plain_responses),
        MESSAGES: _nothing,
        VLLM_GENERATE: _vllm_generate,
    },
    "sglang": {
        CHAT: _both(_sglang_chat, _plain_chat),
        COMPLETIONS: _both(_sglang_completions, _plain_completions),
        RESPONSES: _plain_responses,
        MESSAGES: _nothing,
        SGLANG_GENERATE: _sglang_generate,
    },
    "llamacpp": {
        CHAT: _both(_llamacpp_chat, _llamacpp_positions),
        COMPLETIONS: _both(_plain_completions, _llamacpp_positions),
        RESPONSES: _nothing,
        MESSAGES: _nothing,
        LLAMACPP_COMPLETION: _llamacpp_completion,
    },
    "tensorrt-llm": {
        CHAT: _plain_chat,
        COMPLETIONS: _both(_tensorrt_completions, _plain_completions),
    },
    "dynamo": {
        CHAT: _both(_dynamo_ids, _plain_chat),
        COMPLETIONS: _both(_dynamo_ids, _plain_completions),
    },
    "ollama": {CHAT: _plain_chat, COMPLETIONS: _plain_completions, OLLAMA: _ollama_native},
}
ENGINES = tuple(_RULES)
