"""A conversation with its dialect taken off."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Input(NamedTuple):
    """Something that the model was told: a message, a tool's result, an image."""

    role: str
    content: Any
    """Text, or the wire's own JSON for anything else."""
    layout: tuple[Any, ...] = ()
    """What else a template can see of it, such as the call it answers or a field we do not know."""
    may_be_servers: bool = False
    """The output of a tool that the server may have run itself, in the midst of one reply."""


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
    unknown: list[Any] = field(default_factory=list)
    """Items, parts and fields of other kinds, such as a shell call."""
    encrypted: list[str] = field(default_factory=list)
    """Reasoning that only the server can read."""
    messages: int = 0
    """How many Chat messages it is made of. A template closes each one."""
    start: int = 0
    """The index of the first request item of this turn."""
    end: int = 0
    """The index of the first request item after this turn."""

    def copy(self) -> "ModelTurn":
        return ModelTurn([*self.text], [*self.reasoning], [*self.calls], [*self.unknown])

    def reasoning_and_text(self) -> tuple[str, str]:
        """Servers and clients move reasoning into and out of think tags, so those are undone."""
        reasoning, text = "".join(self.reasoning), "".join(self.text)
        if "<" not in text:  # one character is found many times faster than a word
            return reasoning, text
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
    system_layout: list[Any] = field(default_factory=list)
    tool_options: list[Any] = field(default_factory=list)
    """What the tools have beside a name, a description and a schema."""
    media: list[Any] = field(default_factory=list)
    """The parts that are not text, any of which may be or hold an image, a sound or a file."""
    call_numbers: dict[str, int] = field(default_factory=dict)
    """For each call id, the place of that call in its turn, which renaming ids leaves alone."""

    @property
    def prefill(self) -> ModelTurn | None:
        """A model turn that ends the request, for the model to go on with."""
        last = self.entries[-1] if self.entries else None
        return last if isinstance(last, ModelTurn) else None

    @property
    def turns(self) -> list[ModelTurn]:
        return [entry for entry in self.entries if isinstance(entry, ModelTurn)]

    @property
    def history(self) -> list[Input | ModelTurn]:
        return self.entries[:-1] if self.prefill else self.entries
