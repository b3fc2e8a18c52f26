"""The small requests by which `Knowledge` finds things out. None holds any text of a caller's."""

import re
from typing import Any, NamedTuple

from .._core.json import dumps
from .._core.record import Choice, LogprobsMode
from .._wire.finish_reasons import ABORTS
from ..stages._capture import Capture
from .endpoints import CHAT
from .flags import impose_flags
from .needs import Fetch, Json, SideReply, SideRequest, Steps, fields_of

TRIAL_SECONDS = 60.0
"""A trial that generates has to queue behind a busy engine's other calls."""
SGLANG_STREAMS_IDS = (0, 5, 23)
"""The earliest version that was seen to. 0.5.15 gives ids only in a whole reply."""

# How `owned_by` begins in each engine's list of models.
_OWNERS = {
    "vllm": "vllm",
    "sglang": "sglang",
    "llamacpp": "llamacpp",
    "tensorrt": "tensorrt-llm",
    "nvidia": "dynamo",
    "library": "ollama",
}
_VERSION_ROUTES = {"vllm": "/version", "sglang": "/server_info"}
_RELEASE = re.compile(r"\d+(?:\.\d+)+")
_CHAT_PATH = "/v1/chat/completions"
_TASK = [{"role": "user", "content": "Name a colour."}]

_TRIES = 5
_HOT = 2.0  # the highest temperature that OpenAI's API allows
_KEPT, _RIVALS = 3, 5
_LEAST_GAP = 0.5  # between two logprobs, for their ratio to stand above half precision's noise
_RULED_OUT = -1000  # engines write about -9999 for a token that a filter has ruled out


class NoAnswer(Exception):
    """The server is starting or busy, or this caller's key is wrong. That says nothing lasting."""


class ListedModel(NamedTuple):
    owner: str
    context_length: int | None

    @property
    def engine(self) -> str | None:
        return next((name for start, name in _OWNERS.items() if self.owner.startswith(start)), None)


class Build(NamedTuple):
    version: tuple[int, ...] | None = None
    has_parser: bool | None = None


def list_models(root: str) -> Steps[dict[str, ListedModel]]:
    (reply,) = yield from _lasting(SideRequest("GET", f"{root}/v1/models"))
    entries = fields_of(reply).get("data")
    return {
        str(entry.get("id")): ListedModel(
            str(entry.get("owned_by")),
            length if type(length := entry.get("max_model_len")) is int else None,
        )
        for entry in (entries if isinstance(entries, list) else ())
        if isinstance(entry, dict)
    }


def build(root: str, engine: str) -> Steps[Build]:
    """Any failure is taken as lasting: routers do not relay these routes."""
    if engine not in _VERSION_ROUTES:
        return Build()
    (reply,) = yield Fetch((SideRequest("GET", root + _VERSION_ROUTES[engine]),))
    told = fields_of(reply)
    release = _RELEASE.match(str(told.get("version")))
    version = tuple(map(int, release[0].split("."))) if release else ()
    parsers = [told[name] for name in ("tool_call_parser", "reasoning_parser") if name in told]
    # A build from source calls itself 0.0.0.
    return Build(version if any(version) else None, any(parsers) if parsers else None)


def defaults(root: str, model: object) -> Steps[dict[str, Any]]:
    """vLLM's render route gives the settings that a request would have, and generates nothing."""
    (reply,) = yield from _lasting(_post(f"{root}{_CHAT_PATH}/render", model, messages=_TASK))
    resolved = fields_of(reply).get("sampling_params")
    return resolved if isinstance(resolved, dict) else {}


def logprobs_mode(root: str, model: object) -> Steps[LogprobsMode | None]:
    """Compares the likeliest first tokens as they are, and when hot and cut down to three.

    If logprobs come after the temperature, the gaps between them halve. If they come after the
    filters too, the fourth and fifth are gone. The second prompt is for a model whose first tokens
    are too close to tell, and the third for one with no chat template.
    """
    chat = {"logprobs": True, "top_logprobs": _RIVALS}
    prompts: list[tuple[str, Json]] = [
        (_CHAT_PATH, {"messages": _TASK, **chat}),
        (_CHAT_PATH, {"messages": [{"role": "user", "content": "Say OK."}], **chat}),
        ("/v1/completions", {"prompt": "One, two, three,", "logprobs": _RIVALS}),
    ]
    for path, prompt in prompts:
        fields = {**prompt, "max_tokens": 1, "top_p": 1, "min_p": 0}
        choices = yield from _generated(
            _post(root + path, model, **fields, temperature=1, top_k=-1),
            _post(root + path, model, **fields, temperature=_HOT, top_k=_KEPT),
        )
        if mode := _mode_between(*map(_likeliest, choices)):
            return mode
    return None


def _likeliest(choice: Choice | None) -> list[float]:
    rivals = choice.top_logprobs[0] if choice and choice.top_logprobs else ()
    values = (rival.logprob for rival in rivals if rival.logprob is not None)
    return sorted((value for value in values if value > _RULED_OUT), reverse=True)


def _mode_between(plain: list[float], hot: list[float]) -> LogprobsMode | None:
    last = min(len(plain), len(hot), _KEPT) - 1
    if last < 1 or (gap := plain[0] - plain[last]) < _LEAST_GAP:
        return None
    ratio = (hot[0] - hot[last]) / gap
    if abs(ratio - 1) < 0.15:
        return "raw"
    if abs(ratio - 1 / _HOT) < 0.15:
        return "processed" if len(hot) < len(plain) else "tempered"
    return None


def sglang_streams_ids(root: str, model: object) -> Steps[bool]:
    """For a server that does not tell its version. It refuses no flag that it lacks."""
    request = {"messages": _TASK, "max_tokens": 1, "stream": True}
    flagged, _ = impose_flags(request, "sglang", CHAT, weight_versions=False)
    (choice,) = yield from _generated(_post(root + _CHAT_PATH, model, **flagged))
    return choice is None or choice.token_ids is not None


def takes_later_system(root: str, model: object) -> Steps[bool]:
    """Both engines apply the template at `/tokenize`, and refuse what it raises for."""
    system = {"role": "system", "content": "Be brief."}
    first, later = yield from _lasting(
        _post(f"{root}/tokenize", model, messages=[system, *_TASK]),
        _post(f"{root}/tokenize", model, messages=[system, *_TASK, system, *_TASK]),
    )
    return first.status != 200 or later.status == 200


def _post(path: str, model: object, **fields: Any) -> SideRequest:
    return SideRequest("POST", path, dumps({"model": model, **fields} if model else fields))


def _lasting(*requests: SideRequest) -> Steps[list[SideReply]]:
    replies: list[SideReply] = yield Fetch(requests, TRIAL_SECONDS)
    for reply in replies:
        if reply is None or reply.status in (401, 408, 429, 500) or reply.status > 501:
            raise NoAnswer
    return replies


def _generated(*requests: SideRequest) -> Steps[list[Choice | None]]:
    """A weight update can abort a trial, which then comes back with status 200 and no token."""
    for _ in range(_TRIES):
        choices = list(map(_choice_in, (yield from _lasting(*requests))))
        if not any(choice and choice.finish_reason in ABORTS for choice in choices):
            return choices
    raise NoAnswer


def _choice_in(reply: SideReply) -> Choice | None:
    capture = Capture(http_status=reply.status, labels={})
    capture.feed(reply.body)
    return next(iter(capture.close().choices), None)
