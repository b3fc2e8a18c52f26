"""Finds out what a server can give, by capturing a few tiny calls to it."""

from collections.abc import Mapping
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from .._core.record import LogprobsMode, Record
from .._engines.flags import with_token_flags
from .._engines.knowledge import Knowledge
from ..stages._capture import Capture
from .endpoints import ADVICE, CHAT, COMPLETIONS, TRIALS, Result, Trial
from .server import ProbeError, Server
from .steered import Steered, SteeredServer

_UNPROVEN = "may drop tokens on harder text, as nothing is known of this engine"


class Report(Struct, frozen=True, kw_only=True):
    url: str
    engine: str | None
    model: str
    exact: bool
    endpoints: list[Result]
    advice: list[str]
    samples: bool
    """Whether some API gives all that a sample needs, with `ask=`."""
    supply: bool
    logprobs: Literal["before_temperature", "after_temperature"] | None
    steered: list[Steered]
    version: str | None


def probe(server: Server, model: str | None = None) -> Report:
    model, engine = identify(server, model)
    prober = _Prober(server, model)
    results = [prober.run(trial, engine) for trial in TRIALS[engine]]
    if all(result.error for result in results):
        raise ProbeError(f"{server.url} failed every request for token data: {results[0].error}")
    steered = SteeredServer(server, engine, model) if engine else None
    apis = steered.every_api(results) if steered else []
    mode = steered.logprobs_mode() if steered else server.run(Knowledge().logprobs_mode(model))
    return Report(
        url=server.url,
        engine=engine,
        version=steered.version() if steered else None,
        model=server.quote(model),
        exact=any(result.exact for result in results),
        endpoints=results,
        advice=[*(steered.missing_flags() if steered else ()), *ADVICE.get(engine or "", ())],
        samples=any(api.samples for api in apis)
        or any(result.exact and result.aligned and result.prompt_ids for result in results),
        supply=any(api.supply for api in apis),
        logprobs=_beside_temperature(mode),
        steered=apis,
    )


def identify(
    server: Server, model: str | None, engine: str | None = None
) -> tuple[str, str | None]:
    """The model to try, which is by default the first that is listed, and its engine."""
    listed = server.models()
    if model is None and not listed:
        raise ProbeError(
            f"{server.url}/v1/models lists no model; check the URL, or name one with --model"
        )
    model = next(iter(listed)) if model is None else model
    owners_engine = listed[model].engine if model in listed else None
    return model, engine or _Prober(server, model).identify(owners_engine)


def _beside_temperature(
    mode: LogprobsMode | None,
) -> Literal["before_temperature", "after_temperature"] | None:
    if mode is None:
        return None
    return "before_temperature" if mode == "raw" else "after_temperature"


class _Prober:
    def __init__(self, server: Server, model: str) -> None:
        self._server = server
        self._model = model

    def identify(self, listed: str | None) -> str | None:
        """A reply is the better witness: a gateway writes its own list of models."""
        return self._first_reply().engine or listed or self._identify_by_flags()

    def run(self, trial: Trial, engine: str | None) -> Result:
        flags = _flags(trial, engine, spans=True)
        result = Result(path=trial.path, stream=trial.stream, flags=flags, caveat=trial.caveat)
        try:
            record = self._call(trial, flags)
            fewer = _flags(trial, engine, spans=False)
            if record.http_status in (400, 422) and fewer != flags:  # vLLM's Rust front end
                result, record = replace(result, flags=fewer), self._call(trial, fewer)
            if trial.must_end:
                record = self._ended(trial, result.flags, record)
        except ProbeError as error:
            return replace(result, error=str(error))
        if failure := self._failure(record):
            return replace(result, error=failure)
        choice = record.choices[0]
        unproven = engine is None
        return replace(
            result,
            exact=choice.verdict == "exact" and not (trial.lossy or unproven),
            verdict=choice.verdict,
            aligned=choice.aligned and not (trial.must_end and choice.finish_reason == "length"),
            prompt_ids=choice.prompt_token_ids is not None,
            weight_versions=choice.weight_versions is not None,
            caveat=_UNPROVEN if unproven and choice.verdict == "exact" else trial.caveat,
        )

    def _ended(self, trial: Trial, flags: Mapping[str, Any], record: Record) -> Record:
        """If the model talks on, its last token is made an end token. Greedy, it comes again."""
        choice = record.choices[0] if record.choices else None
        if choice is None or choice.finish_reason != "length" or not choice.token_ids:
            return record
        return self._call(trial, {**flags, "stop_token_ids": [choice.token_ids[-1]]})

    def _first_reply(self) -> Record:
        """With no flags, which no engine refuses. A base model has no chat endpoint."""
        failure = None
        for trial in (CHAT, COMPLETIONS):
            record = self._call(trial, {})
            if self._failure(record) is None:
                return record
            failure = failure or self._failure(record)
        raise ProbeError(f"{self._server.url}{CHAT.path} failed: {failure}")

    def _identify_by_flags(self) -> str | None:
        """Prompt ids are the proof, as no server sends them without its own flag."""
        trial = CHAT.streamed()
        for engine in ("vllm", "sglang", "dynamo"):
            record = self._call(trial, _flags(trial, engine, spans=False))
            if record.engine or record.prompt_token_ids is not None:
                return record.engine or engine
        return None

    def _call(self, trial: Trial, flags: Mapping[str, Any]) -> Record:
        body = {"model": self._model, **trial.body, "stream": trial.stream}
        for key, flag in flags.items():
            body[key] = body.get(key, {}) | flag if isinstance(flag, dict) else flag
        status, reply = self._server.ask(trial.path, body)
        capture = Capture(request=body, http_status=status)
        capture.feed(reply)
        return capture.close()

    def _failure(self, record: Record) -> str | None:
        status = record.http_status or 0
        if record.error is not None:
            reason = self._server.explain(status) or self._server.quote(record.error.message)
            return f"HTTP {status}: {reason}"
        if not record.choices:
            return f"HTTP {status}, but the reply is not that of an LLM server"
        return None


def _flags(trial: Trial, engine: str | None, *, spans: bool) -> dict[str, Any]:
    """The flags alone, as a user would add them to a request."""
    body = {"stream": trial.stream}
    known = engine or "ollama"  # whose flags are OpenAI's own, which any server should take
    flags = with_token_flags(body, known, endpoint=trial.path, weight_versions=spans)
    return {key: flag for key, flag in flags.items() if key not in body}
