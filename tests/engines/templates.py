"""An engine that renders with real chat templates, and a judge of what `supply` sends it.

The templates are those that the `trl` package ships, which is never imported. The judge works on
text, by searching for words that occur once, so it shares nothing with the splice.
"""

import importlib.util
import json
import re
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import pytest

from .calls import CHAT
from .steered import Host, user

jinja2 = pytest.importorskip("jinja2")
sandbox = pytest.importorskip("jinja2.sandbox")
if (_trl := importlib.util.find_spec("trl")) is None:
    pytest.skip("needs `pip install --no-deps trl`", allow_module_level=True)

FOLDER = Path(_trl.origin).parent / "chat_templates"
ALL = sorted(file.stem for file in FOLDER.glob("*.jinja") if "training" not in file.stem)
FAMILIES = [
    *("cohere", "cohere2", "deepseek_r1_distill", "deepseekv3", "gemma", "gemma3", "gemma4"),
    *("glm4moe", "glm5", "gptoss", "lfm2", "llama3", "llama3_1", "mistral", "mistral_v3"),
    *("nemotron_3_nano", "olmo3_think", "phi3", "phi4", "qwen2_5", "qwen3", "qwen3_5_think"),
    *("qwen3_coder", "smollm2"),
]
# The tokens on which these models stop. GLM stops on the next speaker's mark.
STOP = re.compile(
    "|".join(
        map(
            re.escape,
            [
                *("</s>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<|call|>"),
                *("<end_of_turn>", "<turn|>", "<|tool_response>", "<|END_OF_TURN_TOKEN|>"),
                *("<｜end▁of▁sentence｜>", "<|user|>", "<|observation|>", "<|endoftext|>"),
                *("<end_of_utterance>", "</assistant>", "<|eot|>", "<|end_message|>"),
            ],
        )
    )
)
_SPECIAL = r"<[^<>\s]{1,40}>|\[/?[A-Z_]+\]"
# As in real vocabularies, a word takes the space before it, and punctuation the line ends after it.
_PIECE = re.compile(rf"{_SPECIAL}| ?[A-Za-z]+|\d|[.,!?\"}}]+\n*|\n+|.", re.DOTALL)
_SMALL_PIECE = re.compile(rf"{_SPECIAL}|.", re.DOTALL)
_SCHEMA = {"type": "object", "properties": {"q": {"type": "string", "description": "What."}}}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "find", "description": "TOOLTEXT", "parameters": _SCHEMA},
    }
]


class Unrenderable(Exception):
    """The template does not take this conversation, or does not print the reply."""


def _refuse(message):
    raise Unrenderable(message)


@cache
def template(name):
    return compiled((FOLDER / f"{name}.jinja").read_text())


def compiled(source):
    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda value, **_: json.dumps(value, ensure_ascii=False)
    environment.globals.update(raise_exception=_refuse, strftime_now=lambda _: "today")
    return environment.from_string(re.sub(r"{%-?\s*(end)?generation\s*-?%}", "", source))


class TemplateEngine:
    """Serves Chat, its render route and `/detokenize`. `next` is the reply that it will give."""

    def __init__(self, template):
        self._template, self._ids, self._pieces, self.next = template, {}, [], None

    def encode(self, text, pieces=_PIECE):
        for piece in (found := pieces.findall(text)):
            if piece not in self._ids:
                self._ids[piece] = len(self._pieces)
                self._pieces.append(piece)
        return [self._ids[piece] for piece in found]

    def decode(self, ids):
        return "".join(self._pieces[id] for id in ids)

    def render(self, request):
        messages = json.loads(json.dumps(request["messages"]))
        for message in messages:  # as vLLM prepares them
            if "reasoning" in message:
                message["reasoning_content"] = message["reasoning"]
            for call in message.get("tool_calls", ()):
                call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        names = {"bos_token": "<s>", "eos_token": "</s>", "add_generation_prompt": True}
        try:
            return self._template.render(messages=messages, tools=request.get("tools"), **names)
        except (jinja2.TemplateError, TypeError) as error:
            raise Unrenderable from error

    def __call__(self, path, body):
        request = json.loads(body or "{}")
        try:
            if path == f"{CHAT}/render":
                return 200, json.dumps({"token_ids": self.encode(self.render(request))}).encode()
        except Unrenderable:
            return 400, b"{}"
        if path == "/detokenize":
            return 200, json.dumps({"prompt": self.decode(request["tokens"])}).encode()
        return (200, json.dumps(self._reply(request)).encode()) if path == CHAT else (404, b"")

    def _reply(self, request):
        supplied = request.get("kv_transfer_params", {}).get("prompt_token_ids")
        prompt = supplied or self.encode(self.render(request))
        message, text, reason = self.next
        ids = self.encode(text, _SMALL_PIECE)
        return {
            "id": f"chatcmpl-{id(self)}-{len(prompt)}",
            "object": "chat.completion",
            "choices": [
                {"index": 0, "message": message, "finish_reason": reason, "token_ids": ids}
            ],
            "usage": {"prompt_tokens": len(prompt), "completion_tokens": len(ids)},
            "prompt_token_ids": prompt,
        }


@dataclass
class Turn:
    """A reply, and what the client sends after it."""

    calls: int = 0
    reasons: bool = False
    drops_reasoning: bool = False
    cut: bool = False
    ending: str = "."
    """The reply's last characters, which a tokenizer may join to the template's."""
    stop: str | None = None
    """The token on which it ends, if that is not the template's own."""
    then: list[str] = field(default_factory=lambda: ["user"])
    """The roles of the messages that follow any tool results."""
    opening: str = ""
    """Their first characters."""

    def message(self, word):
        said = {"role": "assistant", "content": "" if self.calls else f"So {word}{self.ending}"}
        if self.reasons:
            said["reasoning"] = "Let me think"
        for n in range(self.calls):
            arguments = json.dumps({"q": word if n == self.calls - 1 else "first"})
            call = {"name": "find", "arguments": arguments}
            entry = {"id": f"call{word[-1]}000{n}", "type": "function", "function": call}
            said.setdefault("tool_calls", []).append(entry)
        return said

    def new_items(self, said, letter):
        calls = said.get("tool_calls", ())
        heads = [{"role": "tool", "tool_call_id": call["id"]} for call in calls]
        heads += [{"role": role} for role in self.then]
        return [h | {"content": f"{self.opening}NEW{letter}{n}"} for n, h in enumerate(heads)]


def converse(ledger, template, turns, system=True):
    """Checks each prompt that was supplied, and returns `Record.supply` for each turn's sequel."""
    engine = TemplateEngine(template)
    host = Host(engine, ledger, supply=True)
    host.rollout = f"r{next(_SERIAL)}"
    request = {"model": "m", "messages": [user("FIRSTTEXT")]}
    if system:
        request["messages"].insert(0, {"role": "system", "content": "SYSTEMTEXT"})
    if any(turn.calls for turn in turns):
        request["tools"] = TOOLS
    outcomes, expected = [], None
    for letter, turn in zip("abcdefgh", [*turns, None], strict=False):
        own = engine.render(request)
        if turn is None:
            engine.next = ({"role": "assistant", "content": "Bye"}, "Bye</s>", "stop")
        else:
            said = turn.message(f"REPLY{letter}")
            echo = {k: v for k, v in said.items() if k != "reasoning" or not turn.drops_reasoning}
            sequel = {
                **request,
                "messages": [*request["messages"], echo, *turn.new_items(said, letter)],
            }
            sampled, rest = _divide(engine.render(sequel), f"REPLY{letter}", turn)
            engine.next = (said, sampled, "length" if turn.cut else "stop")
        record = host.post(CHAT, request).record
        prompt = list(record.prompt_token_ids)
        if expected is not None:
            outcomes.append(record.supply)
            if record.supply == "supplied":
                _judge(engine, prompt, own, *expected)
            else:
                assert engine.decode(prompt) == own
        if turn is not None:
            request, expected = sequel, (prompt + list(record.choices[0].token_ids), rest)
    return outcomes


_SERIAL = iter(range(10**9))


def _divide(rendered, word, turn):
    """What a model would sample for the reply with this word, and what must come after that."""
    _, found, after = rendered.partition(word)
    if not found:
        raise Unrenderable
    thought = "<think>Let me think</think>" if turn.reasons else "</think>"
    said = f"{thought}So {word}"
    if turn.cut:  # a template may trim the reply's ending
        kept = turn.ending if after.startswith(turn.ending) else turn.ending.rstrip()
        return said + turn.ending, after.removeprefix(kept)
    stop = STOP.search(after)
    if stop is None or "NEW" in after[: stop.start()]:
        return said + turn.ending + "</s>", None  # no token closes the turn, so nothing is right
    if turn.stop not in (None, stop[0]):
        return said + turn.ending + turn.stop, None
    return said + after[: stop.end()], after[stop.end() :]


def _judge(engine, prompt, own, known, rest):
    assert prompt[: len(known)] == known
    assert engine.decode(prompt[len(known) :]) == rest
    # Nothing that the model is told is lost or repeated.
    text = engine.decode(prompt)
    for word in {*re.findall(r"NEW[a-h]\d|[A-Z]+TEXT", own + text)}:
        assert text.count(word) == own.count(word), word
