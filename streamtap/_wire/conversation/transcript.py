"""A conversation with its dialect taken off."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Input(NamedTuple):
    """Something that the model was told: a message, a tool's result, an image."""

    role: str
    content: Any
    """Text, or the wire's own JSON for anything else."""


class Invocation(NamedTuple):
    id: str
    name: str
    arguments: Any
    """The string, or the parsed value in a dialect that sends one."""


@dataclass(slots=True)
class ModelTurn:
    """All that the model said between two inputs, however many items a dialect makes of it."""

    text: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[Invocation] = field(default_factory=list)
    end: int = 0
    """The index of the first request item after this turn."""

    def copy(self) -> "ModelTurn":
        return ModelTurn([*self.text], [*self.reasoning], [*self.calls], self.end)

    def reasoning_and_text(self) -> tuple[str, str]:
        """Servers and clients move reasoning into and out of think tags, so those are undone."""
        reasoning, text = "".join(self.reasoning), "".join(self.text)
        # The opening tag is missing where the template has put it in the prompt.
        thought, closed, answer = text.partition("</think>")
        if closed or text.lstrip().startswith("<think>"):
            return reasoning or thought.lstrip().removeprefix("<think>"), answer
        return reasoning, text


@dataclass(slots=True)
class Transcript:
    items: list[Any]
    """The request's own list of messages."""
    previous_response_id: str | None = None
    instructions: str = ""
    system: list[Any] = field(default_factory=list)
    """The system messages that lead the conversation."""
    tools: list[Any] = field(default_factory=list)
    entries: list[Input | ModelTurn] = field(default_factory=list)
