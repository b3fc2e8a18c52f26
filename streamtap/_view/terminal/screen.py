"""The one way to the terminal. Text goes in as plain strings, so none is ever read as markup."""

import os
from typing import NoReturn, TextIO

from rich.console import Console
from rich.text import Text

from ..calls import tone
from ..text import visible

Part = str | tuple[str, str]
"""Text, or text and its style."""

_STYLES = {"good": "cyan", "plain": "", "warn": "bold yellow", "bad": "bold red"}


class _Console(Console):
    def on_broken_pipe(self) -> NoReturn:
        raise BrokenPipeError  # rich would exit with a status of its own


class Screen:
    def __init__(self, file: TextIO) -> None:
        # Under NO_COLOR rich would still write bold and dim.
        colors = None if os.environ.get("NO_COLOR") else "auto"
        self._console = _Console(file=file, color_system=colors)  # type: ignore[arg-type]
        self._file = file
        self.colored = self._console.color_system is not None

    def line(self, *parts: Part, crop: bool = False) -> None:
        """Print one line. With `crop`, a terminal does not wrap it; a pipe always gets it whole."""
        styled = [(part, "") if isinstance(part, str) else part for part in parts]
        safe = [(self._encodable(visible(text)), style) for text, style in styled]
        if not self.colored and not self._console.is_terminal:
            print("".join(text for text, _ in safe).rstrip(), file=self._file)  # far quicker
            return
        text = Text.assemble(*safe)
        if crop and self._console.is_terminal:
            text.truncate(self._console.width, overflow="ellipsis")
        self._console.print(text, soft_wrap=True)

    def _encodable(self, text: str) -> str:
        encoding = self._console.encoding
        return text.encode(encoding, "backslashreplace").decode(encoding)


def toned(word: str, width: int = 0) -> Part:
    """A verdict, a status or a link's kind, in its colour."""
    return word.ljust(width), _STYLES[tone(word.strip())]
