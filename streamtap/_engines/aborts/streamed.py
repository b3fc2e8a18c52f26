"""One streamed reply, over as many legs as it takes.

An event is given out only once it, or a later one, says something. So the agent never has a token
that a parser is still holding, such as the start of `</think>` or half a character, and after an
abort those tokens are simply drawn again. The finish waits for the end of the stream.
"""

from dataclasses import dataclass, field
from typing import Any

from ..._core.json import dumps, loads
from ..._wire.paths import dialect_at
from ..endpoints import CHAT, COMPLETIONS, MESSAGES, RESPONSES
from ..needs import Json, Steps
from ..plan import Plan
from ..relay import data_span, edited
from .legs import Legs
from .reading import Channel, ChatPayload, is_native_abort, read_chat
from .seam import Inexact, Seam, Speech

_NATIVE_ENDS = (b'"message_delta"', b'"cancelled"', b'"incomplete"')


@dataclass
class _Leg:
    first: ChatPayload | None = None
    with_prompt: ChatPayload | None = None
    ids: list[int] = field(default_factory=list)
    ids_come_last: bool = False
    """As on SGLang. Only an event's logprobs then show how many tokens it holds."""
    count: int = 0
    """How many tokens its events have held."""
    given: int = 0
    """How many of those are in events that were given out."""
    usage: Json = field(default_factory=dict)
    spans: Any = None
    held: list[bytes] = field(default_factory=list)
    unspoken: list[tuple[Channel, str]] = field(default_factory=list)
    """What the held events say."""
    opening: tuple[Channel, str] | None = None
    """The first thing that it said."""
    opening_at: int = 0
    """The place in `held` of the event that said it."""
    has_given: bool = False
    aborted: bool = False
    turned_away: bool = False
    failed: bool = False
    is_odd: bool = False
    """It has an event that is unreadable, or another response's."""

    def prompt(self) -> list[int]:
        return [] if self.with_prompt is None else self.with_prompt.prompt()


class StreamedReply:
    """Takes each event of the engine's, and gives the bytes to record and to serve."""

    def __init__(self, plan: Plan) -> None:
        dialect = dialect_at(plan.path)
        self._endpoint = dialect.name if dialect else None
        self._legs = Legs(plan)
        self._leg = _Leg()
        self._speech = Speech()
        self.must_check = False
        """Call `check` before the next event."""

    @property
    def aborted(self) -> bool:
        return self._leg.aborted

    @property
    def turned_away(self) -> bool:
        """The engine said that it is busy before this leg gave anything, so it can be dropped."""
        return self._leg.turned_away

    @property
    def kept(self) -> int:
        """How many tokens the aborted legs have added."""
        return len(self._legs.ids)

    def feed(self, event: bytes) -> bytes:
        if self._endpoint in (CHAT, COMPLETIONS):
            return self._feed_chat(event)
        if self._endpoint in (MESSAGES, RESPONSES) and any(end in event for end in _NATIVE_ENDS):
            self._leg.aborted |= is_native_abort(event[slice(*data_span(event))])
        self._leg.held.append(event)
        return b"" if self._leg.aborted else self._give()

    def check(self) -> Steps[bytes]:
        """Give what is held, if this leg is shown to go on where the last one stopped."""
        self.must_check = False
        if self._legs.seam is not None and not self._leg.failed:
            yield from self._check_seam(self._legs.seam)
        return self._give()

    def close(self) -> bytes:
        """What is still held, when no more will come of this leg."""
        return self._give()

    def drop_leg(self) -> bool:
        """Forget the running leg, so that it can be asked for again, unless some was given."""
        if self._leg.has_given:
            return False
        self._leg = _Leg()
        return True

    def resume(self) -> Steps[Json | None]:
        """After an abort: the next leg's request, unless it is the same as this one's."""
        leg, legs = self._leg, self._legs
        if self.drop_leg():
            return None
        legs.check_continuable()
        prompt = leg.prompt()
        if leg.first is None or leg.is_odd or not prompt:
            raise Inexact("the engine did not send its prompt's ids")
        if leg.usage.get("completion_tokens") != len(leg.ids):
            raise Inexact("the engine did not send all of its ids")
        if legs.seam is not None:
            yield from self._check_seam(legs.seam)
        legs.add(leg.first, prompt, leg.ids[: leg.given], leg.usage, leg.spans)
        # What SGLang's parsers give up at an abort comes as one more event, before the finish.
        request = yield from legs.next_request(self._speech, flushed=leg.ids_come_last)
        self._leg = _Leg()
        return request

    def _check_seam(self, seam: Seam) -> Steps[None]:
        leg = self._leg
        if leg.prompt() != self._legs.next_prompt:
            raise Inexact("the engine ignores prompt ids (vLLM needs --enable-prompt-token-ids)")
        if leg.opening is not None:
            channel, said = leg.opening
            lost = seam.lost_before(channel, said, (yield from self._legs.text_with(leg.ids)))
            if lost and leg.has_given:
                raise Inexact("the engine's parsers dropped white space")
            if lost:
                leg.held[leg.opening_at] = _with_first(leg.held[leg.opening_at], channel, lost)
                leg.unspoken.insert(0, (channel, lost))
        self._legs.seam = None

    def _feed_chat(self, event: bytes) -> bytes:
        leg, data = self._leg, event[slice(*data_span(event))]
        if not data or data == b"[DONE]":
            leg.held.append(event)
            return self._give_checked() if data and not leg.aborted else b""
        if (payload := read_chat(data)) is None:
            leg.held.append(event)
            leg.is_odd = True
            return b"" if leg.aborted else self._give()
        finishes = self._note(payload, data)
        leg.held.append(event if self._legs.first is None else self._as_one_reply(event))
        if payload.error and not leg.aborted:
            leg.failed = True
            return self._give()
        if leg.aborted or finishes or not leg.unspoken:
            return b""
        if self._legs.seam is not None and leg.with_prompt is None:
            return self._give()  # SGLang's ids come last, so its seam is checked before its finish
        return self._give_checked()

    def _note(self, payload: ChatPayload, data: bytes) -> bool:
        """Returns whether a choice finishes."""
        leg, finishes = self._leg, False
        leg.first = leg.first or payload
        leg.is_odd |= payload.id != leg.first.id
        leg.with_prompt = payload if payload.has_prompt else leg.with_prompt
        leg.usage = payload.usage or leg.usage
        leg.turned_away |= payload.is_busy and not leg.has_given
        leg.aborted |= leg.turned_away
        for choice in payload.choices or ():
            leg.ids += choice.token_ids or ()
            leg.count += choice.count()
            leg.unspoken += choice.speech()
            if choice.finish_reason is not None:
                finishes = True
                leg.aborted |= payload.is_abort
                leg.spans = loads(data)["choices"][0].get("weight_versions")
        if leg.opening is None and leg.unspoken:
            leg.opening, leg.opening_at = leg.unspoken[0], len(leg.held)
        if payload.sglext is not None and payload.sglext.output_ids:
            leg.ids = payload.sglext.output_ids[0]
            leg.ids_come_last = True
        return finishes

    def _give_checked(self) -> bytes:
        self.must_check = self._legs.seam is not None
        return b"" if self.must_check else self._give()

    def _give(self) -> bytes:
        leg = self._leg
        for channel, text in leg.unspoken:
            self._speech.add(channel, text)
        held, leg.held, leg.unspoken, leg.given = leg.held, [], [], leg.count
        leg.has_given |= bool(held)
        return b"".join(held)

    def _as_one_reply(self, event: bytes) -> bytes:
        def edit(payload: Json) -> bool:
            self._legs.as_one_reply(payload, self._leg.first.id if self._leg.first else None)
            payload.pop("prompt_token_ids", None)
            for choice in payload.get("choices") or ():
                (choice.get("delta") or {}).pop("role", None)  # SDKs would join the two
            return True

        start, end = data_span(event)
        return event[:start] + (edited(event[start:end], edit) or b"") + event[end:]


def _with_first(event: bytes, channel: Channel, text: str) -> bytes:
    """The event, with `text` before what it says."""
    start, end = data_span(event)
    payload = loads(event[start:end])
    choices = payload.get("choices") if isinstance(payload, dict) else None
    delta = choices[0].get("delta", {}) if choices else {}
    names = ("content",) if channel == "content" else ("reasoning", "reasoning_content")
    delta.update({name: text + delta[name] for name in names if delta.get(name)})
    return event[:start] + dumps(payload) + event[end:]
