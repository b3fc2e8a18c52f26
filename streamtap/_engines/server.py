"""What is known of one server, and the requests that have it render and detokenise."""

import re
import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec

from .endpoints import CHAT, root_of
from .needs import Fetch, Json, SideReply, SideRequest, Steps, fields_of

# How `owned_by` begins in each engine's list of models.
_OWNERS = {
    "vllm": "vllm",
    "sglang": "sglang",
    "llamacpp": "llamacpp",
    "tensorrt": "tensorrt-llm",
    "nvidia": "dynamo",
    "library": "ollama",
}
_UNKNOWN_MODEL = re.compile(rb'"param": ?"model"')
_MEMORY_SECONDS = 60  # a server can be started again, with other flags or as another engine

# All that vLLM's `/tokenize` reads of a Chat request.
_TOKENIZE_FIELDS = ("model", "tools", "add_generation_prompt", "add_special_tokens")


def engine_of_owner(owner: object) -> str | None:
    return next((name for start, name in _OWNERS.items() if str(owner).startswith(start)), None)


class _Listed(NamedTuple):
    engine: str | None
    context_length: int | None


@dataclass
class Knowledge:
    """What calls have shown of a server.

    It only saves requests: no prompt depends on it, so workers that share nothing still agree.
    Each change is one assignment, which needs no lock.
    """

    expires: float = field(default_factory=lambda: time.monotonic() + _MEMORY_SECONDS)
    models: dict[str, _Listed] = field(default_factory=dict)
    listed: bool = False
    """Whether there is no need to ask for the list of models, until this expires."""
    engine_seen: str | None = None
    """The engine that signed a reply. A router writes its own list of models."""
    without_render_route: set[str] = field(default_factory=set)
    """The models whose Chat requests only `/tokenize` renders."""
    took_flags: dict[Hashable, bool] = field(default_factory=dict)
    """The kinds of request that have succeeded with flags, and whether with that for spans too."""

    def renewed(self) -> "Knowledge":
        """The engine's name is kept, so that a failure to list the models costs no call its ids."""
        if time.monotonic() < self.expires:
            return self
        return Knowledge(models=self.models, engine_seen=self.engine_seen)

    def list_models(self, root: str, *, needed: bool) -> Steps[None]:
        """After a failure, it is tried again with the next call only if it is `needed`."""
        if self.listed:
            return
        (reply,) = yield Fetch((SideRequest("GET", f"{root}/v1/models"),))
        if reply is None or reply.status not in (200, 404, 405):
            self.listed = not needed  # it may be starting, or this one caller's key may be wrong
            return
        entries = fields_of(reply).get("data")
        self.models = {
            str(entry.get("id")): _Listed(
                engine_of_owner(entry.get("owned_by")),
                length if type(length := entry.get("max_model_len")) is int else None,
            )
            for entry in (entries if isinstance(entries, list) else ())
            if isinstance(entry, dict)
        }
        self.listed = True

    def engine_for(self, model: object) -> str | None:
        return self._listed(model).engine or self.engine_seen

    def context_length(self, model: object) -> int | None:
        return self._listed(model).context_length

    def _listed(self, model: object) -> _Listed:
        """Most engines answer to any name, so an unlisted one is what the listed ones agree on."""
        models = self.models
        entry = models.get(str(model), _Listed(None, None))
        engines = {other.engine for other in models.values()}
        lengths = {other.context_length for other in models.values()} - {None}
        if str(model) not in models and len(engines) == 1:
            entry = entry._replace(engine=engines.pop())
        if entry.context_length is None and len(lengths) == 1:  # as for a LoRA adapter
            entry = entry._replace(context_length=lengths.pop())
        return entry


class Rendering(NamedTuple):
    ids: list[int]
    template_options: Json
    """As the server resolved them, if it says. Its parsers read them too."""


class Renderer:
    """The template and tokenizer behind one endpoint of vLLM or SGLang."""

    def __init__(self, engine: str, endpoint: str, path: str, known: Knowledge) -> None:
        self.engine = engine
        self.endpoint = endpoint
        self.root = root_of(path)
        self.known = known
        self._route = f"{path.rstrip('/')}/render"
        self.own: Rendering | None = None
        """The rendering of the caller's request, once `render` has been given that."""
        self.tried = False
        self.lacks_route = False
        """Whether the last request failed because the server has no such route."""
        self.rejected = False
        """Whether the server found fault with the caller's request itself."""

    def render(self, request: Json, others: Sequence[Json] = ()) -> Steps[list[list[int]] | None]:
        """The prompt ids for the caller's request and then for the others; `None` if any fails."""
        self.tried = True
        bodies, model = (
            [_unstreamed(body) for body in (request, *others)],
            str(request.get("model")),
        )
        if self.engine == "sglang":
            replies = yield from self._post(f"{self.root}/tokenize", bodies)
        elif self.endpoint == CHAT and model in self.known.without_render_route:
            replies = yield from self._tokenize(bodies)
        else:
            replies = yield from self._post(self._route, bodies)
            if self.endpoint == CHAT and self.lacks_route:
                self.known.without_render_route.add(model)
                replies = yield from self._tokenize(bodies)
        self.rejected = not self.lacks_route and bool(replies[0] and 400 <= replies[0].status < 429)
        answers = [fields_of(reply) for reply in replies]
        ids = [_ids(answer.get("token_ids") or answer.get("tokens")) for answer in answers]
        if ids[0]:
            context = answers[0].get("parse_context") or answers[0].get("reasoning_parser_kwargs")
            options = context.get("chat_template_kwargs") if isinstance(context, dict) else None
            self.own = Rendering(ids[0], options if isinstance(options, dict) else {})
        return ids if all(ids) else None

    def detokenize(self, model: object, *runs: Sequence[int]) -> Steps[list[str] | None]:
        """The text of each run of ids, special tokens included, or `None` if any fails."""
        fields: Json = {"model": model} if model else {}
        if self.engine == "sglang":
            fields["skip_special_tokens"] = False
        bodies = [{**fields, "tokens": list(run)} for run in runs]
        replies = yield from self._post(f"{self.root}/detokenize", bodies)
        key = "text" if self.engine == "sglang" else "prompt"
        texts: list[Any] = [fields_of(reply).get(key) for reply in replies]
        return texts if all(isinstance(text, str) for text in texts) else None

    def _tokenize(self, bodies: list[Json]) -> Steps[list[SideReply | None]]:
        return self._post(f"{self.root}/tokenize", [_for_vllm_tokenize(body) for body in bodies])

    def _post(self, path: str, bodies: list[Json]) -> Steps[list[SideReply | None]]:
        replies: list[SideReply | None] = yield Fetch(tuple(_post(path, body) for body in bodies))
        self.lacks_route = _lacks_route(replies[0])
        return replies


def llamacpp_prompt(endpoint: str, path: str, request: Json) -> Steps[list[int]]:
    """The ids that llama.cpp makes of a conversation or a text. Empty if it does not say."""
    root, text = root_of(path), request.get("prompt")
    if endpoint == CHAT:
        (reply,) = yield Fetch((_post(f"{root}/apply-template", request),))
        text = fields_of(reply).get("prompt")
    if not isinstance(text, str):
        return []
    # The two switches are those with which it tokenises a prompt. A router needs the model.
    fields = {"content": text, "add_special": True, "parse_special": True}
    model = {"model": request["model"]} if "model" in request else {}
    (reply,) = yield Fetch((_post(f"{root}/tokenize", fields | model),))
    return _ids(fields_of(reply).get("tokens"))


def _post(path: str, body: Json) -> SideRequest:
    return SideRequest("POST", path, msgspec.json.encode(body))


def _lacks_route(reply: SideReply | None) -> bool:
    """vLLM says 403 for a route that is switched off, and 404 also for a model that it lacks."""
    if reply is None or reply.status not in (403, 404, 405, 501):
        return False
    return _UNKNOWN_MODEL.search(reply.body) is None


def _ids(value: object) -> list[int]:
    try:
        ids = msgspec.convert(value, list[int])
    except msgspec.ValidationError:
        return []
    return ids if ids and min(ids) >= 0 else []


def _unstreamed(body: Json) -> Json:
    """SGLang refuses to tokenise a request that asks for a stream."""
    return {key: value for key, value in body.items() if key not in ("stream", "stream_options")}


def _for_vllm_tokenize(body: Json) -> Json:
    """`/tokenize` knows neither `reasoning_effort` nor `reasoning_content`, as Chat does."""
    options = dict(body.get("chat_template_kwargs") or {})
    if (effort := body.get("reasoning_effort")) is not None:
        options = {"enable_thinking": effort != "none", **options, "reasoning_effort": effort}
    if body.get("documents"):
        options["documents"] = body["documents"]
    messages = [
        {**message, "reasoning": message.get("reasoning") or message["reasoning_content"]}
        if message.get("reasoning_content")
        else message
        for message in body["messages"]
    ]
    fields = {key: body[key] for key in _TOKENIZE_FIELDS if body.get(key) is not None}
    return {**fields, "messages": messages, "chat_template_kwargs": options}
