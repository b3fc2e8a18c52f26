"""Who wrote a JSON record, going by the fields that loggers and log shippers add."""

import re
from functools import lru_cache
from typing import Any, Literal, NamedTuple

_PROCESS = re.compile(
    r"(?:container|pod)[_.-]?(?:id|name)?|logStream(?:Name)?|_?pid|(?:req|request)[_-]?id", re.I
)
_STATEMENT = re.compile(
    r"stream|source|tag|host(?:name)?|logger(?:_?name)?|level(?:name)?|severity|priority"
    r"|caller|module|func(?:name)?|lineno|thread(?:_?name)?"
    r"|(?:trace|conn|connection|call|stream|thread)[_-]?id",
    re.I,
)
_GROUPS = frozenset({"kubernetes", "docker", "attrs", "resource", "labels", "stream", "container"})

Process = tuple[tuple[str, str], ...]
"""Keys and their values."""


class Author(NamedTuple):
    process: Process = ()
    """The container, process or request. No response has events from two."""
    statement: str = ""
    """The logger, level and so on. A response may come from several, but one event does not."""

    def then(self, inner: "Author") -> "Author":
        return Author(self.process + inner.process, self.statement + inner.statement)


def author_of(record: dict[str, Any], depth: int = 2) -> Author:
    author = Author()
    for key, value in record.items():
        if isinstance(value, dict):
            if depth and key in _GROUPS:
                author = author.then(author_of(value, depth - 1))
        elif (kind := _kind_of(key)) and isinstance(value, str | int):
            named = ((key, str(value)),)
            author = author.then(Author(named) if kind == "process" else Author((), f"{value} "))
    return author


def may_be_the_same(one: Process, other: Process) -> bool:
    """A program may put its request's id on some lines only, so a missing key shows nothing."""
    if one == other:
        return True
    shared = dict(one).keys() & dict(other).keys()
    return [p for p in one if p[0] in shared] == [p for p in other if p[0] in shared]


@lru_cache(maxsize=1024)
def _kind_of(key: str) -> Literal["process", "statement"] | None:
    if _PROCESS.fullmatch(key):
        return "process"
    return "statement" if _STATEMENT.fullmatch(key) else None
