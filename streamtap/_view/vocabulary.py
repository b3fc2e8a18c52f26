"""Turns ids into text with a local tokenizer. For display only."""

from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from .._core.errors import Error, UsageError

_BROKEN = "\ufffd"
# A character has at most four bytes, but a token may end one character and begin the next.
_LONGEST_SPLIT = 8


class Vocabulary:
    """The pieces of a `tokenizer.json`, given as that file or as its folder."""

    def __init__(self, path: Path) -> None:
        self._tokenizer = _load(path / "tokenizer.json" if path.is_dir() else path)
        self._pieces: dict[int, str | None] = {}
        # SentencePiece drops the space before a text's first token, so another goes before it.
        lead = self._tokenizer.token_to_id("a")
        self._lead = [] if lead is None else [lead]
        self._lead_size = len(self._tokenizer.decode(self._lead))

    def piece(self, id: int) -> str | None:
        """The text of one id, or `None` if the tokenizer has no such id."""
        if id not in self._pieces:
            known = self._tokenizer.id_to_token(id) is not None
            self._pieces[id] = self._decode([id]) if known else None
        return self._pieces[id]

    def pieces(self, ids: Sequence[int]) -> list[str | None]:
        """The text of each id. A character that is split over several goes to the last of them."""
        pieces = [self.piece(id) for id in ids]
        for start, piece in enumerate(pieces):
            if piece and piece.endswith(_BROKEN):
                self._mend(ids, pieces, start)
        return pieces

    def text(self, ids: Sequence[int]) -> str:
        """An id that the tokenizer does not have is shown as its number."""
        runs = groupby(ids, key=lambda id: self.piece(id) is not None)
        return "".join(
            self._decode(list(run)) if known else "".join(f"⟦{id}⟧" for id in run)
            for known, run in runs
        )

    def _mend(self, ids: Sequence[int], pieces: list[str | None], start: int) -> None:
        for last in range(start + 1, min(start + _LONGEST_SPLIT, len(ids))):
            if _BROKEN not in (pieces[last] or ""):
                return
            text = self._decode(ids[start : last + 1])
            if _BROKEN not in text:
                pieces[start : last + 1] = [*[""] * (last - start), text]
                return

    def _decode(self, ids: Sequence[int]) -> str:
        text: str = self._tokenizer.decode([*self._lead, *ids], skip_special_tokens=False)
        return text[self._lead_size :]


def _load(path: Path) -> Any:
    try:
        from tokenizers import Tokenizer
    except ImportError as error:
        raise Error("--tokenizer needs an extra: pip install 'streamtap[tokenizer]'") from error
    if not path.is_file():
        raise UsageError(f"there is no tokenizer at {path}: name a local tokenizer.json")
    try:
        tokenizer = Tokenizer.from_file(str(path))
        # From tokenizers 1.0 on, only a compiled tokenizer can decode.
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    except Exception as error:  # the library raises nothing narrower
        raise UsageError(f"{path} is not a tokenizer.json: {error}") from error
