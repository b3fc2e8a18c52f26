"""A call whose request body is still on its way."""

from collections.abc import Mapping

from .._core.findings import REQUEST_UNREADABLE
from .._core.limits import MAX_EVENT_BYTES
from .._ledger import Ledger
from .._wire.codings import Undecodable, decoder_for
from .call import LiveCall


class PendingCall:
    """Copies a request body as it passes, and then begins the call's `LiveCall`."""

    def __init__(
        self, ledger: Ledger, labels: Mapping[str, str], content_encoding: str, strict: bool
    ) -> None:
        self._ledger = ledger
        self._labels = labels
        self._content_encoding = content_encoding
        self._strict = strict
        self._parts: list[bytes] = []
        self._size = 0
        self._call: LiveCall | None = None

    def add(self, part: object) -> None:
        if self._call is None and isinstance(part, bytes | bytearray | memoryview):
            self._size += len(part)
            if self._size <= MAX_EVENT_BYTES:
                self._parts.append(bytes(part))

    def begin(self) -> LiveCall:
        """The recording, begun now if it was not yet, with as much of the request as has come."""
        if self._call is None:
            try:
                self._call = self._record(self._body())
            except Undecodable as reason:
                self._call = self._record(None)
                fault = REQUEST_UNREADABLE.fault(f"The request is unreadable: {reason}")
                self._call.add_fault(fault)
            self._parts.clear()
        return self._call

    def _record(self, request: bytes | None) -> LiveCall:
        return LiveCall(self._ledger, request=request, labels=self._labels, strict=self._strict)

    def _body(self) -> bytes | None:
        if self._size > MAX_EVENT_BYTES:
            raise Undecodable(f"it is larger than {MAX_EVENT_BYTES >> 20} MiB")
        body = b"".join(self._parts)
        decode = decoder_for(self._content_encoding)
        return (decode(body) if decode else body) or None
