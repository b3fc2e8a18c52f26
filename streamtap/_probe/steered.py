"""What a trainer wants to know of a server: which APIs give samples and supply, with `ask=`."""

from typing import Any

import msgspec
from msgspec import Struct

from .._core.record import LogprobsMode, Record
from .._engines import Plan, Steering
from .._engines.endpoints import endpoint_at
from .._engines.findings import OF_THE_SERVER, ReplyCheck
from .._engines.prompt_ids import with_prompt_ids
from .._engines.rendering import Renderer
from .._engines.through_chat import ChatConversion
from ..stages._capture import Capture
from .endpoints import CHAT, MESSAGES, RESPONSES, Result, Trial
from .server import ProbeError, Server

_TAKE_IDS = ("vllm", "sglang")
_A_TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}


class Steered(Struct, frozen=True, kw_only=True):
    """What one API gave with `ask=`."""

    path: str
    stream: bool
    samples: bool
    supply: bool
    why_no_samples: str | None
    why_no_supply: str | None


class SteeredServer:
    """Makes calls to one model just as `attach` and the gateway would."""

    def __init__(self, server: Server, engine: str, model: str) -> None:
        self._server = server
        self._engine = engine
        self._model = model
        self._steering = Steering(engine, quiet=True)
        self._known = self._steering.knowledge("", "")

    def every_api(self, unsteered: list[Result]) -> list[Steered]:
        trials = [CHAT.streamed(), CHAT]
        if self._engine in _TAKE_IDS:
            trials += [MESSAGES.streamed(), RESPONSES.streamed()]
        # With flags alone, these have been tried on replies that are chosen to show a loss.
        on_chat = {result.stream: result for result in unsteered if result.path == CHAT.path}
        return [self.api(trial, on_chat) for trial in trials]

    def api(self, trial: Trial, hard_cases: dict[bool, Result]) -> Steered:
        request = {"model": self._model, **trial.body, "stream": trial.stream}
        no_samples: str | None
        try:
            plan, record = self._call(trial.path, request)
            streamed = bool((plan.fields or request).get("stream"))
            no_samples = _why_no_samples(record, hard_cases.get(streamed))
            no_supply = self._why_no_supply(trial.path, request, plan, record)
        except ProbeError as error:
            no_samples = no_supply = str(error)
        return Steered(
            path=trial.path,
            stream=trial.stream,
            samples=no_samples is None,
            supply=no_supply is None,
            why_no_samples=no_samples,
            why_no_supply=no_supply,
        )

    def version(self) -> str | None:
        version = self._server.run(self._known.build(self._engine)).version
        return (version and ".".join(map(str, version))) or None

    def logprobs_mode(self) -> LogprobsMode | None:
        return self._server.run(self._known.logprobs_mode(self._model))

    def missing_flags(self) -> list[str]:
        """What the server should be started with, beside what samples and supply need."""
        advice = []
        if self._engine == "vllm" and self.logprobs_mode() != "processed":
            advice.append(
                "Calls that name a temperature other than 1, or a filter, are left out. To train "
                "on them, start vLLM with --logprobs-mode processed_logprobs."
            )
        if self._engine == "vllm" and self._refuses_tools():
            advice.append(
                "Requests with tools are refused. Start vLLM with --enable-auto-tool-choice and "
                "--tool-call-parser."
            )
        if not self._server.run(self._known.streams_tokens(self._engine, self._model)):
            lacks_parser = self._server.run(self._known.build(self._engine)).has_parser is False
            advice.append(
                "Its streams lack ids or logprobs, so each reply is generated whole and then "
                "streamed. SGLang streams them from 0.5.23, if it is started with a parser"
                + (", such as --tool-call-parser." if lacks_parser else ".")
            )
        return advice

    def _refuses_tools(self) -> bool:
        request = {"model": self._model, **CHAT.body, "max_tokens": 1, "tools": [_A_TOOL]}
        try:
            return b"--enable-auto-tool-choice" in self._server.ask(CHAT.path, request).body
        except ProbeError:
            return False

    def _why_no_supply(
        self, path: str, request: dict[str, Any], plan: Plan, record: Record
    ) -> str | None:
        """Supply needs a rendering that is the very prompt, and other ids to be obeyed."""
        if self._engine not in _TAKE_IDS:
            return "This engine takes no ids beside messages"
        if record.prompt_token_ids is None:
            return "The reply has no prompt ids"
        prompt, endpoint = record.prompt_token_ids.tolist(), endpoint_at(path)
        conversion = ChatConversion(self._engine, endpoint)
        renderer = Renderer(self._engine, endpoint, path, self._known, conversion)
        rendered = self._server.run(renderer.render(request))
        if rendered is None:
            return "The server does not render the request"
        if rendered[0].tolist() != prompt:
            return "Its rendering is not the prompt that it generates from"
        # Only ids that the server has itself given are sent: an unknown one can end SGLang.
        other = [*prompt, prompt[-1]]
        body = with_prompt_ids(plan.fields or request, self._engine, other)
        if self._captured(plan.path, body, request).prompt_token_ids == other:
            return None
        check = self._server.run(ReplyCheck.of(self._engine, self._known))
        return f"The ids that were sent were not used. {check.why_ignored()}"

    def _call(self, path: str, request: dict[str, Any]) -> tuple[Plan, Record]:
        plan = self._server.run(self._steering.plan("", path, msgspec.json.encode(request)))
        record = self._captured(plan.path, plan.fields or request, request)
        while record.http_status in (400, 422) and plan.fallback is not None:
            plan = plan.fallback
            record = self._captured(plan.path, plan.fields or request, request)
        return plan, plan.finish(record)

    def _captured(self, path: str, body: dict[str, Any], asked: dict[str, Any]) -> Record:
        """The record knows only what was `asked`, so that its prompt ids are the server's word."""
        status, reply = self._server.ask(path, body)
        capture = Capture(request=asked, http_status=status)
        capture.feed(reply)
        return capture.close()


def _why_no_samples(record: Record, hard_case: Result | None) -> str | None:
    if record.error is not None or not record.choices:
        return f"HTTP {record.http_status}"
    choice = record.choices[0]
    if choice.verdict != "exact" or (hard_case and not hard_case.exact):
        causes = (finding for finding in record.findings if finding.code in OF_THE_SERVER)
        cause = next(causes, None)
        return "Its ids are not exact" if cause is None else cause.message.rpartition(". ")[0]
    if not choice.aligned or (hard_case and not hard_case.aligned):
        return "Some ids have no logprob"
    return "The reply has no prompt ids" if choice.prompt_token_ids is None else None
