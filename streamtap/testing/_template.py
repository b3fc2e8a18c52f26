"""The chat template. It writes a past reply just as the stub sampled it, so echoes extend."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from .._core.errors import UsageError
from ._tokenizer import ARGUMENTS, CALL, CALL_END, END, ROLES, THINK, THINK_END, encode


@dataclass
class StubTurn:
    """One message, whichever API it came by."""

    role: str
    text: str = ""
    reasoning: str = ""
    calls: list[tuple[str, str]] = field(default_factory=list)
    """Each tool call's name and arguments."""

    def spelled(self) -> str:
        """What follows the role's mark."""
        reasoning = self.reasoning and f"{THINK}{self.reasoning}{THINK_END}"
        calls = (f"{CALL}{name}{ARGUMENTS}{arguments}{CALL_END}" for name, arguments in self.calls)
        return "".join([reasoning, self.text, *calls, END])


def render(turns: Iterable[StubTurn], tools: Sequence[str]) -> list[int]:
    """The prompt for the next reply."""
    preamble = [StubTurn("system", "Tools: " + ", ".join(tools))] if tools else []
    history = "".join(_mark_of(turn.role) + turn.spelled() for turn in [*preamble, *turns])
    return encode(history + ROLES["assistant"])


def _mark_of(role: str) -> str:
    try:
        return ROLES["system" if role == "developer" else role]
    except KeyError:
        raise UsageError(f"{role!r} is not a role; use one of {', '.join(ROLES)}") from None
