"""OpenAI's older Completions: text in, text out."""

from typing import Any

from msgspec.json import Decoder

from ..._core.deltas import Delta, Snapshot, Step
from .base import RequestShape
from .choices.reader import ChoicesDialect, choices_in
from .choices.runs import RunTypes
from .choices.wire import Chunk, WireChoice, WireLogprobs, entries
from .ordinary import narrowed


class _Choice(WireChoice, gc=False):
    text: str | None = None
    logprobs: WireLogprobs | None = None


_ORDINARY_CHOICE = narrowed(
    _Choice,
    keep=["index", "token_ids", "text"],
    logprobs=narrowed(
        WireLogprobs,
        keep=["content", "token_logprobs", "tokens"],
        top_logprobs=list[dict[str, float | None] | None] | None,
    )
    | None,
)


class OpenAICompletions(ChoicesDialect[_Choice]):
    name = "openai.completions"
    paths = ("/completions",)
    request = RequestShape(prompt=("prompt",), prompt_ids=("prompt",))
    decoder = Decoder(Chunk[_Choice])
    ordinary = RunTypes(_ORDINARY_CHOICE)

    def __init__(self) -> None:
        super().__init__()
        self._scored: set[int] = set()  # choices that have had a logprob

    @staticmethod
    def recognises(payload: dict[str, Any]) -> bool:
        if any("text" in choice for choice in choices_in(payload)):
            return True
        return "choices" in payload and payload.get("object") == "text_completion"

    def read_content(self, choice: _Choice, index: int) -> list[Delta]:
        logprobs = None if choice.logprobs is None else entries(choice.logprobs)
        deltas: list[Delta] = [Step(index, choice.text, None, choice.token_ids, logprobs)]
        if logprobs and index not in self._scored:
            self._scored.add(index)
            # With `echo` the logprobs begin with the prompt's, whose first token has none.
            if logprobs[0].logprob is None and choice.logprobs and choice.logprobs.token_logprobs:
                deltas.append(Snapshot("may_echo_prompt", True, index))
        return deltas
