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


class Author(NamedTuple):
    process: str = ""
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
            said = f"{value} "
            author = author.then(Author(said) if kind == "process" else Author("", said))
    return author


@lru_cache(maxsize=1024)
def _kind_of(key: str) -> Literal["process", "statement"] | None:
    if _PROCESS.fullmatch(key):
        return "process"
    return "statement" if _STATEMENT.fullmatch(key) else None
