"""llama.cpp's native `/completion`."""

from typing import Any

from msgspec import Struct
from msgspec.json import Decoder

from ..._core.deltas import JSON_EVENT, Count, Delta, End, Event, Snapshot, Step, TokenLogprob
from ..._core.json import decode
from ..._core.record import TokenId
from .base import BuiltinDialect, Index, IndexCheck, RequestShape, Size, identity
from .choices.wire import Timings
from .errors import server_error
from .routing import RoutingFacts, name, number


class _WireEvent(Struct, gc=False):
    index: Index | None = None
    content: str | None = None
    tokens: list[TokenId] | None = None
    completion_probabilities: list[TokenLogprob] | None = None
    stop: bool | None = None
    stop_type: str | None = None
    stopping_word: Any = None
    truncated: Any = None
    tokens_predicted: Size | None = None
    tokens_evaluated: Size | None = None
    tokens_cached: Any = None
    model: Any = None
    timings: Timings | None = None
    prompt_progress: Any = None
    error: Any = None


_EVENT = Decoder(_WireEvent)


class LlamaCppCompletion(BuiltinDialect):
    name = "llamacpp.completion"
    paths = ("/completion", "/infill")
    request = RequestShape(prompt=("prompt",), prompt_ids=("prompt",))

    def __init__(self) -> None:
        self._running: set[int] = set()
        self._stopped: set[int] = set()
        self._indexes = IndexCheck()

    @staticmethod
    def recognises(payload: dict[str, Any]) -> bool:
        tells = payload.keys() & {"id_slot", "tokens_predicted", "stop"}
        return "content" in payload and bool(tells)

    @staticmethod
    def routing_facts(payload: dict[str, Any]) -> RoutingFacts:
        ends, count = payload.get("stop") is True, number(payload.get("tokens_predicted"))
        sampled = not ends and "prompt_progress" not in payload
        choices = (number(payload.get("index")) or 0,)
        return RoutingFacts(
            trait=number(payload.get("tokens_evaluated")),
            choices=choices,
            finished=choices if ends else (),
            opens="surely" if sampled and count == 1 else None,
            ends=ends,
            content=sampled or ends,
            position=count if sampled else None,
        )

    def read(self, event: Event) -> list[Delta]:
        wire = decode(_EVENT, event.data)
        if wire.error:
            return [Snapshot("error", server_error(wire.error))]
        if wire.stop is None and wire.content is None:
            return []
        index = wire.index or 0
        opening = [] if self._running or self._stopped else identity(engine="llamacpp")
        opening += self._indexes.check(wire.index, tokens=bool(wire.tokens))
        if index not in self._stopped:
            self._running.add(index)
        if wire.prompt_progress is not None:
            return opening  # these hold a dummy token, and a count left over from the last request
        # `tokens` is empty, not absent, when ids were not asked for.
        step = Step(index, wire.content, None, wire.tokens or None, wire.completion_probabilities)
        count = Count(index, wire.tokens_predicted, wire.tokens_evaluated, final=bool(wire.stop))
        if not wire.stop:
            return [*opening, step, count]
        self._running.discard(index)
        self._stopped.add(index)
        # An unstreamed array has one stopped item for each choice, so only its end ends it.
        ending = [] if event.event == JSON_EVENT else self.close()
        return [*opening, step, *_finish(wire), count, *ending]

    def close(self) -> list[Delta]:
        all_stopped = not self._running and max(self._stopped, default=0) + 1 == len(self._stopped)
        return [End()] if all_stopped else []


def _kept_every_token(wire: _WireEvent) -> bool:
    """`truncated` only says that the context was full. By default the reply then simply ends.

    With `--context-shift` it drops earlier tokens to go on, which shows in its cache: that
    otherwise holds the prompt and all of the reply but its last token (b9222).
    """
    if wire.tokens_evaluated is None or wire.tokens_predicted is None:
        return False
    cached = wire.tokens_cached
    return type(cached) is int and cached >= wire.tokens_evaluated + wire.tokens_predicted - 1


def _finish(wire: _WireEvent) -> list[Delta]:
    deltas = identity(model=wire.model)
    if wire.stop_type is not None:
        deltas.append(Snapshot("finish_reason", wire.stop_type, wire.index or 0))
    if stop := name(wire.stopping_word):
        deltas.append(Snapshot("stop_string", stop, wire.index or 0))
    if wire.truncated is True and not _kept_every_token(wire):
        deltas.append(Snapshot("context_cut", True, wire.index or 0))
    if wire.timings is not None and wire.timings.draft_n > 0:
        # It has no logprob for a token from a speculative round, and writes 0.0.
        deltas.append(Snapshot("zero_means_unknown", True))
    return deltas
