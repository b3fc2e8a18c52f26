"""Makes untrusted text safe to show."""

import re

# C0, DEL and C1 drive a terminal. Bidi controls and line separators rearrange what is around
# them. A lone surrogate cannot be encoded.
_UNSAFE = re.compile(
    r"[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)


def visible(text: str, *, keep: str = "") -> str:
    """Spell out each unsafe character as Python would, but for those in `keep`."""
    return _UNSAFE.sub(lambda found: found[0] if found[0] in keep else ascii(found[0])[1:-1], text)


def clip(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def figure(value: float) -> str:
    """Short, but 100.1 and 100.2 stay apart however large they are."""
    return f"{value:.4f}".rstrip("0").rstrip(".") if 1 <= abs(value) < 1e15 else f"{value:.4g}"


def percent(share: float) -> str:
    """Never rounded up to all of it."""
    return f"{min(share, 0.999) if share < 1 else share:.1%}".replace(".0%", "%")
