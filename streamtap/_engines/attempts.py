"""The attempts at one steered call, from the one that gives most to the request as it was.

    through Chat, with the parent's ids  ->  through Chat  ->  on its own route  ->  with no flags

An engine may refuse any of these for a reason of its own, so each falls back on the next.
"""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from functools import partial

from .._core.packed import TokenIds
from .._core.record import Record
from .._wire.request import Request
from . import through_chat
from .endpoints import CHAT, COMPLETIONS, LLAMACPP_COMPLETION, MESSAGES, RESPONSES
from .findings import FLAGS_REFUSED, NOT_THROUGH_CHAT, ReplyCheck, if_accepted
from .flags import impose_flags
from .hiding import Hider
from .knowledge import Knowledge
from .needs import Json, Steps
from .plan import Plan
from .prompt_ids import with_prompt_ids
from .relay import ReplyFilter
from .rendering import Renderer, Rendering, llamacpp_prompt
from .settings import capped, limit_of
from .splice import NoSupply
from .supply import TAKES_IDS, has_media, spliced_prompt
from .unstreamed import as_stream, chat_events, unstreamed

MakeFilter = Callable[[int, str], ReplyFilter | None]

_GO_THROUGH_CHAT = {(engine, api) for engine in ("vllm", "sglang") for api in (MESSAGES, RESPONSES)}
_ALWAYS_GIVE_IDS = {(engine, api) for engine in ("vllm", "sglang") for api in (CHAT, COMPLETIONS)}


class Attempts:
    """Plans one call to a known engine.

    Args:
        base: The plan for the request with its settings, and with no flags.
        supply: `supply=`, as the user gave it.
    """

    def __init__(
        self,
        base: Plan,
        endpoint: str,
        engine: str,
        known: Knowledge,
        supply: bool | str,
    ) -> None:
        self._base = base
        self._read = Request.of(base.request)
        self._request: Json = dict(self._read.body or {})
        self._endpoint = endpoint
        self._engine = engine
        self._known = known
        self._supply = supply
        self._model = self._request.get("model")
        self._off_chat: str | None = None
        self._is_capped = False

    def planned(self) -> Steps[tuple[list[Plan], str]]:
        """The attempts that have flags, and what `Record.supply` says of those that have no ids."""
        conversion = yield from self._conversion()
        renderer = Renderer(self._engine, self._endpoint, self._base.path, self._known, conversion)
        ids, reason = yield from self._supplied_ids(renderer, is_converted=conversion is not None)
        if conversion is not None and not renderer.tried and not has_media(self._read):
            yield from renderer.render(self._request, own_route_only=True)
        if self._supply:
            yield from self._fit_limit(renderer, ids)

        check = yield from ReplyCheck.of(self._engine, self._known)
        best, others = (yield from self._on_own_route()), []
        if conversion is not None and not renderer.rejected:  # or the caller is to hear why
            refused = FLAGS_REFUSED.finding("The server took the request only on its own route")
            others = [reviewed(plan, if_accepted(refused)) for plan in best]
            own = renderer.own if renderer.own and renderer.own.by_own_route else None
            best = yield from self._through_chat(conversion, own)
            check = check._replace(rendered_ids=own and own.ids)
        elif (self._engine, self._endpoint) not in _ALWAYS_GIVE_IDS:
            check = check._replace(expects_ids=False)
        supplied = [] if ids is None else [self._with_ids(plan, ids) for plan in best]
        checked = [
            reviewed(p, check._replace(supplied_ids=p.supplied_ids).review) for p in supplied + best
        ]
        return checked + others, reason

    def _conversion(self) -> Steps[through_chat.ChatConversion | None]:
        """How this request becomes one for Chat, if it is to and if it can."""
        if (self._engine, self._endpoint) not in _GO_THROUGH_CHAT:
            return None
        takes_later_system = True
        if through_chat.has_later_system(self._request):
            takes_later_system = yield from self._known.takes_later_system(self._model)
        conversion = through_chat.ChatConversion(self._engine, self._endpoint, takes_later_system)
        try:
            conversion(self._request)
        except through_chat.StaysOffChat as why:
            self._off_chat = f"The request cannot go through Chat, as it has {why}"
            return None
        return conversion

    def _supplied_ids(
        self, renderer: Renderer, *, is_converted: bool
    ) -> Steps[tuple[TokenIds | None, str]]:
        if not self._supply or not (is_converted or (self._engine, self._endpoint) in TAKES_IDS):
            return None, "not_supported"
        try:
            same_text = self._supply == "same_text"
            ids = yield from spliced_prompt(self._read, renderer, same_text=same_text)
        except NoSupply as refusal:
            return None, refusal.args[0]
        return ids, "ids_refused"  # which is what it means to get past the attempts that have them

    def _fit_limit(self, renderer: Renderer, ids: TokenIds | None) -> Steps[None]:
        """`max_tokens` is a cap. Most engines take it for room to reserve, and refuse the call."""
        wanted = limit_of(self._request, self._endpoint)
        if (
            wanted is None
            or (context := (yield from self._known.context_length(self._model))) is None
        ):
            return
        may_not_fit = len(self._base.original) + wanted >= context  # a token has a byte or more
        if may_not_fit and not renderer.tried and not has_media(self._read):
            yield from renderer.render(self._request)
        prompt = max(len(ids or ()), renderer.own.ids.count if renderer.own else 0)
        room = context - prompt - 1  # SGLang keeps one position for itself
        if prompt and 0 < room < wanted:
            self._request, self._is_capped = capped(self._request, self._endpoint, room), True

    def _on_own_route(self) -> Steps[list[Plan]]:
        engine, endpoint, request = self._engine, self._endpoint, self._request
        base = replace(self._base, fields=request if self._is_capped else self._base.fields)
        if self._off_chat is not None:
            base = reviewed(base, if_accepted(NOT_THROUGH_CHAT.finding(self._off_chat)))
        if engine == "llamacpp" and self._llamacpp_renders():
            base.rendered_ids = yield from llamacpp_prompt(endpoint, base.path, request)
        sent = yield from self._as_generated(request, endpoint)

        def serving(added: frozenset[str]) -> MakeFilter:
            hide = Hider(engine, endpoint, sent, added).filter
            return hide if sent is request else partial(_hidden_as_stream, hide, request)

        return list(self._flagged(base, sent, endpoint, serving))

    def _through_chat(
        self, conversion: through_chat.ChatConversion, own: Rendering | None
    ) -> Steps[list[Plan]]:
        chat = conversion(self._request)
        base = replace(self._base, path=f"{self._known.root}/v1/chat/completions")
        if own is not None:
            chat = with_prompt_ids(_with_thinking_switch(chat, own), self._engine, own.ids)
        sent = yield from self._as_generated(chat, CHAT)
        serve = partial(
            through_chat.reply_filter, self._endpoint, self._request, from_whole=sent is not chat
        )
        return list(self._flagged(base, sent, CHAT, lambda added: serve))

    def _as_generated(self, request: Json, endpoint: str) -> Steps[Json]:
        """The request itself, unless its stream would lack tokens that a whole reply has."""
        if endpoint == CHAT and request.get("stream"):
            streams = yield from self._known.streams_tokens(self._engine, self._model)
            return request if streams else unstreamed(request)
        return request

    def _flagged(
        self,
        base: Plan,
        request: Json,
        endpoint: str,
        serving: Callable[[frozenset[str]], MakeFilter],
    ) -> Iterator[Plan]:
        """With the flags, and then with fewer: vLLM's Rust front end refuses the one for spans."""
        # A router may send each model to another server.
        kind = str(self._model), endpoint, bool(request.get("stream")), bool(request.get("tools"))
        took_spans = self._known.recall(("flags", *kind))
        tried = None
        for spans in (True, False) if took_spans is None else (took_spans,):
            fields, added = impose_flags(request, self._engine, endpoint, weight_versions=spans)
            if added == tried:
                continue
            tried = added
            if not added and request is self._request:
                yield base
                continue
            plan = replace(base, fields=fields, make_filter=serving(added))
            yield reviewed(plan, partial(_note_flags, self._known, ("flags", *kind), spans))

    def _with_ids(self, plan: Plan, ids: TokenIds) -> Plan:
        fields = with_prompt_ids(plan.fields or self._request, self._engine, ids)
        return replace(plan, fields=fields, supplied_ids=ids)

    def _llamacpp_renders(self) -> bool:
        if self._endpoint == CHAT:
            return not has_media(self._read)
        return self._endpoint in (COMPLETIONS, LLAMACPP_COMPLETION)


def reviewed(plan: Plan, *reviews: Callable[[Record], Record]) -> Plan:
    return replace(plan, reviews=(*plan.reviews, *reviews))


def _with_thinking_switch(chat: Json, own: Rendering) -> Json:
    """Beside ids, nothing else tells vLLM's reasoning parser whether a thought comes first."""
    if "enable_thinking" not in own.template_options:
        return chat
    switch = {"enable_thinking": own.template_options["enable_thinking"]}
    return {**chat, "chat_template_kwargs": chat.get("chat_template_kwargs", {}) | switch}


def _hidden_as_stream(
    hide: MakeFilter, request: Json, status: int, content_type: str
) -> ReplyFilter | None:
    if (hiding := hide(status, content_type)) is None:
        return None
    options = request.get("stream_options")
    with_usage = isinstance(options, dict) and bool(options.get("include_usage"))
    return as_stream(
        lambda body: chat_events(hiding.feed(body) + hiding.close(), with_usage=with_usage)
    )


def _note_flags(known: Knowledge, kind: Hashable, spans: bool, record: Record) -> Record:
    if record.status == "complete":
        known.remember(kind, spans)
    return record
