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

USER, ASSISTANT, END, PICTURE = 1, 2, 3, 4
WORDS = {word: id for id, word in enumerate(["a", "b", "c", "go", "safe", "sorry"], 10)}
TEXTS = ["a", "a b", "c a b"]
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


@dataclass
class Run:
    labelled: bool
    records: list = field(default_factory=list)
    may_train: list = field(default_factory=list)
    must_train: list = field(default_factory=list)
    episode_of: dict = field(default_factory=dict)
    turns: list = field(default_factory=list)


def play(pick):
    """`pick` takes a list and returns one of its items, preferably the first."""
    return _World(pick).play()


def _render(messages):
    ids = []
    for message in messages:
        content = message["content"]
        words = [WORDS[word] for word in content.split()] if isinstance(content, str) else None
        ids += [USER if message["role"] == "user" else ASSISTANT, *(words or [PICTURE] * 2), END]
    return [*ids, ASSISTANT]


def _media(messages):
    parts = (m["content"][0] for m in messages if not isinstance(m["content"], str))
    data = (part["image_url"]["url"].partition(",")[2] for part in parts)
    return tuple(hashlib.sha256(text.encode()).hexdigest()[:32] for text in data)


class _World:
    def __init__(self, pick):
        self.pick = pick
        self.run = Run(labelled=pick([True, False]))
        self.greedy = pick([False, True])  # then twins have equal logprobs too
        self.skews = [pick([0, -100, 100]) for _ in range(3)]
        self.serial = itertools.count(1)

    def sometimes(self):
        return self.pick([False, False, False, True])

    def play(self):
        for episode in range(self.pick([1, 2, 3])):
            self.episode = episode
            self.labels = {"rollout": f"r{self.episode}"} if self.run.labelled else {}
            turns = [None]
            for _ in range(self.pick([1, 2, 3, 4])):
                parent = self.pick(turns) if self.sometimes() else turns[-1]  # a fork, or a retry
                turns += self.take_turn(parent)
        return self.run

    def take_turn(self, parent):
        messages = (
            [*parent.messages, {"role": "assistant", "content": parent.text}] if parent else []
        )
        picture = self.pick([None, None, "Q0FU", "RE9H"])
        part = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{picture}"}}
        messages.append({"role": "user", "content": [part] if picture else "go"})
        request = {"model": self.pick(["policy", "policy", "teacher"]), "messages": messages}
        fate = self.pick(["used", "used", "used", "used", "timed out", "aside", "beam search"])
        if fate == "beam search":
            request["use_beam_search"] = True
        labels = self.labels | ({"streamtap.aside": "true"} if fate == "aside" else {})
        before = len(self.run.records)
        response = self.call_from_agent(request, labels, left=fate == "timed out")
        if fate == "used":
            tokens = [Token(self.labels.get("rollout"), *token) for token in response.tokens]
            self.run.may_train += tokens
            self.run.must_train += tokens if response.provable else []
        if fate in ("timed out", "aside"):
            return []
        ids = {record.id for record in self.run.records[before:]}
        said = [token[3] for token in response.tokens]
        plain = response.provable and said == [*(WORDS[w] for w in response.text.split()), END]
        self.run.turns.append(
            turn := Turn(self.episode, messages, response.text, ids, parent, plain)
        )
        return [turn]

    def call_from_agent(self, request, labels, left):
        tiers = self.pick([0, 1, 2])
        attached = tiers == 0 or self.pick([False, True])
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
        way = self.pick(["relay", "convert", "token-in", "tapped engine", "refuse"])
        if way == "tapped engine":
            response = self.chat(request)
        elif way == "refuse":
            self.ask_upstream(request, tiers - 1, upstream)
            response = self.without_ids(Response({}, "sorry", []))
        else:
            ask = self.generate if way == "token-in" else self.ask_upstream
            thrown_away = ask(request, tiers - 1, upstream) if self.sometimes() else None
            response = ask(request, tiers - 1, upstream)
            if way == "convert" and thrown_away and thrown_away.text == response.text:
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
        message = {"role": "assistant", "content": response.text}
        choice = {"index": 0, "message": message, "finish_reason": "stop"}
        return response._replace(body={"id": f"proxy-{next(self.serial)}", "choices": [choice]})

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
        text, prompt = text or self.pick(TEXTS), _render(request["messages"])
        choice, usage, tokens = self.draw(request, prompt, self.sample(text))
        choice |= {"message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
        body = {"id": f"chat-{next(self.serial)}", "model": request["model"], "usage": usage}
        return Response(body | {"prompt_token_ids": prompt, "choices": [choice]}, text, tokens)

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
