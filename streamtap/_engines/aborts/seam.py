"""The place where one leg ends and the next begins.

The next leg's ids are right by construction. Its text is in doubt, as the engine starts new parsers
that have not seen the reply so far. These are the ways in which they would go wrong:

    the ids so far say          and the agent has       so the next leg would
    Sure. <tool_call>{"na       Sure.                   give the call's rest as text
    The end of                  The e                   lose what a stop string's buffer held
    <think>Well                 (reasoning) Well        give the thought's rest as text
    <think>…</think>It          (content) It            give the answer's rest as reasoning

The engine's own detokeniser shows the first two before the leg is asked for. The others show in
the first thing that the leg says.
"""

import re
from dataclasses import dataclass

from ..needs import Json
from .reading import Channel

_TAIL = 24  # characters; enough to tell where in the text the agent has got to
_MARK_STARTS = ("<", "[", "◁")
_UNFINISHED_MARK = re.compile(r"(<[^\s<>]*|\[[A-Z_/]*)$")  # `</thi`, `[TOOL_CA`
_CALL_MARK = re.compile(r"<\|?(tool_call|function|python_tag)|\[TOOL_CALLS\]")


class Inexact(Exception):
    """The message completes "the reply cannot be continued, because ..."."""


@dataclass
class Speech:
    """The end of what the agent has of a reply."""

    channel: Channel | None = None
    tail: str = ""
    has_reasoned: bool = False
    has_called: bool = False

    def add(self, channel: Channel, text: str) -> None:
        self.tail = (self.tail + text if channel == self.channel else text)[-_TAIL:]
        self.channel = channel
        self.has_reasoned |= channel == "reasoning"
        self.has_called |= channel == "tool_calls"


@dataclass(frozen=True)
class Seam:
    channel: Channel | None
    given: str
    """The text of the ids so far, up to the last character that the agent has."""

    @classmethod
    def after(cls, speech: Speech, text: str, request: Json, *, flushed: bool) -> "Seam":
        """`text` is that of the ids so far. `flushed`: the parsers gave up what they held back."""
        if speech.has_called:
            raise Inexact("it had begun a tool call")
        if text.endswith("\ufffd"):
            raise Inexact("it ended inside a character")
        words = speech.tail.rstrip()
        if not (text.rstrip().endswith(words) if words else text.endswith(speech.tail)):
            raise Inexact("a parser or a stop string was holding text back")
        if flushed and (_UNFINISHED_MARK.search(text) or _CALL_MARK.search(text)):
            raise Inexact("it may have begun a tool call or another mark")
        if any(_begins(stop, text) for stop in _stop_strings(request)):
            raise Inexact("it ended in the start of a stop string")
        # A parser keeps white space back until it knows that more text follows.
        end = len(text.rstrip()) + len(speech.tail) - len(words) if words else len(text)
        return cls(speech.channel, text[:end])

    def lost_before(self, channel: Channel, said: str, text: str) -> str:
        """The white space that the next leg left out before `said`, the first thing that it says.

        `text` is that of all the ids, up to or beyond those of `said`.
        """
        if channel == "tool_calls":
            return ""
        rest = text.removeprefix(self.given)
        if not text.startswith(self.given) or said not in rest:
            raise Inexact("the engine's text is not that of its ids")
        if channel == self.channel and not (skipped := rest[: rest.index(said)]).strip():
            return skipped
        # Reasoning may end right at the seam. The parser then takes a mark out, such as `</think>`.
        first = rest.lstrip()[:1]
        took_mark_out = first in _MARK_STARTS and not said.lstrip().startswith(first)
        if (self.channel, channel) == ("reasoning", "content") and took_mark_out:
            return ""
        raise Inexact("the engine's parsers did not take it up where it was")


def _stop_strings(request: Json) -> list[str]:
    stop = request.get("stop")
    return [stop] if isinstance(stop, str) else [s for s in stop or () if isinstance(s, str)]


def _begins(stop: str, text: str) -> bool:
    return any(text.endswith(stop[:length]) for length in range(1, len(stop)))
