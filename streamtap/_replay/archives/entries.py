"""One item of an archive's list."""

from typing import Any, NamedTuple

MAX_ENTRY_BYTES = 256 << 20
TOO_LARGE = f"it is larger than {MAX_ENTRY_BYTES >> 20} MiB"


class Entry(NamedTuple):
    line: int
    value: Any = None
    damage: str | None = None
    """Completes "unreadable, because ..."."""
