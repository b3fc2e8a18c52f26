"""`Recording`: a tap for a host that pushes chunks to a callback."""

from collections.abc import Mapping

from .._core.errors import UsageError
from .._core.record import Record
from .._ledger import Ledger
from .._wire.dialects import DialectOption
from ..stages._capture import StagesHook
from .call import LiveCall, RequestBody, check_ledger


class Recording:
    """One call on its way to a ledger: `feed` it the response body, then `close` it.

    Making it leaves a begin mark, so make it when the request is sent. It stores exactly one
    record, also if it is dropped or its ledger is closed first.

    Args:
        ledger: Where to store the record.
        strict: Raise for streamtap's own faults, which otherwise become findings.

    The other arguments are those of `Capture`.
    """

    def __init__(
        self,
        ledger: Ledger | None = None,
        *,
        request: RequestBody = None,
        labels: Mapping[str, str] | None = None,
        dialect: DialectOption = None,
        http_status: int | None = None,
        strict: bool = False,
        stages: StagesHook | None = None,
    ) -> None:
        if ledger is not None:
            check_ledger(ledger)
        self._call = LiveCall(
            ledger,
            request=request,
            labels=labels,
            dialect=dialect,
            http_status=http_status,
            strict=strict,
            stages=stages,
        )

    @property
    def record(self) -> Record | None:
        """The record, once the terminal event has come or the recording is closed."""
        return self._call.record

    def start_response(self, http_status: int, *, content_encoding: str = "") -> None:
        """Give the response's status, and its `Content-Encoding` if the chunks are still encoded.

        It is optional, and comes before the first `feed`.
        """
        if not isinstance(http_status, int):
            raise UsageError(f"http_status must be an integer, not {http_status!r}")
        if not isinstance(content_encoding, str | None):  # `None` is what a missing header gives
            raise UsageError(f"content_encoding must be a string, not {content_encoding!r}")
        self._call.start_response(http_status, content_encoding)

    def feed(self, chunk: bytes | bytearray | memoryview) -> None:
        """Take the next bytes of the body. It never waits.

        If `record` is then set, this chunk ends the reply. To have the record stored before the
        client is done, close the recording before you pass the chunk on.
        """
        self._call.feed(chunk)

    def close(self, *, error: BaseException | None = None) -> Record:
        """End the call, and wait until its record is stored, or for `commit_timeout`.

        Closing again returns the same record.

        Args:
            error: What broke the stream, if anything did. Only its type is stored.
        """
        record = self._end(error)
        self._call.wait()
        return record

    async def aclose(self, *, error: BaseException | None = None) -> Record:
        """`close`, without blocking the event loop."""
        record = self._end(error)
        await self._call.wait_shielded()
        return record

    def _end(self, error: BaseException | None) -> Record:
        if not isinstance(error, BaseException | None):
            raise UsageError(f"error must be an exception, not {type(error).__name__}")
        self._call.end(error)
        assert self._call.record is not None
        return self._call.record
