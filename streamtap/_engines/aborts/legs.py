"""The legs of a reply so far: the request that continues them, and their share of the counts."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from zlib import crc32

from ..._core.json import Unreadable, loads
from ..endpoints import root_of
from ..needs import Json, Steps
from ..plan import Plan
from ..prompt_ids import with_prompt_ids
from ..texts import texts_of
from .reading import ChatPayload
from .seam import Inexact, Seam, Speech

# An engine applies these to the tokens of one request, so the next leg would start them afresh.
_FOR_ONE_REQUEST = (
    *("presence_penalty", "frequency_penalty", "bad_words", "repetition_detection"),
    *("structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar"),
    *("regex", "ebnf", "stop_regex", "thinking_token_budget", "custom_params", "use_beam_search"),
    *("echo", "prompt_logprobs", "return_routed_experts", "return_sampling_mask"),
    "truncate_prompt_tokens",
)
_SGLANG_FLAGS = ("return_output_ids_in_sglext", "return_meta_info")


@dataclass
class Legs:
    """Those that were aborted. The one that is running is not among them."""

    plan: Plan
    prompt: list[int] = field(default_factory=list)
    ids: list[int] = field(default_factory=list)
    spans: list[Json] | None = field(default_factory=list)
    """`None` if some leg came with no weight versions."""
    first: ChatPayload | None = None
    first_usage: Json = field(default_factory=dict)
    seam: Seam | None = None

    @property
    def next_prompt(self) -> list[int]:
        return self.prompt + self.ids

    @cached_property
    def request(self) -> Json:
        """That of the first leg."""
        try:
            request = self.plan.fields or loads(self.plan.original)
        except Unreadable:
            return {}
        return request if isinstance(request, dict) else {}

    @property
    def engine(self) -> str:
        """By the flags that it was sent. Others than these two send no prompt ids in Chat."""
        return "sglang" if any(map(self.request.get, _SGLANG_FLAGS)) else "vllm"

    def check_continuable(self) -> None:
        request = self.request
        if not isinstance(messages := request.get("messages"), list):
            raise Inexact("it is not a Chat reply")
        if request.get("n") not in (None, 1):
            raise Inexact("it has several choices")
        if any(map(_has_media, messages)):
            raise Inexact("its prompt has media")
        has_grammar = (request.get("response_format") or {}).get("type") not in (None, "text")
        if has_grammar or request.get("tool_choice") not in (None, "auto", "none"):
            raise Inexact("it follows a grammar")
        if name := next((name for name in _FOR_ONE_REQUEST if request.get(name)), None):
            raise Inexact(f"its request sets `{name}`")

    def add(
        self, first: ChatPayload, prompt: list[int], ids: list[int], usage: Json, spans: Any
    ) -> None:
        """Take on an aborted leg. `ids` are those of its tokens that the agent has."""
        if self.first is None:
            self.first, self.prompt, self.first_usage = first, prompt, usage
        self.spans = self.spans_with(spans, len(ids))
        self.ids = self.ids + ids

    def text_with(self, ids: list[int]) -> Steps[str]:
        """The text of the ids so far and then of `ids`, special tokens included."""
        root, model = root_of(self.plan.path), self.request.get("model")
        texts = yield from texts_of([self.ids + ids], self.engine, root, model)
        if texts is None:
            raise Inexact("the engine does not detokenise")
        return texts[0]

    def next_request(self, speech: Speech, *, flushed: bool) -> Steps[Json]:
        request, count = dict(self.request), len(self.ids)
        self.seam = Seam.after(speech, (yield from self.text_with([])), request, flushed=flushed)
        for name in ("max_tokens", "max_completion_tokens"):
            if type(limit := request.get(name)) is int:
                if limit <= count:
                    raise Inexact("it had reached its limit")
                request[name] = limit - count
        if type(least := request.get("min_tokens")) is int:
            request["min_tokens"] = max(least - count, 0)
        if request.get("seed") is not None:
            # The same seed would draw the next tokens with the numbers that drew the first.
            request["seed"] = crc32(f"{request['seed']} {count}".encode())
        if speech.has_reasoned and speech.channel == "content":
            # The prompt is given as ids, so only the reasoning parser reads this. It would start
            # inside a thought: always on SGLang, and on vLLM unless `</think>` is one token.
            options = request.get("chat_template_kwargs") or {}
            off = {"enable_thinking": False, "thinking": False}
            request["chat_template_kwargs"] = options | off
        return with_prompt_ids(request, self.engine, self.next_prompt)

    def spans_with(self, spans: Any, count: int | None = None) -> list[Json] | None:
        """The spans so far, and then a leg's own, for its first `count` tokens or for all."""
        if self.spans is None or not isinstance(spans, list):
            return None
        joined, before = [dict(span) for span in self.spans], len(self.ids)
        for span in spans:
            start = before + span["start"]
            end = before + (span["end"] if count is None else min(span["end"], count))
            if start >= end:
                continue
            if joined and (joined[-1]["version"], joined[-1]["end"]) == (span["version"], start):
                joined[-1]["end"] = end
            else:
                joined.append(span | {"start": start, "end": end})
        return joined

    def as_one_reply(self, payload: Json, own_id: str | None) -> None:
        """Rewrite what the running leg sent, as if there had been only one.

        Each count is the engine's own, moved by a known amount, so it is still a witness.
        """
        assert self.first is not None
        if payload.get("id") == own_id:  # a stranger's event keeps its id, and so still shows
            payload["id"], payload["created"] = self.first.id, self.first.created
        if usage := payload.get("usage"):
            usage["prompt_tokens"] -= len(self.ids)
            usage["completion_tokens"] += len(self.ids)
            # The first leg's prompt is the reply's. No leg can count another's reasoning.
            usage["prompt_tokens_details"] = self.first_usage.get("prompt_tokens_details")
            usage.pop("completion_tokens_details", None)
            usage.pop("reasoning_tokens", None)
        for choice in payload.get("choices") or ():
            if choice.get("weight_versions") is not None:
                choice["weight_versions"] = self.spans_with(choice["weight_versions"])
        sglext = payload.get("sglext") or {}
        if sglext.get("input_ids"):
            sglext["input_ids"] = self.prompt
        if sglext.get("output_ids"):
            sglext["output_ids"] = [self.ids + sglext["output_ids"][0]]


def _has_media(message: Json) -> bool:
    parts = message.get("content")
    return isinstance(parts, list) and any(part.get("type") != "text" for part in parts)
