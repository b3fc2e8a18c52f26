"""Trouble with a log itself, which no record can carry."""

from collections import Counter
from collections.abc import Iterator
from typing import Literal, NamedTuple

from .._core.errors import Error

Level = Literal["error", "warning", "aside"]
"""`error`: a response may be lost. `aside`: this only adds the line to a finding."""

READABLE = (
    "replay reads response bodies (server-sent events or JSON), logs or JSON records that hold "
    "them, HAR files and VCR cassettes"
)
_LINES_NAMED = 5


class LogError(Error):
    """A log cannot be read, or holds no stream."""


class NoStream(LogError):
    """A file holds no stream. In a folder, that is to be expected."""


class LogWarning(UserWarning):
    """`replay` skipped part of a log. The message has the file, the line and the reason."""


class Notice(NamedTuple):
    message: str
    """It starts with the file, and the line if there is one."""
    level: Level


def refusal(what: str, remedy: str) -> LogError:
    return LogError(f"it is {what}; {remedy} ({READABLE})")


class Notices:
    """Gathers one log's trouble, so that a thing that happens a million times is said once."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._lines: dict[tuple[str, Level], list[int]] = {}
        self._details: dict[str, str] = {}
        self._calls: Counter[str] = Counter()

    @property
    def have_errors(self) -> bool:
        return bool(self._calls) or any(level == "error" for _, level in self._lines)

    def add(self, line: int, what: str, level: Level = "error", detail: str = "") -> None:
        """Only the first `detail` is kept, as each would make the notice a different one."""
        self._details.setdefault(what, detail and f". {detail}")
        lines = self._lines.setdefault((what, level), [])
        if len(lines) <= _LINES_NAMED and line not in lines:
            lines.append(line)

    def add_call(self, api: str) -> None:
        """Count a call to an API that no dialect reads."""
        self._calls[api] += 1

    def __iter__(self) -> Iterator[Notice]:
        for (what, level), (first, *others) in self._lines.items():
            more = ", ".join(map(str, others[: _LINES_NAMED - 1]))
            more += " and more" * (len(others) >= _LINES_NAMED)
            where = f"{self.name}, line {first}"
            also = more and f" (also at {more})"
            yield Notice(f"{where}: {what}{also}{self._details[what]}", level)
        if self._calls:
            calls = (f"{n:,} call{'s' * (n > 1)} to {api}" for api, n in self._calls.most_common())
            verb = "was" if self._calls.total() == 1 else "were"
            what = f"{', '.join(calls)} {verb} skipped, as no dialect reads that API"
            yield Notice(f"{self.name}: {what}", "error")
