"""The record of one call: frozen data."""

from typing import Annotated, Any, Literal, Self

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import astuple, replace

from . import values
from .digests import Conversation
from .episodes import EpisodeState
from .errors import UsageError
from .limits import MAX_TOKEN_ID
from .packed import Logprobs, TokenIds

Status = Literal["complete", "truncated", "error"]
Verdict = Literal["exact", "unverified", "partial", "conflict", "absent"]
LogprobsMode = Literal["raw", "tempered", "processed"]
TokenId = Annotated[int, Meta(ge=0, le=MAX_TOKEN_ID)]
Message = dict[str, Any]


class Finding(Struct, frozen=True):
    """Something wrong with a call. Match on `code`, which is stable; `message` is for people."""

    code: str
    message: str
    choice: int | None = None
    start: int | None = None
    """With `end`, the half-open range of token positions concerned, where it is known."""
    end: int | None = None
    count: int | None = None
    """How many tokens are concerned, where it is known. It can be fewer than the range spans."""


class Usage(Struct, frozen=True):
    """The server's own counts. One that it did not send is `None`."""

    prompt_tokens: int | None = None
    """Cached tokens included, and each distinct prompt once."""
    completion_tokens: int | None = None
    """Over all choices, reasoning included."""


class ServerError(Struct, frozen=True):
    """The failure that the server reported."""

    message: str
    type: str | None = None
    code: str | None = None


class ToolCall(Struct, frozen=True):
    """A function that the model asks the client to run."""

    id: str
    name: str
    arguments: str
    """The string as it was streamed, valid JSON or not."""


class WeightSpan(Struct, frozen=True):
    """The tokens from `start` up to, but not including, `end` were sampled by weights `version`."""

    version: str
    start: int
    end: int


class Alternative(Struct, frozen=True, gc=False):
    """One of the most likely tokens at a position."""

    token: str | None = None
    logprob: float | None = None
    id: TokenId | None = None


class RoutedExperts(Struct, frozen=True):
    """The experts each position was routed to, as `numpy.frombuffer(data, dtype)` reads them."""

    data: bytes
    dtype: str
    shape: tuple[int, ...] | None = None
    start: int | None = None
    """The position of the first row, if the server names it."""


class SamplingMask(Struct, frozen=True):
    """The ids that each token was drawn from, once top-k, top-p and the like had been applied."""

    ids: TokenIds
    """The rows, one after another."""
    counts: TokenIds
    """The length of each row. There is one row for each sampled token."""


class Extra(Struct, frozen=True):
    """A part of a reply that is not text, reasoning or a function call."""

    kind: str
    """`refusal`, `signature`, `citation`, `server_tool` or `other`."""
    data: Any
    """A string for refusals and signatures; otherwise the wire's own JSON value."""


class Choice(Struct, frozen=True, kw_only=True):
    """One sampled sequence. A field that the server did not send is `None`, or empty for text."""

    index: int
    text: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    extras: tuple[Extra, ...] = ()
    finish_reason: str | None = None
    verdict: Verdict = "absent"
    """Whether `token_ids` are all the tokens that were sampled."""
    aligned: bool = False
    """Whether `logprobs[i]` is a real value for `token_ids[i]`, for every `i`."""
    token_ids: TokenIds | None = None
    logprobs: Logprobs | None = None
    tokens: tuple[str, ...] | None = None
    """The server's label for each logprob. For display only: it need not be the id's own piece."""
    top_logprobs: tuple[tuple[Alternative, ...], ...] | None = None
    """The alternatives beside each logprob."""
    weight_versions: tuple[WeightSpan, ...] | None = None
    prompt_token_ids: TokenIds | None = None
    prompt_logprobs: Logprobs | None = None
    routed_experts: RoutedExperts | None = None
    sampling_mask: SamplingMask | None = None
    stop_string: str | None = None
    """The stop string that ended it. `token_ids` hold that text, and the client never saw it."""
    sampling: dict[str, Any] | None = None
    """Its own settings, over the record's, if the request gave some for each prompt."""


class Record(Struct, frozen=True, kw_only=True):
    """What one call produced, and how far that can be trusted."""

    id: str
    labels: dict[str, str] = {}
    dialect: str | None = None
    status: Status = "truncated"
    choices: tuple[Choice, ...] = ()
    findings: tuple[Finding, ...] = ()
    prompt_token_ids: TokenIds | None = None
    """The prompt that all choices share."""
    usage: Usage | None = None
    model: str | None = None
    response_id: str | None = None
    engine: str | None = None
    error: ServerError | None = None
    http_status: int | None = None
    source: str | None = None
    """For a replayed record, the file and line at which its response begins."""
    sampling: dict[str, Any] = {}
    """The request's sampling settings, such as `temperature`, under the request's own names.

    With `ask=`, these are all the settings in force. A constraint, such as `logit_bias` or a
    grammar, has the value `True`.
    """
    conversation: Conversation | None = None
    """Digests of the request and the reply, which link calls. Its fields are not public."""
    started_at: float = 0.0
    """When the capture began, in seconds since the epoch."""
    first_token_at: float | None = None
    ended_at: float | None = None
    supply: str | None = None
    """What came of `supply=`: `supplied`, `ignored`, or the reason for not trying."""
    logprobs_mode: LogprobsMode | None = None
    """What `ask=` found the server's logprobs to be, where the settings make that matter.

    `raw` ones come before the temperature, `tempered` ones after it but before the filters, and
    `processed` ones after both.
    """
    messages: tuple[Message, ...] | None = None
    """With `keep_messages`, all the request's messages, in Chat's form whatever the API was."""
    tools: tuple[dict[str, Any], ...] | None = None
    """With `keep_messages`, the tools that the request offered, in Chat's form."""
    episode: EpisodeState | None = None
    """Its episode, as that stood when the record was read. Its fields are not public.

    It goes with every copy, so that a failed episode stays failed. It says nothing of the call
    itself, so `==` passes over it.
    """

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Record):
            return NotImplemented
        return astuple(replace(self, episode=None)) == astuple(replace(other, episode=None))

    def __ne__(self, other: object) -> bool:
        return not self == other

    def to_json(self) -> str:
        """One line of strict JSON that loses nothing, for a sink of your own."""
        return msgspec.json.encode(values.to_json(self)).decode()

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """The record that `to_json` wrote, in this release or an earlier one."""
        try:
            return values.from_json(msgspec.json.decode(text), cls)
        except values.MALFORMED as error:
            raise UsageError(f"This is not what Record.to_json writes: {error!s:.200}") from error


def with_episode(record: Record, episode: EpisodeState | None) -> Record:
    """An equal record that carries `episode`. A copy from another ledger keeps the state it has."""
    return record if episode is None else replace(record, episode=episode)


def episode_of(record: Record) -> EpisodeState | None:
    """The state that `record` was read with, unless it has been given to another rollout since."""
    episode = record.episode
    return episode if episode and episode.id == record.labels.get("rollout") else None
