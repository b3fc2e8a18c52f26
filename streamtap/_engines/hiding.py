"""Takes out of a reply what the caller did not ask for.

A client that never asked for usage reads `chunk.choices[0]` of every chunk, and a reply with its
ids and logprobs can be a hundred times the size. So each flag that `ask` added is undone here.
"""

from typing import Any, NamedTuple

from .._wire.long_prompts import set_prompt_aside
from .endpoints import CHAT, COMPLETIONS, LLAMACPP_COMPLETION, OLLAMA, RESPONSES
from .needs import Json
from .relay import ReplyFilter, StreamFilter, WholeFilter, data_span, edited


class _Brings(NamedTuple):
    """The fields that a flag adds: to an event, to each choice, and inside one of the event's."""

    event: tuple[str, ...] = ()
    choice: tuple[str, ...] = ()
    section: str = ""
    inside: tuple[str, ...] = ()


_SGLANG_LOGPROBS = (
    *("input_token_logprobs", "output_token_logprobs", "output_token_logprobs_length"),
    *("input_top_logprobs", "output_top_logprobs"),
)
_BRINGS = {
    "return_token_ids": _Brings(
        ("prompt_token_ids",), ("token_ids", "prompt_token_ids", "response_token_ids")
    ),
    "return_weight_versions": _Brings(choice=("weight_versions",)),
    "return_meta_info": _Brings(choice=("meta_info",)),
    "return_input_ids_in_sglext": _Brings(section="sglext", inside=("input_ids",)),
    "return_output_ids_in_sglext": _Brings(section="sglext", inside=("output_ids",)),
    "return_logprob": _Brings(section="meta_info", inside=_SGLANG_LOGPROBS),
    "return_prompt_token_ids": _Brings(("prompt_token_ids",), ("prompt_token_ids",)),
    "n_probs": _Brings(("completion_probabilities",)),
    **{
        name: _Brings(section="nvext", inside=(name,))
        for name in (
            "completion_token_ids",
            "prompt_token_ids",
            "engine_data",
            "detailed_finish_reason",
        )
    },
}
_PROMPT_FLAGS = ("return_token_ids", "return_prompt_token_ids", "return_input_ids_in_sglext")
_RESPONSES_LOGPROBS = "message.output_text.logprobs"


class Hider:
    """Undoes the flags named in `added`, for one request."""

    def __init__(self, engine: str, endpoint: str, request: Json, added: frozenset[str]) -> None:
        self._endpoint = endpoint
        self._added = added
        self._streamed = bool(request.get("stream"))
        brought = [_BRINGS[name] for name in added if name in _BRINGS]
        self._event_fields = [name for brings in brought for name in brings.event]
        self._choice_fields = [name for brings in brought for name in brings.choice]
        if endpoint not in (CHAT, COMPLETIONS):
            self._choice_fields = []  # the ids are all that vLLM's generate has to say
        self._sections = [(brings.section, brings.inside) for brings in brought if brings.section]
        self._logprobs = bool(added & {"logprobs", "top_logprobs"}) or (
            "n_probs" in added and not request.get("logprobs")
        )
        if request.get("n_probs") and engine == "llamacpp":  # its own way to ask for them
            self._logprobs = False
        if self._logprobs and request.get("echo") and request.get("prompt_logprobs") is None:
            self._choice_fields.append("prompt_logprobs")
        if endpoint == OLLAMA and self._logprobs:
            self._event_fields.append("logprobs")
        self._usage = "include_usage" in added
        # llama.cpp ends a text completion with the usage, asked for or not.
        if self._usage and (engine, endpoint) != ("llamacpp", COMPLETIONS):
            self._event_fields.append("usage")
        self._reasoning = "include_reasoning" in added
        # vLLM sends a chunk for a token that has no text only if it was asked for the ids.
        self._drops_silent = engine == "vllm" and ("return_token_ids" in added or self._reasoning)
        self._timings = "timings_per_token" in added
        self._hides_trailer = self._usage or "return_output_ids_in_sglext" in added
        # SGLang has several flags for the prompt's ids, and the caller may have set one itself.
        asked = any(request.get(flag) for flag in _PROMPT_FLAGS)
        self._hides_prompt = not asked and not added.isdisjoint(_PROMPT_FLAGS)
        self._finishes = False
        self._held = b""

    def filter(self, status: int, content_type: str) -> ReplyFilter | None:
        if status != 200:
            return None
        if "event-stream" in content_type:
            return StreamFilter(self._rewrite_event, release=self._release)
        if "ndjson" in content_type:
            return StreamFilter(self._rewrite_line, lines=True)
        if self._streamed and "json" not in content_type:
            # It was relayed by a proxy that lost the type.
            return StreamFilter(self._rewrite_event, release=self._release)
        return WholeFilter(lambda body: self._edited(body) or body)

    def _rewrite_event(self, event: bytes) -> bytes:
        """An event with a finish reason waits for the next one that the caller is to get.

        A caller that never asked for usage may stop reading at the finish reason. By then the
        count and SGLang's ids, which come right after it, must have reached the record.
        """
        start, end = data_span(event)
        self._finishes = False
        data = self._edited(event[start:end])
        if data is None:
            return b""
        event = event[:start] + data + event[end:]
        if self._finishes and self._hides_trailer:
            event, self._held = self._held, event
            return event
        return self._release() + event if self._held else event

    def _edited(self, data: bytes) -> bytes | None:
        return edited(set_prompt_aside(data)[0] if self._hides_prompt else data, self._edit)

    def _release(self) -> bytes:
        held, self._held = self._held, b""
        return held

    def _rewrite_line(self, line: bytes) -> bytes:
        text = line.rstrip()
        return (edited(text, self._edit) or text) + line[len(text) :]

    def _edit(self, event: Json) -> bool:
        """Returns whether anything is left that the caller would have been sent."""
        if self._endpoint == RESPONSES:
            self._edit_response(event.get("response") or event)
            return True
        choices = event.get("choices")
        carried = not choices and self._carries_hidden(event)
        for name in self._event_fields:
            event.pop(name, None)
        for section, names in self._sections:
            _remove_inside(event, section, names)
        if self._endpoint == LLAMACPP_COMPLETION:
            # A stream has each token's id in any case.
            if "return_tokens" in self._added and not self._streamed and "tokens" in event:
                event["tokens"] = []
            return True
        if not choices or type(choices) is not list:
            return not carried or any(event.get(name) for name in _WORTH_AN_EVENT)
        speaks = [self._edit_choice(choice) for choice in choices if type(choice) is dict]
        if self._timings and not self._finishes:
            event.pop("timings", None)
        return any(speaks) or any(event.get(name) for name in _WORTH_AN_EVENT)

    def _carries_hidden(self, event: Json) -> bool:
        if self._usage and event.get("usage") and "choices" in event:
            del event["usage"]
            return True
        return any(event.get(section) for section, _ in self._sections if section != "meta_info")

    def _edit_choice(self, choice: Json) -> bool:
        if choice.get("finish_reason"):
            self._finishes = True
        for name in self._choice_fields:
            choice.pop(name, None)
        if self._logprobs and "logprobs" in choice:
            choice["logprobs"] = None
        if self._reasoning:
            for name in ("delta", "message"):
                _remove_inside(choice, name, ("reasoning", "reasoning_content"), keep_empty=True)
        return not (
            self._drops_silent
            and choice.get("delta") == {}
            and not (choice.get("finish_reason") or choice.get("logprobs"))
            and not choice.get("token_ids")
        )

    def _edit_response(self, response: Any) -> None:
        if type(response) is not dict:
            return
        if "enable_response_messages" in self._added:
            response.pop("input_messages", None)
            response.pop("output_messages", None)
        if _RESPONSES_LOGPROBS in self._added:
            for item in response.get("output") or ():
                for part in item.get("content") or ():
                    if part.get("logprobs"):
                        part["logprobs"] = []


_WORTH_AN_EVENT = ("error", "usage", "sglext", "nvext", "prompt_token_ids")


def _remove_inside(
    fields: Json, section: str, names: tuple[str, ...], *, keep_empty: bool = False
) -> None:
    inner = fields.get(section)
    if type(inner) is dict:
        for name in names:
            inner.pop(name, None)
        if not keep_empty and all(value is None for value in inner.values()):
            del fields[section]
