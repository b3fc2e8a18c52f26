"""`tap`: chooses the iterator that suits a source."""

from collections.abc import AsyncIterable, Iterable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Protocol, TypedDict, TypeVar, Unpack, overload

from .._core.errors import UsageError
from .._core.labels import current_labels
from .._ledger import Ledger
from .._wire.dialects import DialectOption
from ..stages._capture import StagesHook
from .call import LiveCall, RequestBody, check_ledger
from .httpx_responses import call_of, credentials_of, library_of, tap_response
from .taps import AsyncTap, DualTap, SyncTap

T = TypeVar("T")

if TYPE_CHECKING:

    class _Options(TypedDict, total=False):
        request: RequestBody
        labels: Mapping[str, str] | None
        dialect: DialectOption
        http_status: int | None
        strict: bool
        stages: StagesHook | None

    class _HasResponse(Protocol):
        @property
        def response(self) -> Any: ...


@overload
def tap(
    chunks: "_HasResponse", ledger: Ledger | None = None, **options: "Unpack[_Options]"
) -> DualTap[Any]: ...
@overload
def tap(
    chunks: AsyncIterable[T], ledger: Ledger | None = None, **options: "Unpack[_Options]"
) -> AsyncTap[T]: ...
@overload
def tap(
    chunks: Iterable[T], ledger: Ledger | None = None, **options: "Unpack[_Options]"
) -> SyncTap[T]: ...
def tap(
    chunks: Any,
    ledger: Ledger | None = None,
    *,
    request: RequestBody = None,
    labels: Mapping[str, str] | None = None,
    dialect: DialectOption = None,
    http_status: int | None = None,
    strict: bool = False,
    stages: StagesHook | None = None,
) -> SyncTap[Any] | AsyncTap[Any]:
    """Record a live stream while you read it. The result yields the very same chunks.

    It is an iterator and a context manager, sync or async as `chunks` is, and closes `chunks` when
    it ends. Its `record` is set by then. The chunk with the terminal event is held until the ledger
    has the record, or for `commit_timeout`; no other is held, and none is read ahead.

    Args:
        chunks: The decoded response body, as any iterable or async iterable of bytes. Or an event
            source with an httpx `.response`, such as httpx-sse's: then its events are yielded, and
            the request and status are taken from the response.
        ledger: Where to store the record.
        strict: Raise for streamtap's own faults, which otherwise become findings.

    The other arguments are those of `Capture`.
    """
    if ledger is not None:
        check_ledger(ledger)
    options: dict[str, Any] = {"dialect": dialect, "strict": strict, "stages": stages}
    response: Any = getattr(chunks, "response", None)
    if not (library_of(response, "Response") and _gives_events(chunks)):
        kind = _tap_for(chunks)
        call = LiveCall(ledger, request=request, labels=labels, http_status=http_status, **options)
        return kind(chunks, call)

    attached = call_of(response)
    labels = _labels_over(attached, labels)
    is_unread = not response.is_stream_consumed
    if attached is not None and attached.ledger is ledger:  # `attach` is storing it already
        call = attached
        if (dialect or stages) and not is_unread:
            raise UsageError("Tap an event source before you read from it")
        call.reopen(labels, **options)
    else:
        if not (is_unread or hasattr(response, "_content")):
            raise UsageError("Tap an event source before you read from it")
        request = _request_of(response) if request is None else request
        with suppress(RuntimeError):  # it has no request
            options["credentials"] = credentials_of(response.request)
        call = LiveCall(ledger, request=request, labels=labels, **options)
        tap_response(response, call)
    return DualTap(_Events(chunks, response), call, fed_below=True)


def _labels_over(attached: LiveCall | None, own: Mapping[str, str] | None) -> dict[str, str]:
    """An attached call keeps the labels with which it was made, wherever it is tapped."""
    labels = current_labels(own)
    return labels if attached is None else {**labels, **attached.labels, **(own or {})}


def _tap_for(chunks: object) -> type[SyncTap[Any]] | type[AsyncTap[Any]]:
    """A tap offers only its source's protocol: frameworks look at that to choose how to read."""
    is_sync = isinstance(chunks, Iterable)
    if isinstance(chunks, AsyncIterable):
        return DualTap if is_sync else AsyncTap
    if is_sync and not isinstance(chunks, bytes | bytearray | memoryview | str):
        return SyncTap
    raise UsageError(
        f"tap takes an iterable of bytes, such as response.iter_bytes(), not "
        f"{type(chunks).__name__}. For a whole body, use Capture or replay"
    )


def _gives_events(source: object) -> bool:
    """Whether this is a library's reader of its `.response`, not a user's own source of chunks."""
    homes = {kind.__module__.partition(".")[0] for kind in type(source).__mro__}
    return not homes.isdisjoint({"httpx_sse", "httpx2", "openai", "anthropic"})


def _request_of(response: Any) -> bytes | None:
    try:
        return bytes(response.request.content)
    except RuntimeError:  # it has no request, or the request was streamed
        return None


class _Events:
    """An event source as an iterable that can be closed."""

    def __init__(self, source: Any, response: Any) -> None:
        self._source = source
        self.close = response.close
        self.aclose = response.aclose

    def __iter__(self) -> Any:
        source = self._source
        return source.iter_sse() if hasattr(source, "iter_sse") else iter(source)

    def __aiter__(self) -> Any:
        source = self._source
        return source.aiter_sse() if hasattr(source, "aiter_sse") else aiter(source)
