"""`ask=`, `supply=` and `sampling=`: from a caller's request to a plan.

What an engine cannot do is left out and said once, and what it may refuse has a fallback, down to
the request with only the trainer's own settings.
"""

import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import msgspec
from msgspec.structs import replace as replace_in

from .._core.episodes import EpisodeState
from .._core.errors import CaptureError, UsageError
from .._core.labels import is_aside
from .._core.record import LogprobsMode, Record
from .._wire.request import Request
from .._wire.sampling import checked_overrides
from .attempts import Attempts, reviewed
from .endpoints import endpoint_at, root_of
from .findings import ENGINE_UNKNOWN, FLAGS_REFUSED, OF_THE_SERVER, STEERING_FAILED, if_accepted
from .flags import ENGINES
from .knowledge import Knowledge
from .needs import CallFailed, FindEpisode, Json, Steps
from .plan import Plan
from .settings import overridden, why_untrainable, with_every_setting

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
        quiet: bool = False,
    ) -> None:
        """`quiet` is for a caller that reports the findings itself."""
        if ask not in (None, "auto", *ENGINES):
            raise UsageError(f"ask must be auto or one of {', '.join(ENGINES)}, not {ask!r}")
        if not (isinstance(supply, bool) or supply == "same_text"):
            raise UsageError(f"supply must be True, False or 'same_text', not {supply!r}")
        self._ask = ask or ("auto" if supply else None)  # there are no ids to supply unasked
        self._supply = supply
        self._strict = strict
        self._quiet = quiet
        self._sampling = checked_overrides(sampling)
        self._servers: dict[tuple[str, str], Knowledge] = {}
        self._logged: set[str] = set()

    def __bool__(self) -> bool:
        return self._ask is not None or bool(self._sampling)

    def plan(
        self, server: str, path: str, body: bytes, *, labels: Mapping[str, str] | None = None
    ) -> Steps[Plan]:
        """Yields what it needs from its host (see `needs`), and returns what to send."""
        untouched = Plan(path=path, original=body, request=body, strict=self._strict)
        try:
            attempts, reason = yield from self._attempts(server, untouched, labels or {})
        except CallFailed:
            raise
        except Exception as error:
            fault = STEERING_FAILED.fault(f"Steering failed with {type(error).__name__}")
            if self._strict:
                raise CaptureError(fault.finding.message) from error
            logger.error("Steering failed; the request goes as it was", exc_info=error)
            attempts, reason = [replace(untouched, faults=(fault,))], STEERING_FAILED.code
        plan = None
        for attempt in reversed(attempts):
            refusal = reason if self._supply and attempt.supplied_ids is None else None
            plan = replace(reviewed(attempt, self._log_findings), refusal=refusal, fallback=plan)
        assert plan is not None
        return plan

    def knowledge(self, server: str, root: str) -> Knowledge:
        if (server, root) not in self._servers and len(self._servers) >= _MAX_SERVERS:
            self._servers.clear()
        return self._servers.setdefault((server, root), Knowledge(root))

    def lost_contact(self, server: str) -> None:
        """A connection to the server failed. It may come back with other flags, so plan anew."""
        for (name, _), known in list(self._servers.items()):
            if name == server:
                known.forget()

    def _attempts(
        self, server: str, untouched: Plan, labels: Mapping[str, str]
    ) -> Steps[tuple[list[Plan], str]]:
        """What to try in turn, and what `Record.supply` says of an attempt that has no ids."""
        episode: EpisodeState | None = None
        overrides: Json = {}
        if not is_aside(labels):
            episode = (yield FindEpisode()) if "rollout" in labels else None
            overrides = self._sampling | (episode.sampling if episode else {})
        if self._ask is None and not overrides:
            return [untouched], ""
        try:
            endpoint = endpoint_at(untouched.path)
        except UsageError:
            return [untouched], "not_supported"
        try:
            # msgspec keeps integers of any size, which a tool's schema may have.
            own = msgspec.json.decode(untouched.original, type=Json)
        except (ValueError, RecursionError):
            return [untouched], "request_unreadable"
        request = overridden(own, endpoint, overrides)
        as_it_was = _sending(untouched, request, own)
        if self._ask is None:
            return [as_it_was], ""

        known = self.knowledge(server, root_of(untouched.path))
        as_it_was = reviewed(as_it_was, known.answered)
        engine = self._ask
        if engine == "auto":
            if (named := (yield from known.engine(request.get("model")))) is None:
                what = ENGINE_UNKNOWN.finding(
                    "The server's list of models does not name its engine"
                )
                return [reviewed(as_it_was, if_accepted(what))], ENGINE_UNKNOWN.code
            engine = named

        base = as_it_was
        if not is_aside(labels):  # nobody trains on a judge, so its server's defaults are its own
            request, mode = yield from with_every_setting(request, endpoint, engine, known)
            base = reviewed(_sending(base, request, own), partial(_with_mode, mode))
            advice = why_untrainable(Request.of(base.request).sampling, mode, engine)
            if advice and (episode is None or episode.train):
                self._log_once(advice)
        planning = Attempts(base, endpoint, engine, known, self._supply)
        attempts, reason = yield from planning.planned()
        if attempts[-1].fields != as_it_was.fields:
            refused = FLAGS_REFUSED.finding(
                "The server took the request only without the token flags"
            )
            attempts.append(reviewed(as_it_was, if_accepted(refused)))
        return attempts, reason

    def _log_findings(self, record: Record) -> Record:
        for finding in record.findings:
            if finding.code in OF_THE_SERVER:
                self._log_once(finding.message)
        return record

    def _log_once(self, message: str) -> None:
        if not self._quiet and message not in self._logged:
            self._logged.add(message)
            logger.warning("%s", message)


def _sending(plan: Plan, request: Json, own: Json) -> Plan:
    """The plan for `request`, which is also what the record is to say was asked."""
    return replace(plan, request=Request(request), fields=None if request is own else request)


def _with_mode(mode: LogprobsMode | None, record: Record) -> Record:
    return record if mode is None else replace_in(record, logprobs_mode=mode)
