"""The page's messages and replies. Each text is there once, however many episodes have it."""

from collections.abc import Iterable

_CHARACTERS = 3_000_000

Ends = tuple[str, int, str]
"""The beginning of a text, how many characters are left out, and its end."""


class Texts:
    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}
        self._favoured: set[str] = set()

    def add(self, text: str, *, favoured: bool) -> int:
        """Returns its place in `data`."""
        if favoured:
            self._favoured.add(text)
        return self._numbers.setdefault(text, len(self._numbers))

    def data(self) -> list[Ends]:
        """If they do not all fit, the longest lose their middles. The favoured get half or more."""
        favoured = [len(text) for text in self._favoured]
        others = [len(text) for text in self._numbers if text not in self._favoured]
        for_favoured = fair_limit(favoured, max(_CHARACTERS - sum(others), _CHARACTERS // 2))
        for_others = fair_limit(others, max(_CHARACTERS - sum(favoured), _CHARACTERS // 2))
        return [
            _ends(text, for_favoured if text in self._favoured else for_others)
            for text in self._numbers
        ]


def fair_limit(sizes: Iterable[int], room: int) -> int:
    """The largest limit under which all fit. The small stay whole, and the large share the rest."""
    ascending = sorted(sizes)
    for at, size in enumerate(ascending):
        if size > (share := room // (len(ascending) - at)):
            return share
        room -= size
    return max(ascending, default=0) + room


def _ends(text: str, longest: int) -> Ends:
    if len(text) <= longest:
        return text, 0, ""
    half = longest // 2
    return text[:half], len(text) - 2 * half, text[len(text) - half :]
