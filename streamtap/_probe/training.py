"""What a trainer wants to know of a server: samples, supply, and what a logprob means."""

from typing import Any, Literal, TypeVar

import orjson
from msgspec import Struct

from .._core.record import Record
from .._engines import Fetch, Plan, SideReply, SideRequest, Steering
from .._engines.endpoints import endpoint_at
from .._engines.needs import Steps
from .._engines.prompt_ids import with_prompt_ids
from .._engines.server import Knowledge, Renderer
from .._engines.supply import TAKES_IDS
from ..stages._capture import Capture
from .server import ProbeError, Server
from .trials import CHAT, MESSAGES, RESPONSES, Result, Trial

T = TypeVar("T")
LogprobsMode = Literal["before_temperature", "after_temperature"]

_HOT = 2.0  # the highest temperature that OpenAI's API allows; a low one may round rivals to zero
_LEAST_GAP = 0.2  # between two logprobs, for their ratio to stand above a GPU's noise


class Steered(Struct, frozen=True, kw_only=True):
    """What one API gave with `ask=`."""

    path: str
    stream: bool
    samples: bool
    supply: bool
    why_no_samples: str | None
    why_no_supply: str | None


def try_steering(
    server: Server, model: str, engine: str | None, results: list[Result]
) -> list[Steered]:
    if engine is None:
        return []
    trials = [CHAT.streamed(), CHAT]
    if engine == "vllm":
        trials += [MESSAGES.streamed(), RESPONSES.streamed()]
    # With flags alone, these have been tried on replies that are chosen to show a loss.
    on_chat = {result.stream: result for result in results if result.path == CHAT.path}
    steering, found = Steering(engine), []
    for trial in trials:
        call = _SteeredCall(server, steering, engine, model, trial)
        try:
            no_samples = call.why_no_samples(on_chat.get(trial.stream))
            no_supply = call.why_no_supply()
        except ProbeError as error:
            no_samples = no_supply = str(error)
        found.append(
            Steered(
                path=trial.path,
                stream=trial.stream,
                samples=no_samples is None,
                supply=no_supply is None,
                why_no_samples=no_samples,
                why_no_supply=no_supply,
            )
        )
    return found


class _SteeredCall:
    def __init__(
        self, server: Server, steering: Steering, engine: str, model: str, trial: Trial
    ) -> None:
        self._server, self._steering, self._engine, self._path = (
            server,
            steering,
            engine,
            trial.path,
        )
        self._request = {"model": model, **trial.body, "stream": trial.stream}

    def why_no_samples(self, hard_case: Result | None) -> str | None:
        plan = self._run(self._steering.plan("", self._path, orjson.dumps(self._request)))
        self._plan, self._record = self._send(plan)
        if plan.faults:
            return plan.faults[0].finding.message.rpartition(". ")[0]  # without the remedy
        if self._record.error is not None or not self._record.choices:
            return f"HTTP {self._record.http_status}"
        choice = self._record.choices[0]
        if choice.verdict != "exact" or (hard_case and not hard_case.exact):
            return "its ids are not exact"
        if not choice.aligned or (hard_case and not hard_case.aligned):
            return "some ids have no logprob"
        return "no prompt ids" if choice.prompt_token_ids is None else None

    def why_no_supply(self) -> str | None:
        """Supply needs a rendering that is the very prompt, and other ids to be obeyed."""
        endpoint = endpoint_at(self._path)
        if (self._engine, endpoint) not in TAKES_IDS:
            return "this engine takes no ids beside messages"
        if self._record.prompt_token_ids is None:
            return "no prompt ids"
        prompt = self._record.prompt_token_ids.tolist()
        renderer = Renderer(self._engine, endpoint, self._path, Knowledge())
        rendered = self._run(renderer.render(self._request))
        if rendered is None:
            return "the server does not render the request"
        if rendered != [prompt]:
            return "its rendering is not the prompt that it generates from"
        # Only ids that the server has itself given are sent: an unknown one can end SGLang.
        other = [*prompt, prompt[-1]]
        body = with_prompt_ids(self._plan.fields or self._request, self._engine, other)
        returned = _capture(self._server, self._plan.path, body, self._request).prompt_token_ids
        return None if returned and returned.tolist() == other else "the ids sent were not used"

    def _send(self, plan: Plan) -> tuple[Plan, Record]:
        record = _capture(self._server, plan.path, plan.fields or self._request, self._request)
        if record.http_status in (400, 422) and plan.fallback is not None:
            return self._send(plan.fallback)
        return plan, plan.finish(record)

    def _run(self, steps: Steps[T]) -> T:
        try:
            need = next(steps)
            while True:
                assert isinstance(need, Fetch)  # nothing is looked up without `supply`
                need = steps.send([self._fetch(request) for request in need.requests])
        except StopIteration as stop:
            result: T = stop.value
            return result

    def _fetch(self, request: SideRequest) -> SideReply | None:
        try:
            body = None if request.body is None else orjson.loads(request.body)
            return SideReply(*self._server.ask(request.path, body))
        except ProbeError:
            return None


def logprobs_mode(server: Server, model: str) -> LogprobsMode | None:
    """Temperature divides the gap between any two logprobs, if they are taken after it.

    Filters such as top-p shift all that they keep alike, so they leave the gap alone.
    """
    try:
        plain, hot = (_first_logprobs(server, model, temperature) for temperature in (1.0, _HOT))
    except ProbeError:
        return None
    shared = sorted(plain.keys() & hot.keys(), key=plain.__getitem__)
    if not shared or (gap := plain[shared[-1]] - plain[shared[0]]) < _LEAST_GAP:
        return None
    ratio = (hot[shared[-1]] - hot[shared[0]]) / gap
    if abs(ratio - 1) < 0.15:
        return "before_temperature"
    return "after_temperature" if abs(ratio - 1 / _HOT) < 0.15 else None


def _first_logprobs(server: Server, model: str, temperature: float) -> dict[str, float]:
    settings = {"max_tokens": 1, "temperature": temperature, "top_p": 1, "stream": False}
    body = {"model": model, **CHAT.body, **settings, "logprobs": True, "top_logprobs": 5}
    choices = _capture(server, CHAT.path, body, body).choices
    rivals = choices[0].top_logprobs[0] if choices and choices[0].top_logprobs else ()
    # Engines write about -9999 for a token that a filter has ruled out.
    return {r.token: r.logprob for r in rivals if r.token and r.logprob and r.logprob > -100}


def _capture(server: Server, path: str, body: dict[str, Any], asked: dict[str, Any]) -> Record:
    """The record knows only what was `asked`, so that its prompt ids are the server's word."""
    status, reply = server.ask(path, body)
    capture = Capture(request=asked, http_status=status)
    capture.feed(reply)
    return capture.close()
