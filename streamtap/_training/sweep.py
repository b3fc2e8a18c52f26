"""One pass over a ledger's rollouts, which audit and export share."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TypeVar

from .._core.workers import ordered_map
from .._ledger.errors import noting_damage
from .._rollouts import Rollout, Sample
from .batches import Part, batches, rollouts_of
from .summary import Policy, Summary, combine, select

T = TypeVar("T")
Render = Callable[[Rollout, Sample], T]


def sweep(
    ledger: Path,
    policy: Policy,
    executor: Executor | None,
    render: Render[T] | None = None,
    write: Callable[[Sequence[T]], object] = len,
) -> Summary:
    """Sum up every rollout. Each sample is rendered in a worker, and written here, in order."""
    total = Summary()
    results = ordered_map(partial(_task, policy, render), batches(ledger), executor)
    with noting_damage() as damage, closing(results):
        for rendered, summary in results:
            write(rendered)
            total = combine([total, summary])
    return combine([Summary(damage=tuple(damage)), total])


def _task(policy: Policy, render: Render[T] | None, batch: list[Part]) -> tuple[list[T], Summary]:
    rendered: list[T] = []
    summaries = []
    with noting_damage() as damage:
        for rollout in rollouts_of(batch):
            samples, summary = select(rollout, policy)
            summaries.append(summary)
            rendered += (render(rollout, sample) for sample in samples if render)
    return rendered, combine([*summaries, Summary(damage=tuple(damage))])
