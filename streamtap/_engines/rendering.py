"""Has an engine turn a request into its prompt's ids."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from .._core.json import dumps
from .endpoints import CHAT, root_of
from .knowledge import Knowledge
from .needs import Fetch, Json, SideReply, SideRequest, Steps, fields_of
from .written_ids import WrittenIds

_UNKNOWN_MODEL = re.compile(rb'"param": ?"model"|[Tt]he model .{0,300}does not exist')
# All that vLLM's `/tokenize` reads of a Chat request.
_TOKENIZE_FIELDS = (
    *("model", "tools", "add_special_tokens"),
    *("add_generation_prompt", "continue_final_message"),
)
# A render is refused for these, as a generation would be: SGLang's for a stream, and vLLM 0.33's
# for a limit that does not fit beside the prompt.
_ONLY_FOR_GENERATING = ("stream", "stream_options", "max_completion_tokens", "max_output_tokens")
_NO_IDS = msgspec.Raw(b"[]")


class Rendering(NamedTuple):
    ids: WrittenIds
    template_options: Json
    """As the server resolved them, if it says. Its parsers read them too."""
    by_own_route: bool
    """Whether the request's own API made it, and not Chat from our conversion."""


class _Rendered(msgspec.Struct):
    """The answer of any of the routes."""

    token_ids: msgspec.Raw = _NO_IDS
    tokens: msgspec.Raw = _NO_IDS
    parse_context: Any = None
    reasoning_parser_kwargs: Any = None

    def ids(self) -> WrittenIds | None:
        return WrittenIds.from_json(self.token_ids) or WrittenIds.from_json(self.tokens)

    def template_options(self) -> Json:
        context = self.parse_context or self.reasoning_parser_kwargs
        options = context.get("chat_template_kwargs") if isinstance(context, dict) else None
        return options if isinstance(options, dict) else {}


_RENDERED = msgspec.json.Decoder(_Rendered)


class _Route(NamedTuple):
    path: str
    body_for: Callable[[Json], Json]
    is_own: bool


class Renderer:
    """The template and tokenizer behind one endpoint of vLLM or SGLang.

    Args:
        as_chat: Gives the Chat request for a request of this endpoint. Without it, only the
            endpoint's own render route will do.
    """

    def __init__(
        self,
        engine: str,
        endpoint: str,
        path: str,
        known: Knowledge,
        as_chat: Callable[[Json], Json] | None = None,
    ) -> None:
        self.engine = engine
        self.endpoint = endpoint
        self.known = known
        self._routes = _routes(engine, path, _as_it_is if endpoint == CHAT else as_chat, endpoint)
        self.own: Rendering | None = None
        """The rendering of the caller's request, once `render` has been given that."""
        self.tried = False
        """Whether some route has been given the caller's request."""
        self.lacks_route = False
        """Whether the last request failed because the server has no such route."""
        self.rejected = False
        """Whether the request's own API found fault with the caller's request."""

    def render(
        self, request: Json, others: Sequence[Json] = (), *, own_route_only: bool = False
    ) -> Steps[list[WrittenIds] | None]:
        """The prompt ids for the caller's request and then for the others; `None` if any fails."""
        self.lacks_route = True
        for route in self._routes:
            missing = "no route", route.path, str(request.get("model"))
            if self.known.recall(missing) or (own_route_only and not route.is_own):
                continue
            bodies = [_without_generation(route.body_for(body)) for body in (request, *others)]
            replies = yield from self._post(route.path, bodies)
            if not self.lacks_route:
                return self._read(route, replies)
            self.known.remember(missing, True)
        return None

    def _read(self, route: _Route, replies: list[SideReply | None]) -> list[WrittenIds] | None:
        self.tried = True
        self.rejected = route.is_own and bool(replies[0] and 400 <= replies[0].status < 429)
        answers = list(map(_answer_in, replies))
        ids = [answer.ids() for answer in answers]
        if ids[0] is not None:
            self.own = Rendering(ids[0], answers[0].template_options(), route.is_own)
        return None if None in ids else list(filter(None, ids))

    def _post(self, path: str, bodies: list[Json]) -> Steps[list[SideReply | None]]:
        replies: list[SideReply | None] = yield Fetch(tuple(_post(path, body) for body in bodies))
        self.lacks_route = _lacks_route(replies[0])
        return replies


def _routes(
    engine: str, path: str, as_chat: Callable[[Json], Json] | None, endpoint: str
) -> list[_Route]:
    """The ways to have a request rendered, from the one that is surest to give its very prompt."""
    root, is_chat, routes = root_of(path), endpoint == CHAT, []
    if engine == "vllm":
        routes.append(_Route(f"{path.rstrip('/')}/render", _as_it_is, is_own=True))
    if as_chat is None:
        return routes
    if engine != "vllm":
        return [_Route(f"{root}/tokenize", as_chat, is_chat)]
    if not is_chat:
        routes.append(_Route(f"{root}/v1/chat/completions/render", as_chat, is_own=False))
    return [*routes, _Route(f"{root}/tokenize", lambda b: _for_vllm_tokenize(as_chat(b)), is_chat)]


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
    ids = _answer_in(reply).ids()
    return [] if ids is None else ids.tolist()


def _post(path: str, body: Json) -> SideRequest:
    return SideRequest("POST", path, dumps(body))


def _lacks_route(reply: SideReply | None) -> bool:
    """vLLM says 403 for a route that is switched off, and 404 also for a model that it lacks."""
    if reply is None or reply.status not in (403, 404, 405, 501):
        return False
    return _UNKNOWN_MODEL.search(reply.body) is None


def _answer_in(reply: SideReply | None) -> _Rendered:
    if reply is not None and reply.status == 200:
        with suppress(ValueError, RecursionError):
            return _RENDERED.decode(reply.body)
    return _Rendered()


def _as_it_is(body: Json) -> Json:
    return body


def _without_generation(body: Json) -> Json:
    kept = {name: value for name, value in body.items() if name not in _ONLY_FOR_GENERATING}
    if type(kept.get("max_tokens")) is int:
        # Messages needs one, and above the thinking budget. Chat needs one above `min_tokens`.
        thinking = kept["thinking"] if isinstance(kept.get("thinking"), dict) else {}
        floors = (thinking.get("budget_tokens"), kept.get("min_tokens"), 0)
        least = 1 + max(floor for floor in floors if type(floor) is int)
        kept["max_tokens"] = min(kept["max_tokens"], least)
    return kept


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
