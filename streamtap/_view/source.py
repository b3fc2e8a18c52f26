"""Reads a ledger or a saved log as rollouts."""

import warnings
from collections.abc import Container, Iterator
from functools import cached_property

from msgspec.structs import replace

from .._ledger import is_ledger
from .._ledger.reading import as_path
from .._replay import replay
from .._rollouts import Rollout, rollouts
from .._training.batches import parts, rollouts_of


class Source:
    """It can be read more than once, even if it is standard input."""

    def __init__(self, path: str, *, messages: bool) -> None:
        """`messages`: whether a log's are needed. They can take as much memory as the log."""
        self._path, self._messages = path, messages
        self.damage: dict[str, None] = {}
        """A message for each part that was skipped."""

    def rollouts(self, labels: Container[str] | None = None) -> Iterator[Rollout]:
        """With `labels`, the rollouts that have another may be passed over."""
        with warnings.catch_warnings(record=True, action="always") as caught:
            if self._path != "-" and is_ledger(self._path):
                for part in parts(as_path(self._path)):
                    names = [stored.rollout for stored in part.stored_rollouts]
                    is_wanted = labels is None or any(name in labels for name in names)
                    if is_wanted or part.records:
                        yield from rollouts_of([part])
            else:
                yield from self._replayed
        self.damage |= dict.fromkeys(str(warning.message) for warning in caught)

    @cached_property
    def _replayed(self) -> list[Rollout]:
        # Numbered, as replayed ids are new each time and `--call` could never name one.
        numbered = enumerate(replay(self._path, keep_messages=self._messages), 1)
        return list(rollouts(replace(r, id=str(n), started_at=n) for n, r in numbered))
