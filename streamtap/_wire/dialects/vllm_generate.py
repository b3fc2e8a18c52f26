"""vLLM's `/inference/v1/generate`: token ids in, token ids out."""

from typing import Any

from msgspec import Struct
from msgspec.json import Decoder

from ..._core.deltas import Delta, Step, TokenLogprob
from ..._core.json import as_text
from ..._core.record import Alternative, TokenId
from .base import RequestShape
from .choices.reader import ChoicesDialect, choices_in
from .choices.runs import RunTypes
from .choices.tool_calls import ToolCallRouter, WireToolCall
from .choices.wire import Chunk, WireChoice
from .ordinary import narrowed


class _Candidate(Struct, gc=False):
    # Since vLLM 0.32 an integer `token_id`; before that, and in text mode, a `token` string.
    token_id: TokenId | None = None
    token: str | None = None
    logprob: float | None = None


class _Entry(_Candidate, gc=False):
    top_logprobs: list[_Candidate] | None = None


class _Logprobs(Struct, gc=False):
    content: list[_Entry] | None = None


class _Message(Struct):
    content: Any = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[WireToolCall] | None = None


class _Choice(WireChoice, gc=False):
    logprobs: _Logprobs | None = None
    text: str | None = None  # with `output_mode: "text"`
    message: _Message | None = None  # with `output_mode: "derender"`
    delta: _Message | None = None  # the same, streamed


class VLLMGenerate(ChoicesDialect[_Choice]):
    name = "vllm.generate"
    paths = ("/inference/v1/generate",)
    request = RequestShape(
        prompt=("token_ids",), prompt_ids=("token_ids",), settings=("sampling_params",)
    )
    engine = "vllm"
    decoder = Decoder(Chunk[_Choice])
    ordinary = RunTypes(narrowed(_Choice, keep=["index", "token_ids", "text", "logprobs"]))

    def __init__(self) -> None:
        super().__init__()
        self._routers: dict[int, ToolCallRouter] = {}

    @staticmethod
    def recognises(payload: dict[str, Any]) -> bool:
        if "choices" not in payload:
            return False
        if "output_mode" in payload or str(payload.get("request_id")).startswith("generate-tokens"):
            return True
        return any(map(_has_only_ids, choices_in(payload)))

    def read_content(self, choice: _Choice, index: int) -> list[Delta]:
        content = choice.logprobs.content if choice.logprobs else None
        logprobs = None if content is None else [_neutral(entry) for entry in content]
        if (message := choice.delta or choice.message) is None:
            return [Step(index, choice.text, None, choice.token_ids, logprobs)]
        reasoning = message.reasoning or message.reasoning_content
        step = Step(index, as_text(message.content), reasoning, choice.token_ids, logprobs)
        router, whole = self._routers.setdefault(index, ToolCallRouter(index)), choice.delta is None
        return [step, *(router.route(call, whole=whole) for call in message.tool_calls or ())]


def _neutral(entry: _Entry) -> TokenLogprob:
    top = tuple(Alternative(c.token, c.logprob, c.token_id) for c in entry.top_logprobs or ())
    return TokenLogprob(entry.token, entry.logprob, entry.token_id, top)


def _has_only_ids(choice: dict[str, Any]) -> bool:
    return "token_ids" in choice and choice.keys().isdisjoint(("delta", "message", "text"))
