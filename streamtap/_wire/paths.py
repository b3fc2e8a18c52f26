"""Which HTTP calls are generations, and in which dialect. Each dialect lists its own paths."""

import re

from .dialects import DIALECTS, DialectOption, dialect_named
from .dialects.base import Dialect


def is_generation(method: str, path: str, dialect: DialectOption = None) -> bool:
    """Whether this is a call to a model, in a built-in dialect or in `dialect`."""
    return method == "POST" and dialect_at(path, dialect) is not None


def dialect_at(path: str, also: DialectOption = None) -> type[Dialect] | None:
    """The dialect that a path leads to, among the built-in ones and `also`, which comes first."""
    if also is not None and _longest_ending(own := dialect_named(also), path):
        return own
    # `/api/generate` is Ollama's, though SGLang's `/generate` fits it too.
    best = max(DIALECTS, key=lambda dialect: _longest_ending(dialect, path))
    return best if _longest_ending(best, path) else None


def dialect_to_force(path: str, dialect: DialectOption) -> type[Dialect] | None:
    """What a client's or an app's `dialect=` means for one call. `None` leaves it to detection.

    A client that speaks a dialect of the user's may make ordinary Chat calls as well, so a dialect
    that names its paths holds for those alone.
    """
    if dialect is None:
        return None
    chosen = dialect_named(dialect)
    return chosen if not chosen.paths or dialect_at(path, chosen) is chosen else None


def _longest_ending(dialect: type[Dialect], path: str) -> int:
    """Only the end is matched, as gateways and cloud hosts put their own prefix before it."""
    path, longest = path.removesuffix("/"), 0
    for ending in dialect.paths:
        if isinstance(ending, re.Pattern):
            found = ending.search(path)
            longest = max(longest, len(found[0]) if found and found.end() == len(path) else 0)
        elif path.endswith(ending.removesuffix("/")):
            longest = max(longest, len(ending))
    return longest
