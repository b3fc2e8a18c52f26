"""What the stub asks of a wire format."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, TypeVar

import msgspec

from ..._core.errors import UsageError
from ..._core.json import dumps
from .._sampling import StubChoice, StubStep
from .._template import StubTurn, render
from .._tokenizer import decode

T = TypeVar("T")
Json = dict[str, Any]
Positive = Annotated[int, msgspec.Meta(ge=1)]
ChoiceCount = Annotated[int, msgspec.Meta(ge=1, le=1024)]
TopCount = Annotated[int, msgspec.Meta(ge=0, le=20)]

CREATED = 1_700_000_000  # fixed, so that a reply can be compared byte for byte
FAILURE = "The stub engine failed, as it was scripted to."
DONE = b"data: [DONE]\n\n"


class TextPart(msgspec.Struct):
    """An item of a content list. One with no text, such as an image, renders as nothing."""

    text: str = ""


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Transfer(msgspec.Struct):
    """`kv_transfer_params`, where vLLM takes prompt ids beside a conversation."""

    prompt_token_ids: Annotated[list[int], msgspec.Meta(min_length=1)] | None = None


class Endpoint(ABC):
    """Reads one request, and writes its reply. A bad request raises `UsageError`."""

    prompt: list[int]
    streamed: bool
    limit: int | None
    choices = 1

    # For a reply that is not scripted:
    seed: int | None = None
    thinks = False
    tool_to_call: str | None = None

    @abstractmethod
    def __init__(self, body: object, serial: str) -> None: ...

    @abstractmethod
    def opening(self, samples: list[StubChoice]) -> Iterator[bytes]: ...

    @abstractmethod
    def step(self, sample: StubChoice, step: StubStep) -> Iterator[bytes]: ...

    @abstractmethod
    def closing(self, samples: list[StubChoice]) -> Iterator[bytes]: ...

    @abstractmethod
    def whole(self, samples: list[StubChoice]) -> Json: ...

    def failure(self) -> Iterator[bytes]:
        yield data_event(self.error(500))
        yield DONE

    @staticmethod
    def error(status: int, message: str = FAILURE) -> Json:
        return error_body(status, message)

    def _converse(
        self,
        turns: Sequence[StubTurn],
        tools: Sequence[str],
        tool_choice: object,
        transfer: Transfer | None,
    ) -> None:
        if not turns:
            raise UsageError("there are no messages")
        if transfer is None or transfer.prompt_token_ids is None:
            self.prompt = render(turns, tools)
        else:  # like vLLM, it then neither renders nor tokenises
            self.prompt = transfer.prompt_token_ids
            decode([min(self.prompt), max(self.prompt)])  # refuses an id outside the vocabulary
        if tools and turns[-1].role != "tool" and tool_choice not in ("none", {"type": "none"}):
            self.tool_to_call = tools[0]


def parse(body: object, shape: type[T]) -> T:
    """Like vLLM, this ignores fields that it does not know."""
    try:
        return msgspec.convert(body, shape)
    except msgspec.ValidationError as error:
        raise UsageError(str(error)) from error


def text_of(content: str | Sequence[TextPart] | None) -> str:
    return content if isinstance(content, str) else "".join(part.text for part in content or ())


def error_body(status: int, message: str) -> Json:
    kind = {400: "BadRequestError", 404: "NotFoundError", 500: "InternalServerError"}[status]
    return {"error": {"message": message, "type": kind, "param": None, "code": status}}


def usage(prompt: Sequence[int], sampled: int) -> Json:
    return {
        "prompt_tokens": len(prompt),
        "total_tokens": len(prompt) + sampled,
        "completion_tokens": sampled,
    }


def stream_options(options: StreamOptions | None, streamed: bool) -> tuple[bool, bool]:
    """Whether to send the final count, and whether to send a running one."""
    if options is None:
        return False, False
    if not streamed:
        raise UsageError("`stream_options` needs `stream: true`")
    final = bool(options.include_usage)
    return final, final and bool(options.continuous_usage_stats)


def data_event(payload: Json) -> bytes:
    return b"data: %b\n\n" % dumps(payload)


def named_event(name: str, /, **fields: Any) -> bytes:
    return b"event: %b\n%b" % (name.encode(), data_event({"type": name, **fields}))
