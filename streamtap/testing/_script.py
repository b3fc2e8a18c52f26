"""What the stub says: a reply that the user scripted, or one made up from the prompt."""

import json
import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, get_args

from .._core.errors import UsageError
from ._template import StubTurn
from ._tokenizer import ADJECTIVES, NOUNS, VERBS, decode, encode

Fault = Literal["drop", "cut", "crash", "fail", "abort", "stall"]


@dataclass(frozen=True)
class StubReply:
    """One choice for a `StubEngine` to sample.

    Args:
        text: The visible answer.
        reasoning: What comes before it.
        tool_calls: Pairs of a function's name and its arguments, as a mapping or as the string.
        token_ids: The very ids to sample, instead of the three above.
        weight_versions: The label of the weights from each position on, as in `{0: "a", 3: "b"}`.
        fault: What goes wrong when the token at position `fault_at` is due.
            `drop`: it is counted and its text is sent, but its id and logprob are not.
            `cut`: the body ends, with no terminal event.
            `crash`: the app raises `ConnectionAbortedError`, so the server drops the connection.
            `fail`: an error event under HTTP 200, or HTTP 500 if the reply is not streamed.
            `abort`: the reply ends properly, with the finish reason `abort`.
            `stall`: nothing is sent for `stall_seconds`, or until the client leaves.
        fault_at: Counted from 0. Past the end of the reply, it means the last token.
    """

    text: str = ""
    _: KW_ONLY
    reasoning: str = ""
    tool_calls: Sequence[tuple[str, Mapping[str, Any] | str]] = ()
    token_ids: Sequence[int] | None = None
    weight_versions: Mapping[int, str] = field(default_factory=dict)
    fault: Fault | None = None
    fault_at: int = 2
    stall_seconds: float = math.inf

    def __post_init__(self) -> None:
        if self.fault is not None and self.fault not in get_args(Fault):
            raise UsageError(f"{self.fault!r} is not a fault; use {', '.join(get_args(Fault))}")
        if min([self.fault_at, *self.weight_versions]) < 0:
            raise UsageError("a token position cannot be negative")
        if self.token_ids is not None and (self.text or self.reasoning or self.tool_calls):
            raise UsageError("give token_ids, or text, reasoning and tool_calls, but not both")
        if not all(isinstance(call, tuple | list) and len(call) == 2 for call in self.tool_calls):
            raise UsageError("tool_calls takes pairs of a name and its arguments")
        decode(self.token_ids or ())  # so that an unknown id fails here, and not in the server


def token_ids_of(reply: StubReply) -> list[int]:
    if reply.token_ids is not None:
        return list(reply.token_ids)
    calls = [(name, spell_arguments(arguments)) for name, arguments in reply.tool_calls]
    return encode(StubTurn("assistant", reply.text, reply.reasoning, calls).spelled())


def spell_arguments(arguments: Mapping[str, Any] | str) -> str:
    if isinstance(arguments, str):
        return arguments
    return json.dumps(dict(arguments), ensure_ascii=False)


def improvise(seed: str, *, think: bool, tool: str | None) -> StubReply:
    """A short reply that depends on its arguments alone."""
    draw = random.Random(seed).random  # the one method whose output Python never changes

    def pick(words: Sequence[str]) -> str:
        return words[int(draw() * len(words))]

    subject, other = (f"{pick(ADJECTIVES)} {pick(NOUNS)}" for _ in range(2))
    reasoning = f"Let me think about the {subject}." if think else ""
    if tool is not None:
        return StubReply(reasoning=reasoning, tool_calls=[(tool, {"query": f"{subject} {other}"})])
    return StubReply(f"The {subject} {pick(VERBS)} the {other}.", reasoning=reasoning)
