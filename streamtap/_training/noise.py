"""Tells rounding from a fault, in the gaps between recorded logprobs and an engine's scores.

An engine samples token by token, and scores in one pass. In half precision the two round
differently, by an amount that depends on the model, so no fixed bound serves. But rounding has a
look of its own, and a run shows how large its own is:

    rounding                    every token a little off, up or down, by about the same amount
    a wrong id or context       a few tokens far beyond the rest
    a wrong temperature         every token off in a way that its logprob predicts
    shifted logprobs            every token far off
"""

import math
from collections.abc import Sequence
from statistics import median

_FLOOR = 0.1
"""No gap up to this is a fault, and in full precision every larger one is."""
_CEILING = 0.25
"""A typical gap above this is not rounding. A small model's in bfloat16 is an eighth of it."""
_UNCERTAIN = -0.1
"""Rounding hardly moves a token that is all but certain, so only those below this show it."""
_FEWEST_TOKENS = 20
_MARGIN = 4
"""If gaps fall off exponentially, the largest of n is about log2(n) medians. This is added."""


class Noise:
    """The typical gap of a run, and the largest that it explains."""

    def __init__(self) -> None:
        self._medians: list[tuple[float, int]] = []
        """Of each reply's gaps, with their number."""
        self._tokens = 0
        # Sums for a line through the differences (d), over the logprobs (x).
        self._x = self._xx = self._d = self._dd = self._xd = 0.0

    def add(self, pairs: Sequence[tuple[float, float]]) -> None:
        """Take the recorded and the scored logprob of each token of one reply."""
        telling = [(a, b) for a, b in pairs if a < _UNCERTAIN and math.isfinite(a - b)]
        if not telling:
            return
        self._medians.append((median(abs(a - b) for a, b in telling), len(telling)))
        self._tokens += len(telling)
        for recorded, scored in telling:
            x, d = (recorded + scored) / 2, recorded - scored
            self._x += x
            self._xx += x * x
            self._d += d
            self._dd += d * d
            self._xd += x * d

    def typical_gap(self) -> float | None:
        """A median of medians, which neither a few bad tokens nor a few bad replies can raise."""
        if self._tokens < _FEWEST_TOKENS:
            return None
        passed = 0
        for gap, tokens in sorted(self._medians):
            passed += tokens
            if 2 * passed >= self._tokens:
                return gap
        return None

    def objection(self) -> str | None:
        """Why the gaps cannot be put down to rounding, if they cannot."""
        if (typical := self.typical_gap()) is None:
            return "too few tokens were compared to measure the noise"
        if typical > _CEILING:
            return f"a typical gap of {typical:.2g} is too large to be rounding"
        if typical > 0 and self._predictable_share() > 0.5:
            return "the gaps lean one way or follow the logprobs, which rounding does not"
        return None

    def tolerance(self) -> float:
        """The largest gap that passes."""
        if self.objection() is not None:
            return _FLOOR
        return max(_FLOOR, (self.typical_gap() or 0.0) * (math.log2(self._tokens) + _MARGIN))

    def _predictable_share(self) -> float:
        """How much of the squared differences an offset and a scale of the logprobs explain."""
        by_offset = self._d**2 / self._tokens
        spread = self._xx - self._x**2 / self._tokens
        covariance = self._xd - self._x * self._d / self._tokens
        by_scale = covariance**2 / spread if spread > 1e-6 else 0.0
        return (by_offset + by_scale) / self._dd
