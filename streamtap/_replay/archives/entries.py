"""One item of an archive's list."""

from typing import Any, NamedTuple

from ..._core.limits import MAX_EXPERTS_EVENT_BYTES

MAX_ENTRY_BYTES = MAX_EXPERTS_EVENT_BYTES
TOO_LARGE = f"it is larger than {MAX_ENTRY_BYTES >> 20} MiB"


class ArchiveEntry(NamedTuple):
    line: int
    value: Any = None
    damage: str | None = None
    """Completes "unreadable, because ..."."""
