"""Reads a ledger or a saved log as rollouts."""

import warnings
from collections.abc import Iterator

from msgspec.structs import replace

from .._ledger import is_ledger
from .._ledger.reading import as_path
from .._replay import replay
from .._rollouts import Rollout, rollouts
from .._training.batches import parts, rollouts_of


def read_rollouts(path: str, label: str | None, damage: list[str]) -> Iterator[Rollout]:
    """With `label`, others may be passed over. Each part that is skipped is added to `damage`."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        if path != "-" and is_ledger(path):
            for part in parts(as_path(path)):
                if not part.stored_rollouts or label in (
                    None,
                    *(stored.rollout for stored in part.stored_rollouts),
                ):
                    yield from rollouts_of([part])
        else:
            # Numbered, as replayed ids are new each time and `--call` could never name one.
            numbered = enumerate(replay(path), 1)
            yield from rollouts(replace(r, id=str(n), started_at=n) for n, r in numbered)
    damage += dict.fromkeys(str(warning.message) for warning in caught)
