"""Finds, in an engine's rendering of a request, the ids that come after the model's last turn.

It knows no template and no tokenizer. It compares renderings of conversations that differ in
known ways (see `variants`). With ChatML, for example:

    real      ... Paris. <|im_end|> \\n <|im_start|> user \\n And Peru? <|im_end|> ...
    stand-in  ...      7 <|im_end|> \\n <|im_start|> user \\n And Peru? <|im_end|> ...
    marked    ...      7 <|im_end|> \\n <|im_start|> user \\n 7 And Peru? <|im_end|> ...
                         ^ start                           ^ end

From `start` on, no id depends on the old text, and at `end` the new text begins. What lies between
is the *seam*: the template's own ids, which close one turn and open the next. Only there is it safe
to look for the token that ended the reply. Past `end`, the same token closes the user's message,
and a cut made there would delete that message.
"""

from collections.abc import Sequence
from typing import NamedTuple


class NoSupply(Exception):
    """There is doubt, so the request goes without ids. The argument is for `Record.supply`."""


class Seam(NamedTuple):
    """The range from `start` to `end` in the real rendering, or in enough of its end."""

    real: list[int]
    start: int
    end: int

    def after(self, closer: int) -> list[int]:
        """What follows a reply that ended by sampling `closer`."""
        seam = self.real[self.start : self.end]
        if closer not in seam:
            raise NoSupply("closer_missing")
        if seam.count(closer) > 1:
            raise NoSupply("closer_repeated")
        return self.real[self.start + seam.index(closer) + 1 :]

    def after_text(self, stand_in: list[int], other_ending: list[int]) -> list[int]:
        """All that follows the reply's text, the template's closer included.

        The two renderings differ in the reply's last character alone, so what they share at their
        ends is just that. The real one has to share it too.
        """
        position = len(self.real) - shared_end(stand_in, other_ending)
        if not self.start <= position < self.end:
            raise NoSupply("closer_missing")
        return self.real[position:]


def find_seam(real: list[int], stand_in: list[int], marked: list[int]) -> Seam:
    """The seam is empty if old text comes after new, as when a template moves the system prompt."""
    start = len(real) - shared_end(real, stand_in)
    end = len(real) - len(stand_in) + shared_start(stand_in, marked)
    if stand_in == marked or start >= end:
        raise NoSupply("no_seam")
    return Seam(real, start, end)


def shared_start(a: Sequence[int], b: Sequence[int]) -> int:
    """It bisects, as comparing slices is far quicker than a loop over a long prompt."""
    shared, at_most = 0, min(len(a), len(b))
    while shared < at_most:
        middle = (shared + at_most + 1) // 2
        if a[shared:middle] == b[shared:middle]:
            shared = middle
        else:
            at_most = middle - 1
    return shared


def shared_end(a: list[int], b: list[int]) -> int:
    length = min(len(a), len(b))
    return shared_start(a[: -length - 1 : -1], b[: -length - 1 : -1])
