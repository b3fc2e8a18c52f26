"""What the caller asked of a replay."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from .._core.findings import REQUEST_UNREADABLE
from .._core.limits import MAX_EVENT_BYTES
from .._wire.dialects import DialectOption, dialect_named
from .._wire.dialects.base import BuiltinDialect, Dialect
from ..stages._capture import StagesHook
from ..stages._hosted import HostedCapture
from .round_trips import UnreadRequest

Body = Mapping[str, Any] | bytes | str | None


class Limits(NamedTuple):
    """What bounds the memory of a replay."""

    event_bytes: int = MAX_EVENT_BYTES
    silence_bytes: int = 32 << 20
    """Records wait behind an open response. If it is silent for so long, it is taken for cut."""
    waiting: int = 4096
    """So it is when this many wait."""


class Options(NamedTuple):
    request: Body
    labels: Mapping[str, str]
    dialect: DialectOption
    strict: bool
    stages: StagesHook | None = None
    limits: Limits = Limits()
    keep_messages: bool = False

    @property
    def own_dialect(self) -> type[Dialect] | None:
        """The dialect, if it is one of the user's, which detection would never find."""
        dialect = None if self.dialect is None else dialect_named(self.dialect)
        return None if dialect is None or issubclass(dialect, BuiltinDialect) else dialect

    def capture(self, http_status: int | None = None, request: Body = None) -> HostedCapture:
        """A request that was saved with its response wins over the one given for all."""
        capture = HostedCapture(
            request=None if isinstance(request, UnreadRequest) else request or self.request,
            labels=self.labels,
            dialect=self.dialect,
            http_status=http_status,
            strict=self.strict,
            stages=self.stages,
            keep_messages=self.keep_messages,
        )
        if isinstance(request, UnreadRequest):
            what = f"The request cannot be decoded: {request.decode()}"
            capture.add_fault(REQUEST_UNREADABLE.fault(what))
        return capture
