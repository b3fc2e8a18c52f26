"""Trouble with a log itself, which no record can carry."""

from typing import Literal, NamedTuple

from .._core.errors import Error

Level = Literal["error", "warning", "aside"]
"""`error`: a response may be lost. `aside`: this only adds the line to a finding."""


class LogError(Error):
    """A log cannot be read, or holds no stream."""


class NoStream(LogError):
    """A file holds no stream. In a folder, that is to be expected."""


class LogWarning(UserWarning):
    """Part of a log was skipped."""


class Notice(NamedTuple):
    message: str
    """It starts with the file, and the line if there is one."""
    level: Level
