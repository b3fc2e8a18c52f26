"""Plays out a run of agents, proxies and engines, and notes what truly happened in it.

It imports nothing of streamtap's but `Capture`, to record the bytes. Its vocabulary is tiny, so
that episodes often say the very same.
"""

import hashlib
import itertools
import json
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

import streamtap

USER, ASSISTANT, END, PICTURE, TOOL, CALL = 1, 2, 3, 4, 5, 6
_ROLES = {"user": USER, "assistant": ASSISTANT, "tool": TOOL}
WORDS = {word: id for id, word in enumerate(["a", "b", "c", "go", "safe", "sorry"], 10)} | {
    "!": CALL
}
TEXTS = ["a", "a b", "c a b"]
TOOL_TEXTS = ["a !", "c !"]
"""The mark stands for a call to the one tool, after the text."""
_OTHER_PIECES = 50  # added to an id: the same word, in a piece that the tokenizer would not choose


class Token(NamedTuple):
    """All that a trainer is told of one token."""

    rollout: str | None
    model: str
    media: tuple
    context: tuple
    id: int
    logprob: float


class Response(NamedTuple):
    body: dict
    text: str
    tokens: list
    """What was sampled for it: for each token, its model, media, context, id and logprob."""
    provable: bool = True
    """False if two upstream replies say the same, and the records cannot show which was served."""
    other_choices: tuple = ()
    """The text and the tokens of each choice after the first."""


@dataclass
class Turn:
    """A reply that an agent got."""

    episode: int
    messages: list
    text: str
    records: set
    parent: "Turn | None"
    plain: bool
    """Its tokens are known, and are those that the tokenizer makes of its text."""
    message: dict
    """The reply, as the agent sends it back."""


class Played(NamedTuple):
    """One call of an agent's."""

    records: list
    tokens: list
    """Those that the agent got, and that were sampled."""
    provable: bool
    question: tuple
    fate: str


@dataclass
class Run:
    labelled: bool
    records: list = field(default_factory=list)
    may_train: list = field(default_factory=list)
    must_train: list = field(default_factory=list)
    episode_of: dict = field(default_factory=dict)
    turns: list = field(default_factory=list)
    episodes: list = field(default_factory=list)
    """The calls of each, in turn."""


def play(pick, labelled=(True, False)):
    """`pick` takes a list and returns one of its items, preferably the first."""
    return _World(pick, pick(labelled)).play()


def _render(messages):
    ids = []
    for message in messages:
        content = message["content"]
        words = [WORDS[word] for word in content.split()] if isinstance(content, str) else None
        calls = [CALL for _ in message.get("tool_calls", ())]
        ids += [_ROLES[message["role"]], *(words or [PICTURE] * 2), *calls, END]
    return [*ids, ASSISTANT]


def _choice_saying(text, index, call_id):
    message = {"role": "assistant", "content": text.removesuffix(" !")}
    if text in TOOL_TEXTS:
        function = {"name": "look", "arguments": "{}"}
        message["tool_calls"] = [{"id": call_id, "type": "function", "function": function}]
    reason = "tool_calls" if text in TOOL_TEXTS else "stop"
    return {"index": index, "message": message, "finish_reason": reason}


def _texts(response):
    return {response.text, *(text for text, _ in response.other_choices)}


def _media(messages):
    parts = (m["content"][0] for m in messages if not isinstance(m["content"], str))
    data = (part["image_url"]["url"].partition(",")[2] for part in parts)
    return tuple(hashlib.sha256(text.encode()).hexdigest()[:32] for text in data)


class _World:
    def __init__(self, pick, labelled):
        self.pick = pick
        self.run = Run(labelled)
        self.greedy = pick([False, True])  # then twins have equal logprobs too
        self.skews = [pick([0, -100, 100]) for _ in range(3)]
        self.serial = itertools.count(1)

    def sometimes(self):
        return self.pick([False, False, False, True])

    def play(self):
        for episode in range(self.pick([1, 2, 3])):
            self.episode = episode
            self.labels = {"rollout": f"r{self.episode}"} if self.run.labelled else {}
            self.run.episodes.append([])
            self.always_attached = self.pick([False, True])
            turns = [None]
            for _ in range(self.pick([1, 2, 3, 4])):
                parent = self.pick(turns) if self.sometimes() else turns[-1]  # a fork, or a retry
                turns += self.take_turn(parent, self.request_after(parent))
        return self.run

    def request_after(self, parent):
        messages = [*parent.messages, parent.message] if parent else []
        if parent and (calls := parent.message.get("tool_calls")):
            messages.append({"role": "tool", "tool_call_id": calls[0]["id"], "content": "go"})
        else:
            picture = self.pick([None, None, "Q0FU", "RE9H"])
            part = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{picture}"}}
            messages.append({"role": "user", "content": [part] if picture else "go"})
        request = {"model": self.pick(["policy", "policy", "teacher"]), "messages": messages}
        return request | ({"n": 2} if self.sometimes() else {})

    def take_turn(self, parent, request):
        fate = self.pick(["used"] * 5 + ["timed out", "aside", "beam search", "aborted"])
        if fate == "aborted":
            self.get_half_a_reply(request)
            return [] if self.sometimes() else self.take_turn(parent, request)
        if fate == "beam search":
            request = request | {"use_beam_search": True}
        labels = self.labels | ({"streamtap.aside": "true"} if fate == "aside" else {})
        before = len(self.run.records)
        response = self.call_from_agent(request, labels, left=fate == "timed out")
        choices = [(response.text, response.tokens), *response.other_choices]
        sampled = [token for _, tokens in choices for token in tokens] if fate == "used" else []
        ids = self.note_call(request, fate, before, sampled, response.provable)
        if fate in ("timed out", "aside"):
            return []
        turns = []
        for (text, tokens), choice in zip(choices, response.body["choices"], strict=True):
            said = [token[3] for token in tokens]
            plain = response.provable and said == [*(WORDS[word] for word in text.split()), END]
            asked = request["messages"]
            turns.append(Turn(self.episode, asked, text, ids, parent, plain, choice["message"]))
        self.run.turns += turns
        return turns

    def get_half_a_reply(self, request):
        """Nothing continues it, as the agent calls the engine itself."""
        before, request = len(self.run.records), request | {"n": 1}
        prompt = _render(request["messages"])
        choice, usage, tokens = self.draw(request, prompt, [WORDS["a"]])
        choice |= _choice_saying("a", 0, None) | {"finish_reason": "abort"}
        body = {"id": f"chat-{next(self.serial)}", "model": request["model"], "usage": usage}
        self.record(request, body | {"prompt_token_ids": prompt, "choices": [choice]}, self.labels)
        ids = self.note_call(request, "aborted", before, tokens, provable=True)
        asked = request["messages"]  # no turn follows it, but it may be the twin of one
        self.run.turns.append(Turn(self.episode, asked, "a", ids, None, False, choice["message"]))

    def note_call(self, request, fate, before, sampled, provable):
        """Returns the ids of its records, which are those from `before` on."""
        tokens = [Token(self.labels.get("rollout"), *token) for token in sampled]
        self.run.may_train += tokens
        self.run.must_train += tokens if provable else []
        records, question = self.run.records[before:], (request["model"], request["messages"])
        self.run.episodes[-1].append(Played(records, tokens, provable, question, fate))
        return {record.id for record in records}

    def call_from_agent(self, request, labels, left):
        # An agent that records its timeouts is taken to record each reply that it gets.
        may_attach = self.always_attached or not left
        tiers = self.pick([0, 1, 2] if may_attach else [1, 2])
        attached = may_attach and (self.always_attached or tiers == 0 or self.pick([False, True]))
        # A server knows the agent's labels only if they are passed to it.
        passed = {} if attached and not left and self.pick([False, True]) else labels
        response = self.serve(request, tiers, passed, left=left)
        if attached:
            self.record(request, None if left else response.body, labels)
            if not left and self.sometimes():  # the same bytes again, from a log
                self.record(request, response.body, labels, source="calls.har:1")
        return response

    def serve(self, request, tiers, labels, *, left=False):
        """The response of a server behind which are this many that are tapped, itself included."""
        if tiers == 0:
            return self.chat(request)
        labels = labels | {"exchange": f"x{next(self.serial)}"}
        upstream = labels | {"side": "upstream"}
        if self.sometimes():
            self.ask_guard(upstream)
        ways = ["relay", "convert", "token-in", "tapped engine", "refuse"]
        way = self.pick([way for way in ways if way != "token-in" or "n" not in request])
        if way == "tapped engine":
            response = self.chat(request)
        elif way == "refuse":
            self.ask_upstream(request, tiers - 1, upstream)
            response = self.without_ids(Response({}, "sorry", []))
        else:
            ask = self.generate if way == "token-in" else self.ask_upstream
            thrown_away = ask(request, tiers - 1, upstream) if self.sometimes() else None
            response = ask(request, tiers - 1, upstream)
            if way == "convert" and thrown_away and _texts(thrown_away) & _texts(response):
                response = response._replace(provable=False)
            if way == "token-in" and thrown_away:
                response = response._replace(provable=False)
            response = response if way == "relay" else self.without_ids(response)
        self.record(request, response.body, labels | {"side": "served"}, left=left)
        return response

    def ask_upstream(self, request, tiers, labels):
        passed = {name: labels[name] for name in labels.keys() - {"exchange", "side"}}
        response = self.serve(request, tiers, self.pick([passed, {}]))
        self.record(request, response.body, labels)
        return response

    def ask_guard(self, labels):
        request = {"model": "guard", "messages": [{"role": "user", "content": "safe"}]}
        aside = self.pick([{}, {"streamtap.aside": "true"}])
        self.record(request, self.chat(request, "safe").body, labels | aside)

    def without_ids(self, response):
        texts = [response.text, *(text for text, _ in response.other_choices)]
        id = f"proxy-{next(self.serial)}"
        choices = [_choice_saying(text, at, f"{id}-{at}") for at, text in enumerate(texts)]
        return response._replace(body={"id": id, "choices": choices})

    def sample(self, text):
        ids = [WORDS[word] for word in text.split()]
        if self.pick([False] * 7 + [True]):
            ids[0] += _OTHER_PIECES
        return [*ids, END]

    def draw(self, request, prompt, ids):
        """An engine's choice, its usage, and the truth of its tokens."""
        logprob = -0.5 if self.greedy else -next(self.serial) / 8
        truth = request["model"], _media(request["messages"])
        tokens = [(*truth, (*prompt, *ids[:at]), id, logprob) for at, id in enumerate(ids)]
        scores = {"content": [{"token": "", "logprob": logprob} for _ in ids]}
        usage = {"prompt_tokens": len(prompt), "completion_tokens": len(ids)}
        return {"index": 0, "token_ids": ids, "logprobs": scores}, usage, tokens

    def chat(self, request, text=None):
        id, prompt = f"chat-{next(self.serial)}", _render(request["messages"])
        choices, said = [], []
        for index in range(request.get("n", 1)):
            own = text or self.pick(TEXTS + TOOL_TEXTS)
            choice, usage, tokens = self.draw(request, prompt, self.sample(own))
            choices.append(choice | _choice_saying(own, index, f"{id}-{index}"))
            said.append((own, tokens))
        usage["completion_tokens"] = sum(len(tokens) for _, tokens in said)
        body = {"id": id, "model": request["model"], "usage": usage, "prompt_token_ids": prompt}
        return Response(body | {"choices": choices}, *said[0], other_choices=tuple(said[1:]))

    def generate(self, request, _, labels):
        """From an endpoint that takes ids and gives no text. An aborted reply is resumed."""
        text, prompt, all_tokens = self.pick(TEXTS), _render(request["messages"]), []
        ids = self.sample(text)
        cut = self.pick(list(range(len(ids))))
        for piece, finish in [(ids[:cut], "abort"), (ids[cut:], "stop")][not cut :]:
            choice, usage, tokens = self.draw(request, prompt, piece)
            body = {"request_id": f"generate-{next(self.serial)}", "usage": usage}
            body |= {"prompt_token_ids": prompt, "choices": [choice | {"finish_reason": finish}]}
            asked = {name: value for name, value in request.items() if name != "messages"}
            self.record(asked | {"token_ids": prompt}, body, labels)
            prompt, all_tokens = prompt + piece, all_tokens + tokens
        return Response({}, text, all_tokens)

    def record(self, request, body, labels, *, left=False, source=None):
        capture = streamtap.Capture(request=request, labels=labels, strict=True)
        capture.feed(b"" if body is None else json.dumps(body).encode())
        record = capture.close()
        if left:
            record = replace(record, findings=(streamtap.Finding("client_left", ""),))
        clock = next(self.serial) + self.pick(self.skews)
        self.run.records.append(replace(record, started_at=clock, source=source))
        self.run.episode_of[record.id] = self.episode
