"""What an agent may put in a request: its API's own fields, and how to sample.

All else could be an order to the engine, and engines gain new ones with each release. On SGLang, a
request's `rid` aborts every request whose id begins with it. So this goes by what is allowed. A
field that is not is left out, unless the agent would then get the answer to another question.
"""

import json
import logging
from collections.abc import Iterable, Iterator
from typing import Any

from .._core.errors import UsageError
from .._engines import prompt_ids_field
from .answers import Refusal
from .requests import parse_object

logger = logging.getLogger("streamtap")

_OF_THE_APIS = """
    model messages prompt input instructions system suffix echo n best_of stream stream_options
    tools tool_choice parallel_tool_calls max_tool_calls functions function_call web_search_options
    max_tokens max_completion_tokens max_output_tokens stop stop_sequences truncation
    response_format text verbosity output_config output_format modalities audio prediction
    reasoning reasoning_effort thinking include logprobs top_logprobs
    store background conversation previous_response_id context_management cache_control
    metadata client_metadata user safety_identifier service_tier
    prompt_cache_key prompt_cache_options prompt_cache_retention
"""
_SAMPLING = """
    temperature top_p top_k min_p typical_p seed logit_bias min_tokens ignore_eos
    presence_penalty frequency_penalty repetition_penalty repeat_penalty length_penalty
    stop_token_ids stop_regex allowed_token_ids bad_words use_beam_search thinking_token_budget
    structured_outputs guided_json guided_regex guided_choice guided_grammar
    json_schema regex ebnf grammar
"""
_FORM_OF_THE_PROMPT_AND_REPLY = """
    add_generation_prompt continue_final_message add_special_tokens documents
    truncate_prompt_tokens truncation_side
    include_reasoning separate_reasoning stream_reasoning include_stop_str_in_output no_stop_trim
    skip_special_tokens spaces_between_special_tokens prompt_logprobs n_probs timings_per_token
    return_token_ids return_tokens_as_token_ids return_prompt_token_ids return_weight_versions
    return_meta_info return_input_ids_in_sglext return_output_ids_in_sglext enable_response_messages
    return_routed_experts return_sampling_mask
    chat_template_kwargs.enable_thinking chat_template_kwargs.thinking
    chat_template_kwargs.reasoning_effort chat_template_kwargs.thinking_budget
    chat_template_kwargs.clear_thinking chat_template_kwargs.preserve_thinking
    nvext.extra_fields
"""
_ALLOWED = frozenset(f"{_OF_THE_APIS} {_SAMPLING} {_FORM_OF_THE_PROMPT_AND_REPLY}".split())
# Each key of these is a field of its own. vLLM reads `kv_transfer_params` from inside the first,
# and a whole template from inside the second.
_SECTIONS = ("vllm_xargs", "chat_template_kwargs", "nvext")
# Without one of these, another prompt or another model would answer.
_CHANGE_THE_ANSWER = (
    *("chat_template", "chat_template_kwargs", "lora_path", "lora", "session_params"),
    *("mm_processor_kwargs", "media_io_kwargs", "custom_logit_processor", "logits_processors"),
    *("kv_transfer_params", "ec_transfer_params", "bootstrap_host", "bootstrap_port"),
)
# vLLM takes tensors as parts of a message too, and knows such a part by its type or by its key.
_EMBEDDING_PARTS = ("prompt_embeds", "image_embeds", "audio_embeds", "video_embeds")
_MAX_LOGGED = 100


class AllowedFields:
    """`more` are the operator's: a field, or a key of one, as in `vllm_xargs.my_option`."""

    def __init__(self, more: Iterable[str]) -> None:
        names = list(more) if isinstance(more, Iterable) and not isinstance(more, str) else [None]
        if not all(isinstance(name, str) for name in names):
            raise UsageError(f"allow must be a list of fields, such as ['priority'], not {more!r}")
        self._allowed = _ALLOWED.union(names)
        self._logged: set[str] = set()

    def admit(self, body: bytes) -> tuple[bytes, dict[str, Any]]:
        """The body to relay, and what the agent sent.

        What cannot be read here is refused too: the engine's parser might find ids in it.
        """
        request = parse_object(body)
        if field := prompt_ids_field(request) or _embedding_part(request):
            raise Refusal(400, f"This gateway takes prompts only as text; leave out `{field}`")
        unwanted = list(self._not_allowed(request))
        if not unwanted:
            return body, request
        kept = json.loads(body)  # this parser keeps integers of any size, which a schema may have
        for place in unwanted:
            value = (kept[place[0]] if len(place) > 1 else kept).pop(place[-1])
            name = ".".join(place)
            if place[0] in _CHANGE_THE_ANSWER and (value or (len(place) > 1 and value is not None)):
                raise Refusal(
                    400,
                    f"This gateway relays no order to the engine. Leave out `{name:.100}`, "
                    "or start the gateway with --allow for it",
                )
            self._log_once(name[:100])
        return json.dumps(kept, separators=(",", ":")).encode(), request

    def _not_allowed(self, request: dict[str, Any]) -> Iterator[tuple[str, ...]]:
        for name, value in request.items():
            if name in self._allowed and "." not in name:
                continue
            if name in _SECTIONS and isinstance(value, dict):
                yield from ((name, key) for key in value if f"{name}.{key}" not in self._allowed)
            else:
                yield (name,)

    def _log_once(self, name: str) -> None:
        if name not in self._logged and len(self._logged) < _MAX_LOGGED:
            self._logged.add(name)
            logger.warning("The field %r is left out of requests. --allow would relay it", name)


def _embedding_part(request: dict[str, Any]) -> str | None:
    for item in _objects_in(request, "messages", "input"):
        for part in _objects_in(item, "content", "output"):
            for name in _EMBEDDING_PARTS:
                if name in part or part.get("type") == name:
                    return name
    return None


def _objects_in(fields: dict[str, Any], *names: str) -> list[dict[str, Any]]:
    lists = (value for name in names if isinstance(value := fields.get(name), list))
    return [entry for value in lists for entry in value if isinstance(entry, dict)]
