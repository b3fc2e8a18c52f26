"""What an engine really sampled, drawn before any wire format is chosen."""

import json
from dataclasses import dataclass
from itertools import pairwise

from hypothesis import strategies as st

TEXT, REASONING = "text", "reasoning"


@dataclass(frozen=True)
class Token:
    id: int
    logprob: float
    channel: str | int
    """`TEXT`, `REASONING`, or the number of the tool call whose arguments it spells."""
    text: str
    """The text released with this token. Engines hold it back while it ends inside a character."""
    mid_character: bool = False
    """The text ends inside a character after this token."""

    @property
    def top(self):
        """The (id, logprob) of the two likeliest tokens here."""
        return [(self.id, self.logprob), (self.id ^ 1, self.logprob - 1.0)]


def text_of(tokens, channel=TEXT):
    return "".join(token.text for token in tokens if token.channel == channel)


def ids_of(tokens):
    return [token.id for token in tokens]


@dataclass(frozen=True)
class Call:
    id: str
    name: str
    arguments: str


@dataclass(frozen=True)
class Sample:
    """One choice."""

    index: int
    prompt: list[int]
    tokens: list[Token]
    calls: list[Call]
    finish: str
    """`stop` or `length`."""
    spans: list[dict]


@dataclass(frozen=True)
class Step:
    """The tokens of one sample, from `start` up to `end`, that the engine hands over at once."""

    sample: Sample
    start: int
    end: int
    last: bool

    def __repr__(self):
        return f"Step({self.sample.index}, {self.start}:{self.end}, last={self.last})"

    @property
    def tokens(self):
        return self.sample.tokens[self.start : self.end]

    @property
    def so_far(self):
        return self.sample.tokens[: self.end]

    def opens(self, channel):
        """Whether this step has the channel's first token."""
        return all(token.channel != channel for token in self.sample.tokens[: self.start])


@dataclass(frozen=True)
class Generation:
    samples: list[Sample]
    prompts: list[list[int]]
    steps: list[Step]
    """In the order in which they were sent."""

    @property
    def prompt_tokens(self):
        return sum(map(len, self.prompts))

    @property
    def completion_tokens(self):
        return sum(len(sample.tokens) for sample in self.samples)

    @property
    def whole_steps(self):
        """Each sample as one step, as in a reply that is not streamed."""
        return [Step(sample, 0, len(sample.tokens), True) for sample in self.samples]


# Few distinct ids, so that runs of one id, which defeat prefix matching, are common.
_IDS = st.sampled_from([7, 7, 7, 0, 1, 2, 300, 151_643, 2**31 - 1])
_LOGPROBS = st.floats(-40, 0, width=32)
# Characters of one to four bytes, and text that looks like the protocol around it.
_WORDS = st.sampled_from(
    [
        *("a", "a", " b", "é", "語", "🦙", "\n", "\r\n", "\n\n", "\u2028", "\x85", "\0", "\ufeff"),
        *('"', "\\", "{", "}", "data: ", "[DONE]", '"error"', "token_id:7", "\ufffd"),
    ]
)
_TEXTS = st.lists(_WORDS, max_size=4).map("".join)
_ARGUMENTS = st.dictionaries(st.sampled_from("ab"), _TEXTS | st.integers(0, 11), max_size=2).map(
    lambda value: json.dumps(value, ensure_ascii=False, separators=(",", ":"))
)


def _bounds(draw, size, *, most, unique=False):
    """Cut `size` items into runs, and return the (start, end) of each."""
    cuts = draw(st.lists(st.integers(0, size), max_size=most))
    bounds = list(pairwise([0, *sorted(cuts), size]))
    return [(start, end) for start, end in bounds if start < end] if unique else bounds


def _pieces(draw, channel, text):
    """Cut text at any byte, so that characters are split and some tokens have no bytes at all."""
    data, released = text.encode(), 0
    for _, end in _bounds(draw, len(data), most=4):
        if end < len(data) and data[end] & 0xC0 == 0x80:  # the next byte continues a character
            yield channel, "", True
        else:
            yield channel, data[released:end].decode(), False
            released = end


def _sample(draw, index, prompt, *, parsed):
    pieces, calls = [], []
    if parsed and draw(st.booleans()):
        pieces += _pieces(draw, REASONING, draw(_TEXTS))
    pieces += _pieces(draw, TEXT, draw(_TEXTS))
    for number in range(draw(st.sampled_from([0, 0, 1, 2])) if parsed else 0):
        calls.append(Call(f"call_{index}_{number}", draw(st.sampled_from("fg")), draw(_ARGUMENTS)))
        pieces += _pieces(draw, number, calls[-1].arguments)
    finish = draw(st.sampled_from(["length", "stop"]))
    if finish == "stop":
        pieces.append((pieces[-1][0], "", False))  # the end token has an id and no text
    size = len(pieces)
    # All different, so that a logprob beside the wrong id always shows.
    logprobs = draw(st.lists(_LOGPROBS, min_size=size, max_size=size, unique=True))
    tokens = [Token(draw(_IDS), lp, *piece) for lp, piece in zip(logprobs, pieces, strict=True)]
    spans = [
        {"version": f"v{start}", "start": start, "end": end}
        for start, end in _bounds(draw, size, most=2, unique=True)
    ]
    return Sample(index, prompt, tokens, calls, finish, spans)


def _steps(draw, sample, *, batched):
    size = len(sample.tokens)
    bounds = list(pairwise(range(size + 1)))
    if batched and draw(st.booleans()):
        bounds = _bounds(draw, size, most=4, unique=True)
    if not batched or draw(st.booleans()):
        bounds.append((size, size))  # the finish comes by itself
    return [Step(sample, *run, last=run is bounds[-1]) for run in bounds]


def _interleaved(draw, queues):
    order = []
    while queues := [queue for queue in queues if queue]:
        turn = draw(st.integers(0, len(queues) - 1)) if len(queues) > 1 else 0
        order.append(queues[turn].pop(0))
    return order


@st.composite
def generations(draw, *, choices=3, prompts=1, parsed=True, batched=True):
    """Draw a `Generation`.

    Args:
        choices: The most samples for each prompt.
        prompts: The number of prompts.
        parsed: The server tells reasoning and tool calls from text.
        batched: A step may hold many tokens, and the last token may share one with the finish.
    """
    each = draw(st.integers(1, choices))
    inputs = [[number + 1, *draw(st.lists(_IDS, max_size=3))] for number in range(prompts)]
    samples = [_sample(draw, i, inputs[i // each], parsed=parsed) for i in range(prompts * each)]
    steps = _interleaved(draw, [_steps(draw, sample, batched=batched) for sample in samples])
    return Generation(samples, inputs, steps)
