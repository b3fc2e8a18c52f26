"""Has vLLM or SGLang give the logprob of each token in a sequence of ids.

Both engines score with the raw distribution, whatever temperature or filter they sample with.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from .._core.errors import Error
from .._core.json import Unreadable, loads
from .._engines import SideReply
from .server import Server

Engine = Literal["vllm", "sglang"]
_MALFORMED = (Unreadable, LookupError, TypeError, AttributeError, ValueError)


class Refused(Error):
    """The engine would not score this sequence. It may well score the next."""


class EngineScores(NamedTuple):
    logprobs: list[float | None]
    """One for each id from `start` on."""
    weight_version: str | None


class Scorer:
    def __init__(self, server: Server, engine: Engine | None = None) -> None:
        self._server = server
        listed = server.models()
        self.models: list[str] = list(listed)
        """The names that the server answers to, if it lists them."""
        self.engine = engine or self._engine_among({model.engine for model in listed.values()})

    def _engine_among(self, engines: set[str | None]) -> Engine:
        if engines & {"llamacpp", "tensorrt-llm", "ollama"}:
            raise Error(f"{self._server.url} is neither vLLM nor SGLang, so it cannot score ids")
        if "vllm" in engines:
            return "vllm"
        # A router may hide the owner. Of the two, only SGLang has this route.
        is_sglang = "sglang" in engines or self._server.ask("/get_model_info").status == 200
        return "sglang" if is_sglang else "vllm"

    def score(self, ids: list[int], start: int, model: str | None) -> EngineScores:
        """`start` is at least 1, as nothing predicts a sequence's first token."""
        try:
            if self.engine == "sglang":
                return self._on_sglang(ids, start)
            return self._on_vllm(ids, start, model)
        except _MALFORMED as error:
            raise Error(
                f"{self._server.url} did not give the scores of the ids that it was sent, as "
                f"{self.engine} would. Name the engine itself, and not a proxy, or pass --engine"
            ) from error

    def _on_vllm(self, ids: list[int], start: int, model: str | None) -> EngineScores:
        body = {
            "prompt": ids,
            "max_tokens": 1,
            "prompt_logprobs": 0,
            "return_weight_versions": True,
        }
        (choice,) = self._post("/v1/completions", body | ({"model": model} if model else {}))[
            "choices"
        ]
        pairs = zip(choice["prompt_logprobs"][start:], ids[start:], strict=True)
        logprobs = [_number(entry[str(id)]["logprob"]) for entry, id in pairs]
        return EngineScores(logprobs, _version(choice.get("weight_versions") or ()))

    def _on_sglang(self, ids: list[int], start: int) -> EngineScores:
        self._check_vocabulary(ids)
        body = {
            "input_ids": ids,
            "sampling_params": {"max_new_tokens": 0},
            "return_logprob": True,
            "logprob_start_len": start - 1,  # the first position that it returns has no value
        }
        meta = self._post("/generate", body)["meta_info"]
        scored = meta["input_token_logprobs"][start - len(ids) :]
        if [entry[1] for entry in scored] != ids[start:]:
            raise ValueError("other ids")
        version = _version(meta.get("weight_versions") or ()) or meta.get("weight_version")
        return EngineScores([_number(entry[0]) for entry in scored], version and str(version))

    def _check_vocabulary(self, ids: list[int]) -> None:
        """An id outside the vocabulary ends an SGLang server. Its detokenizer survives one."""
        highest = max(ids)
        answer = self._server.ask(
            "/detokenize", {"tokens": [highest], "skip_special_tokens": False}
        )
        if answer.status == 400 or (answer.status == 200 and loads(answer.body)["text"] == ""):
            raise Refused(f"its vocabulary has no id {highest}")

    def _post(self, path: str, body: dict[str, Any]) -> Any:
        answer = self._checked(self._server.ask(path, body))
        if answer.status != 200:
            words = self._server.quote(answer.body.decode(errors="replace"))
            raise Refused(f"{path} gave HTTP {answer.status}: {words}")
        return loads(answer.body)

    def _checked(self, answer: SideReply) -> SideReply:
        if advice := self._server.explain(answer.status):
            raise Error(f"{self._server.url} gave HTTP {answer.status}: {advice}")
        return answer


def _number(logprob: Any) -> float | None:
    return None if logprob is None else float(logprob)


def _version(spans: Sequence[dict[str, Any]]) -> str | None:
    return str(spans[-1]["version"]) if spans else None
