"""One unstreamed reply, over as many legs as it takes. It can always be asked for again."""

from copy import copy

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
            yield from self._keep(payload, loads(body), reply)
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
        legs, choices = self._legs, payload.choices or ()
        # SGLang's lists in `meta_info` would each have to be joined too.
        if not (self._may_continue and choices and legs.engine == "vllm"):
            raise Inexact("only vLLM's whole replies are continued")
        ids, speech = choices[0].token_ids or [], choices[0].speech()
        if not payload.has_prompt:
            raise Inexact("the engine did not send its prompt's ids")
        if self._so_far is None or legs.seam is None:
            return reply
        self._may_continue = False  # an engine that fails these checks would do so each time
        if payload.prompt() != legs.next_prompt:
            raise Inexact("the engine ignores prompt ids")
        lost = legs.seam.lost_before(*speech[0], (yield from legs.text_with(ids))) if speech else ""
        self._may_continue = True

        legs.as_one_reply(reply, payload.id)
        reply["prompt_token_ids"] = legs.prompt
        before, choice = self._so_far["choices"][0], reply["choices"][0]
        choice["token_ids"] = legs.ids + ids
        if before.get("logprobs"):
            own = (choice.get("logprobs") or {}).get("content") or []
            choice["logprobs"] = {"content": before["logprobs"]["content"] + own}
        for name in _TEXTS:
            if earlier := before["message"].get(name):
                later = choice["message"].get(name)
                is_at_seam = later and name.startswith(speech[0][0])
                choice["message"][name] = earlier + (lost if is_at_seam else "") + (later or "")
        return reply

    def _keep(self, payload: ChatPayload, own: Json, joined: Json) -> Steps[None]:
        """Take on an aborted leg, and make the request for the next."""
        ids, usage = own["choices"][0].get("token_ids") or [], payload.usage or {}
        if usage.get("completion_tokens") != len(ids):
            raise Inexact("the engine did not send all of its ids")
        if not ids:
            return
        speech = Speech()
        so_far = read_chat(dumps(joined))
        for channel, text in so_far.choices[0].speech() if so_far and so_far.choices else ():
            speech.add(channel, text)
        if speech.channel is None:
            raise Inexact("it had said nothing")
        spans = own["choices"][0].get("weight_versions")
        self._legs.add(payload, payload.prompt(), ids, usage, spans)
        self.request = yield from self._legs.next_request(speech, flushed=True)
        self._so_far = joined
