"""The entry point."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from msgspec.structs import replace

from .._capture import Capture
from .._record import Record


def replay(
    source: str | os.PathLike[str] | bytes | IO[bytes],
    *,
    request: Mapping[str, Any] | bytes | str | None = None,
    labels: Mapping[str, str] | None = None,
    dialect: str | None = None,
    strict: bool = False,
) -> Iterator[Record]:
    """Yield the record of a saved response."""
    capture = Capture(request=request, labels=labels, dialect=dialect, strict=strict)
    if isinstance(source, str | os.PathLike):
        source = Path(source).read_bytes()
    capture.feed(source if isinstance(source, bytes) else source.read())
    yield replace(capture.close(), first_token_at=None, ended_at=None)
