"""What `/metrics` says: the ledger's counts, and the gateway's own."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from msgspec import Struct
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from .._ledger import Stats
from .._ledger.prometheus import families_of

CONTENT_TYPE = b"text/plain; version=0.0.4; charset=utf-8"


class Share(Struct):
    """One worker's counts."""

    stats: Stats
    counts: list[tuple[tuple[str, str], int]]
    """Those of `Settings.counts`."""


class _Metric(NamedTuple):
    key: str
    name: str
    help: str
    label: str | None = None
    values: tuple[str, ...] = ("",)


_METRICS = (
    _Metric(
        "episodes",
        "streamtap_episodes_total",
        "Episodes that the trainer's routes started or ended.",
        "status",
        ("started", "finished", "failed"),
    ),
    _Metric(
        "tokens",
        "streamtap_tokens_total",
        "Tokens of ended calls, by the engine's count.",
        "kind",
        ("prompt", "completion"),
    ),
    _Metric("held", "streamtap_held_calls", "Calls that are waiting out a trouble now."),
    _Metric("held_total", "streamtap_calls_held_total", "Calls that have had to."),
    _Metric(
        "aborts",
        "streamtap_aborts_total",
        "Replies that the engine aborted, by what came of it.",
        "outcome",
        ("continued", "asked_again", "failed"),
    ),
)


def as_text(shares: Sequence[Share]) -> bytes:
    return generate_latest(_Total(shares))


class _Total:
    def __init__(self, shares: Sequence[Share]) -> None:
        self._shares = shares

    def collect(self) -> Iterator[Any]:
        yield from families_of(_sum_of([share.stats for share in self._shares]))
        counts = sum((Counter(dict(share.counts)) for share in self._shares), Counter())
        for metric in _METRICS:
            kind = CounterMetricFamily if metric.name.endswith("_total") else GaugeMetricFamily
            family = kind(metric.name, metric.help, labels=[metric.label] if metric.label else [])
            for value in metric.values:
                family.add_metric([value], counts[metric.key, value])
            yield family


def _sum_of(shares: list[Stats]) -> Stats:
    total: dict[str, Any] = {}
    for name in Stats.__struct_fields__:
        values = [getattr(share, name) for share in shares]
        is_table = isinstance(values[0], dict)
        total[name] = dict(sum(map(Counter, values), Counter())) if is_table else sum(values)
    return Stats(**total)
