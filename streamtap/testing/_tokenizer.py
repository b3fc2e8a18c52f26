"""A tiny reversible tokenizer: 256 bytes, the chat template's marks, and a few words.

Like a real one, it splits a rare character over several tokens, and can spell one text with
different ids. No piece spans a mark, so the ids before a mark never depend on what follows it.
"""

import re
from collections.abc import Iterable

from .._core.errors import UsageError

ROLES = {role: f"<|{role}|>" for role in ("system", "user", "assistant", "tool")}
END = "<|end|>"
THINK, THINK_END = "<think>", "</think>"
CALL, ARGUMENTS, CALL_END = "<tool_call>", "<|arguments|>", "</tool_call>"
MARKS = (*ROLES.values(), END, THINK, THINK_END, CALL, ARGUMENTS, CALL_END)

ADJECTIVES = ("quiet", "bright", "small", "green", "early", "swift", "patient", "curious")
NOUNS = ("river", "fox", "stone", "cloud", "lamp", "garden", "ship", "bird", "road", "tree")
VERBS = ("finds", "follows", "passes", "watches", "meets", "crosses", "greets", "leaves")
_OTHER_WORDS = ("The", "the", "Hello", "world", "is", "and", "of", "to", "in", "it", "you", "Let")
_WORDS = (*ADJECTIVES, *NOUNS, *VERBS, *_OTHER_WORDS, "me", "think", "about")

_PIECES = (
    *(bytes([byte]) for byte in range(256)),
    *(piece.encode() for piece in (*MARKS, *_WORDS, *(f" {word}" for word in _WORDS))),
)
VOCABULARY_SIZE = len(_PIECES)
_IDS = {piece: token_id for token_id, piece in enumerate(_PIECES)}
_LONGEST_PIECE = re.compile(
    b"|".join([*map(re.escape, sorted(_PIECES[256:], key=len, reverse=True)), b"."]), re.DOTALL
)


def encode(text: str) -> list[int]:
    return [_IDS[piece] for piece in _LONGEST_PIECE.findall(text.encode(errors="replace"))]


def decode(token_ids: Iterable[int]) -> str:
    return b"".join(map(piece_of, token_ids)).decode(errors="replace")


def piece_of(token_id: int) -> bytes:
    if not 0 <= token_id < VOCABULARY_SIZE:
        raise UsageError(f"token id {token_id} is outside the stub's {VOCABULARY_SIZE} tokens")
    return _PIECES[token_id]
