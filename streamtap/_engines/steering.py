"""`ask=` and `supply=`: from a caller's request to a plan.

Steering never fails a call that would have worked without it. What it cannot do it leaves out, and
what the engine may refuse has a fallback, down to the request as it was.
"""

import logging
from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import partial

import msgspec

from .._core.deltas import Fault
from .._core.errors import CaptureError, UsageError
from .._core.record import Record
from . import through_chat
from .endpoints import CHAT, COMPLETIONS, LLAMACPP_COMPLETION, endpoint_at, root_of
from .findings import ENGINE_UNKNOWN, FLAGS_REFUSED, RENDER_UNAVAILABLE, STEERING_FAILED
from .flags import ENGINES, impose_flags
from .hiding import Hider
from .items import is_text_only
from .needs import CallFailed, Json, Steps
from .plan import Plan
from .prompt_ids import with_prompt_ids
from .server import Knowledge, Renderer, llamacpp_prompt
from .splice import NoSupply
from .supply import TAKES_IDS, spliced_prompt

logger = logging.getLogger("streamtap")

_MAX_SERVERS = 1024  # a client whose base URL names the rollout has a new root for each one


class Steering:
    """The options of one client or app, and what it has learnt of each server. Thread-safe."""

    def __init__(
        self,
        ask: str | None = None,
        supply: bool | str = False,
        strict: bool = False,
        *,
        sampling: Json | None = None,
    ) -> None:
        if ask not in (None, "auto", *ENGINES):
            raise UsageError(f"ask must be auto or one of {', '.join(ENGINES)}, not {ask!r}")
        if not (isinstance(supply, bool) or supply == "same_text"):
            raise UsageError(f"supply must be True, False or 'same_text', not {supply!r}")
        self._ask = ask or ("auto" if supply else None)  # there are no ids to supply unasked
        self._supply = supply
        self._strict = strict
        self._sampling = sampling
        self._servers: dict[tuple[str, str], Knowledge] = {}
        self._logged: set[str] = set()

    def __bool__(self) -> bool:
        return self._ask is not None or bool(self._sampling)

    def plan(
        self, server: str, path: str, body: bytes, *, labels: Mapping[str, str] | None = None
    ) -> Steps[Plan]:
        """Yields what it needs from its host (see `needs`), and returns what to send."""
        untouched = Plan(path=path, original=body, request=body, strict=self._strict)
        if self._ask is None:
            return untouched
        try:
            plan = yield from self._plan(server, untouched)
        except CallFailed:
            raise
        except Exception as error:
            fault = STEERING_FAILED.fault(f"Steering failed with {type(error).__name__}")
            if self._strict:
                raise CaptureError(fault.finding.message) from error
            logger.error("Steering failed; the request goes as it was", exc_info=error)
            return replace(self._refused(untouched, STEERING_FAILED.code), faults=(fault,))
        for fault in plan.faults:
            self._log_once(fault)
        return plan

    def lost_contact(self, server: str) -> None:
        """A connection to the server failed. It may come back with other flags, so plan anew."""
        self._servers = {key: known for key, known in self._servers.items() if key[0] != server}

    def _plan(self, server: str, untouched: Plan) -> Steps[Plan]:
        path = untouched.path
        try:
            endpoint = endpoint_at(path)
        except UsageError:
            return self._refused(untouched, "not_supported")
        try:
            # msgspec keeps integers of any size, which a tool's schema may have.
            request = msgspec.json.decode(untouched.original, type=Json)
        except (ValueError, RecursionError):
            return self._refused(untouched, "request_unreadable")
        untouched = replace(untouched, request=request)
        known = self._knowledge(server, root_of(path))
        engine = self._ask
        if engine == "auto":
            model = request.get("model")
            yield from known.list_models(root_of(path), needed=known.engine_for(model) is None)
            engine = known.engine_for(model)
        if engine is None:
            fault = ENGINE_UNKNOWN.fault("The server's list of models does not name its engine")
            plan = replace(untouched, faults=(fault,), reviews=(partial(_note_engine, known),))
            return self._refused(plan, ENGINE_UNKNOWN.code)

        plan = _flagged(untouched, request, engine, endpoint, known)
        if engine == "llamacpp" and _llamacpp_renders(endpoint, request):
            plan.rendered_ids = yield from llamacpp_prompt(endpoint, path, request)
        if (engine, endpoint) not in TAKES_IDS:
            return self._refused(plan, "not_supported")
        return (yield from self._with_ids(plan, request, Renderer(engine, endpoint, path, known)))

    def _with_ids(self, plan: Plan, request: Json, renderer: Renderer) -> Steps[Plan]:
        """Adds prompt ids: to continue the parent, to generate through Chat, or both."""
        ids, reason = None, "ids_refused"  # which is what it means to reach the fallback
        if self._supply:
            try:
                same_text = self._supply == "same_text"
                ids = yield from spliced_prompt(request, renderer, same_text=same_text)
            except NoSupply as refusal:
                (reason,) = refusal.args
        if through_chat.can_serve(renderer.endpoint, request):
            if not renderer.tried:
                yield from renderer.render(request)
            plan = _through_chat(plan, request, renderer)
        without_ids = self._refused(plan, reason)
        if ids is None:
            return without_ids
        fields = with_prompt_ids(plan.fields or request, renderer.engine, ids)
        return replace(plan, fields=fields, supplied_ids=ids, fallback=without_ids)

    def _refused(self, plan: Plan, reason: str) -> Plan:
        if not self._supply:
            return plan
        fallback = plan.fallback and self._refused(plan.fallback, reason)
        return replace(plan, refusal=reason, fallback=fallback)

    def _knowledge(self, server: str, root: str) -> Knowledge:
        known = self._servers.get((server, root))
        if known is None and len(self._servers) >= _MAX_SERVERS:
            self._servers.clear()
        known = self._servers[server, root] = known.renewed() if known else Knowledge()
        return known

    def _log_once(self, fault: Fault) -> None:
        if fault.finding.message not in self._logged:
            self._logged.add(fault.finding.message)
            logger.warning("%s", fault.finding.message)


def _flagged(untouched: Plan, request: Json, engine: str, endpoint: str, known: Knowledge) -> Plan:
    """The request with the flags, and with fewer to fall back on.

    The request as it was is always the last resort, however often the flags have worked: one
    option, such as beam search, can make an engine refuse them.
    """
    # A router may send each model to another server.
    model = str(request.get("model"))
    kind = (model, endpoint, bool(request.get("stream")), bool(request.get("tools")))

    def attempt(spans: bool, fallback: Plan) -> Plan:
        fields, added = impose_flags(request, engine, endpoint, weight_versions=spans)
        if not added:
            return untouched
        if fields == fallback.fields:
            return fallback
        return replace(
            untouched,
            fields=fields,
            make_filter=Hider(engine, endpoint, request, added).filter,
            fallback=fallback,
            reviews=(partial(_note_flags, known, kind, spans),),
        )

    refused = FLAGS_REFUSED.finding("The server took the request only without the token flags")
    as_it_was = replace(untouched, if_accepted=refused)
    if kind in known.took_flags:
        return attempt(known.took_flags[kind], as_it_was)
    # vLLM's Rust front end refuses to be asked for weight versions.
    return attempt(True, attempt(False, as_it_was))


def _through_chat(native: Plan, request: Json, renderer: Renderer) -> Plan:
    if renderer.own is None:
        if renderer.rejected:
            return native  # so that the caller hears why, in its own dialect
        if renderer.lacks_route:
            fault = RENDER_UNAVAILABLE.fault(
                "The server has no render route. Start vLLM with --enable-scale-out"
            )
        else:
            fault = RENDER_UNAVAILABLE.fault("The server's render route failed, or was too slow")
        return _with_fault(native, fault)
    chat = through_chat.chat_request(renderer.endpoint, request, renderer.own.template_options)
    fields, _ = impose_flags(chat, "vllm", CHAT, weight_versions=True)
    refused = FLAGS_REFUSED.finding("The server took the request only on its own route, not Chat")
    return replace(
        native,
        path=f"{renderer.root}/v1/chat/completions",
        reviews=(),
        fields=with_prompt_ids(fields, "vllm", renderer.own.ids),
        make_filter=partial(through_chat.reply_filter, renderer.endpoint, request),
        fallback=replace(native, if_accepted=refused),
    )


def _with_fault(plan: Plan, fault: Fault) -> Plan:
    fallback = plan.fallback and _with_fault(plan.fallback, fault)
    return replace(plan, faults=(*plan.faults, fault), fallback=fallback)


def _llamacpp_renders(endpoint: str, request: Json) -> bool:
    if endpoint == CHAT:
        return is_text_only(request)
    return endpoint in (COMPLETIONS, LLAMACPP_COMPLETION)


def _note_engine(known: Knowledge, record: Record) -> Record:
    if record.engine in ENGINES:
        known.engine_seen = record.engine
    return record


def _note_flags(known: Knowledge, kind: Hashable, spans: bool, record: Record) -> Record:
    if record.status == "complete":
        known.took_flags[kind] = spans
    return record
