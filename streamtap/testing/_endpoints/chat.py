"""Chat Completions, as vLLM 0.33 writes it."""

from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import Struct

from ..._core.errors import UsageError
from .._sampling import StubChoice, StubPart, StubStep, StubToken
from .._script import spell_arguments
from .._template import StubTurn
from . import base
from .base import Json


class _Function(Struct):
    name: str
    arguments: str | Json = ""


class _Tool(Struct):
    """A tool on offer, or a call to one."""

    function: _Function


class _Message(Struct):
    role: str
    content: str | list[base.TextPart] | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_Tool] | None = None

    def turn(self) -> StubTurn:
        functions = [call.function for call in self.tool_calls or ()]
        calls = [(function.name, spell_arguments(function.arguments)) for function in functions]
        reasoning = self.reasoning or self.reasoning_content or ""
        return StubTurn(self.role, base.text_of(self.content), reasoning, calls)


class _Request(Struct):
    messages: list[_Message]
    model: str | None = None
    request_id: str | None = None
    tools: list[_Tool] | None = None
    tool_choice: Any = None
    n: base.ChoiceCount | None = None
    seed: int | None = None
    max_tokens: base.Positive | None = None
    max_completion_tokens: base.Positive | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: Json | None = None
    include_reasoning: bool = True
    stream: bool | None = None
    stream_options: base.StreamOptions | None = None
    logprobs: bool | None = None
    top_logprobs: base.TopCount | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None
    return_weight_versions: bool | None = None
    kv_transfer_params: base.Transfer | None = None


class Chat(base.Endpoint):
    def __init__(self, body: object, serial: str) -> None:
        self._request = request = base.parse(body, _Request)
        if request.top_logprobs and not request.logprobs:
            raise UsageError("`top_logprobs` needs `logprobs: true`")
        self._serial = request.request_id or serial
        self._announced: set[StubPart] = set()
        self.streamed = bool(request.stream)
        self._final_count, self._running_count = base.stream_options(
            request.stream_options, self.streamed
        )
        self.limit = request.max_completion_tokens or request.max_tokens
        self.choices = request.n or 1
        self.seed = request.seed
        self.thinks = request.reasoning_effort not in (None, "none") or bool(
            (request.chat_template_kwargs or {}).get("enable_thinking")
        )
        turns = [message.turn() for message in request.messages]
        tools = [tool.function.name for tool in request.tools or ()]
        self._converse(turns, tools, request.tool_choice, request.kv_transfer_params)

    def opening(self, samples: list[StubChoice]) -> Iterator[bytes]:
        for sample in samples:
            delta = {"role": "assistant", "content": ""}
            choice = {"index": sample.index, "delta": delta, "logprobs": None}
            yield self._chunk(choice, 0, prompt_token_ids=self._prompt_if_asked())

    def step(self, sample: StubChoice, step: StubStep) -> Iterator[bytes]:
        delta, token_data = self._delta(sample, step), self._token_data(step.tokens)
        ending = self._ending(sample) if step is sample.steps[-1] else {}
        if delta or ending or any(token_data.values()):
            choice = {"index": sample.index, "delta": delta, **token_data, **ending}
            yield self._chunk(choice, step.sampled)

    def closing(self, samples: list[StubChoice]) -> Iterator[bytes]:
        if self._final_count:
            head = self._head("chat.completion.chunk")
            yield base.data_event({**head, "choices": [], **self._totals(samples)})
        yield base.DONE

    def whole(self, samples: list[StubChoice]) -> Json:
        choices = [
            {
                "index": sample.index,
                "message": self._message(sample),
                **self._token_data(sample.tokens),
                **self._ending(sample),
            }
            for sample in samples
        ]
        return {
            **self._head("chat.completion"),
            "choices": choices,
            **self._totals(samples),
            "prompt_token_ids": self._prompt_if_asked(),
        }

    def _head(self, kind: str) -> Json:
        return {
            "id": f"chatcmpl-{self._serial}",
            "object": kind,
            "created": base.CREATED,
            "model": self._request.model or "stub",
        }

    def _chunk(self, choice: Json, sampled: int, **more: Any) -> bytes:
        choice.setdefault("finish_reason", None)
        if self._running_count:
            more["usage"] = base.usage(self.prompt, sampled)
        return base.data_event({**self._head("chat.completion.chunk"), "choices": [choice], **more})

    def _totals(self, samples: list[StubChoice]) -> Json:
        usage = base.usage(self.prompt, sum(sample.count for sample in samples))
        return {"usage": usage, "system_fingerprint": "vllm-stub"}

    def _prompt_if_asked(self) -> list[int] | None:
        return self.prompt if self._request.return_token_ids else None

    def _delta(self, sample: StubChoice, step: StubStep) -> Json:
        if step.part is None:
            return {}
        if step.part.kind == "text":
            return {"content": step.text}
        if step.part.kind == "reasoning":
            return {"reasoning": step.text} if self._request.include_reasoning else {}
        index = sample.parts("call").index(step.part)
        if step.part in self._announced:
            return {"tool_calls": [{"index": index, "function": {"arguments": step.text}}]}
        self._announced.add(step.part)
        return {"tool_calls": [{"index": index, **self._call(sample, index, step.part.name, "")}]}

    def _call(self, sample: StubChoice, index: int, name: str, arguments: str) -> Json:
        return {
            "id": f"chatcmpl-tool-{self._serial}-{sample.index}-{index}",
            "type": "function",
            "function": {"name": name, "arguments": arguments},
        }

    def _message(self, sample: StubChoice) -> Json:
        text = "".join(part.text for part in sample.parts("text"))
        message: Json = {"role": "assistant", "content": text or None}
        if self._request.include_reasoning and (thoughts := sample.parts("reasoning")):
            message["reasoning"] = "".join(part.text for part in thoughts)
        if calls := sample.parts("call"):
            message["tool_calls"] = [
                self._call(sample, index, call.name, call.text) for index, call in enumerate(calls)
            ]
        return message

    def _token_data(self, tokens: Sequence[StubToken]) -> Json:
        data: Json = {"logprobs": None}
        if not self._request.include_reasoning:
            return data  # vLLM then hides every token, not only those of the reasoning
        if self._request.logprobs:
            data["logprobs"] = {"content": [self._logprob(token) for token in tokens]}
        if self._request.return_token_ids:
            data["token_ids"] = [token.id for token in tokens]
        return data

    def _logprob(self, token: StubToken) -> Json:
        top = token.top(self._request.top_logprobs or 0)
        return {**self._entry(token), "top_logprobs": [self._entry(other) for other in top]}

    def _entry(self, token: StubToken) -> Json:
        as_id = self._request.return_tokens_as_token_ids
        label = f"token_id:{token.id}" if as_id else token.piece.decode(errors="ignore")
        return {"token": label, "logprob": token.logprob, "bytes": list(token.piece)}

    def _ending(self, sample: StubChoice) -> Json:
        called = sample.finish_reason == "stop" and sample.parts("call")
        reason = "tool_calls" if called else sample.finish_reason
        spans = {"weight_versions": sample.spans()} if self._request.return_weight_versions else {}
        return {"finish_reason": reason, "stop_reason": None, **spans}
