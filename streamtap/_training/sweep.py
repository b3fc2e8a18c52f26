"""One pass over a ledger's rollouts, which audit and export share."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from .._core.workers import ordered_map
from .._ledger import Sink
from .._ledger.errors import noting_damage
from .._rollouts import Rollout
from .batches import Part, batches, rollouts_of
from .census import Census
from .decisions import require_one_model
from .selection import Choices, Policy, select
from .summary import Summary

T = TypeVar("T")
Select = Callable[[Rollout, Policy, str | None], Choices[Any]]
Render = Callable[[Any], T]
Write = Callable[[Sequence[T]], object]


def sweep(
    ledger: Path | Sink,
    policy: Policy,
    executor: Executor | None,
    render: Render[T] | None = None,
    write: Write[T] = len,
    select: Select = select,
) -> Summary:
    """Sum up every rollout. Each sample is rendered in a worker, and written here, in order."""
    total = Census()
    results = ordered_map(partial(_task, policy, render, select), batches(ledger), executor)
    with noting_damage() as damage, closing(results):
        for rendered, census in results:
            total.merge(census)
            if render is not None:
                require_one_model(total.models)
            write(rendered)
    total.add_damage(damage)
    return total.summary()


def _task(
    policy: Policy, render: Render[T] | None, select: Select, batch: list[Part]
) -> tuple[list[T], Census]:
    census = Census()
    with noting_damage() as damage:
        # Each step is done for the whole batch, which keeps its code in the CPU's cache.
        rollouts = list(rollouts_of(batch, display=False))
        selected = [select(rollout, policy, None) for rollout in rollouts]
        for rollout, chosen in zip(rollouts, selected, strict=True):
            census.add(rollout, chosen)
        rendered = [render(it) for chosen in selected for it in chosen.branches] if render else []
    census.add_damage(damage)
    return rendered, census
