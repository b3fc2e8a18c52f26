"""One unstreamed reply, over as many legs as it takes. It can always be asked for again."""

from copy import copy
from typing import Any, NamedTuple

from ..._core.json import dumps, loads
from ..._wire.paths import dialect_at
from ..endpoints import CHAT, COMPLETIONS, MESSAGES, RESPONSES
from ..needs import Json, Steps
from ..plan import Plan
from .legs import Legs
from .reading import ChatPayload, is_native_abort, read_chat
from .seam import Inexact, Speech

_TEXTS = ("reasoning", "reasoning_content", "content")


class WholeReply:
    def __init__(self, plan: Plan) -> None:
        dialect = dialect_at(plan.path)
        self._endpoint = dialect.name if dialect else None
        self._plan = plan
        self._may_continue = True
        self._legs = Legs(plan)
        self._so_far: Json | None = None
        self.request: Json | None = None

    @property
    def kept(self) -> int:
        """How many tokens the aborted legs have added."""
        return len(self._legs.ids)

    def take(self, body: bytes) -> Steps[bytes | None]:
        """The finished reply, or `None` if there is to be another leg: `request`, or the first."""
        if self._endpoint in (MESSAGES, RESPONSES):
            return None if is_native_abort(body) else body
        payload = read_chat(body) if self._endpoint in (CHAT, COMPLETIONS) else None
        if payload is None or not (payload.is_abort or self.request):
            return body
        try:
            self._legs.check_continuable()
            reply = yield from self._joined(payload, loads(body))
            if not payload.is_abort:
                return dumps(reply)
        except Inexact:
            self._start_again()
            return None
        before = copy(self._legs)
        try:
            yield from self._keep(payload, _tokens_of(loads(body)), reply)
        except Inexact:
            self._legs = before  # only this leg is asked for again
        return None

    def give_up_continuing(self) -> None:
        self._may_continue = False
        self._start_again()

    def _start_again(self) -> None:
        self._legs, self._so_far, self.request = Legs(self._plan), None, None

    def _joined(self, payload: ChatPayload, reply: Json) -> Steps[Json]:
        """`reply`, with all that came before it."""
        legs = self._legs
        if not (self._may_continue and payload.choices):
            raise Inexact("an earlier leg did not join")
        if self._so_far is None or legs.seam is None:
            return reply
        own, speech = _tokens_of(reply), payload.choices[0].speech()
        self._may_continue = False  # an engine that fails these checks would do so each time
        if own.prompt != legs.next_prompt:
            raise Inexact("the engine ignores prompt ids")
        text = yield from legs.text_with(own.ids)
        lost = legs.seam.lost_before(*speech[0], text) if speech else ""
        self._may_continue = True

        before, choice = self._so_far["choices"][0], reply["choices"][0]
        for name in _TEXTS:
            if earlier := before["message"].get(name):
                later = choice["message"].get(name)
                is_at_seam = later and name.startswith(speech[0][0])
                choice["message"][name] = earlier + (lost if is_at_seam else "") + (later or "")
        legs.as_one_reply(reply, payload.id)
        _join_tokens(legs, before, reply, legs.spans_with(own.spans))
        return reply

    def _keep(self, payload: ChatPayload, own: "_Tokens", joined: Json) -> Steps[None]:
        """Take on an aborted leg, and make the request for the next."""
        usage = payload.usage or {}
        if not (own.prompt and own.ids) or usage.get("completion_tokens") != len(own.ids):
            raise Inexact("the engine did not send all of its ids")
        speech = Speech()
        so_far = read_chat(dumps(joined))
        for channel, text in so_far.choices[0].speech() if so_far and so_far.choices else ():
            speech.add(channel, text)
        if speech.channel is None:
            raise Inexact("it had said nothing")
        self._legs.add(payload, own.prompt, own.ids, usage, own.spans)
        self.request = yield from self._legs.next_request(speech, flushed=True)
        self._so_far = joined


class _Tokens(NamedTuple):
    prompt: list[int]
    ids: list[int]
    spans: Any


def _tokens_of(reply: Json) -> _Tokens:
    """vLLM's field comes first in each line, and then SGLang's."""
    choice = reply["choices"][0]
    meta = choice.get("meta_info") or {}
    prompt = reply.get("prompt_token_ids") or choice.get("prompt_token_ids") or []
    ids = choice.get("token_ids") or [each[1] for each in meta.get("output_token_logprobs", ())]
    spans = choice.get("weight_versions") or meta.get("weight_versions")
    if not spans and meta.get("weight_version") is not None:
        spans = [{"version": str(meta["weight_version"]), "start": 0, "end": len(ids)}]
    return _Tokens(prompt, ids, spans)


def _join_tokens(legs: Legs, before: Json, reply: Json, spans: list[Json] | None) -> None:
    """Put the earlier legs' tokens before the last one's, in each list that `reply` has of them."""
    choice = reply["choices"][0]
    for holder in (reply, choice):
        if holder.get("prompt_token_ids"):
            holder["prompt_token_ids"] = legs.prompt
    for name in ("token_ids", "response_token_ids"):
        if choice.get(name) is not None:
            choice[name] = legs.ids + choice[name]
    if before.get("logprobs"):
        own = (choice.get("logprobs") or {}).get("content") or []
        choice["logprobs"] = {"content": before["logprobs"]["content"] + own}
    if meta := choice.get("meta_info"):
        # All else in it is of the last leg alone, such as the one `weight_version`.
        scored = before["meta_info"]["output_token_logprobs"] + meta["output_token_logprobs"]
        choice["meta_info"] = {
            "output_token_logprobs": scored,
            "completion_tokens": len(legs.ids) + meta["completion_tokens"],
            "weight_versions": spans,
        }
    if reply.get("metadata"):
        reply["metadata"] = {"weight_versions": spans}
