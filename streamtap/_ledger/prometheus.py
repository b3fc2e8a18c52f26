"""A ledger's `Stats` as Prometheus metrics."""

from collections.abc import Iterator
from importlib import import_module
from typing import Any, NamedTuple

from .._core.errors import UsageError
from .ledger import Ledger
from .writer.stats import Stats


class _Metric(NamedTuple):
    name: str
    help: str
    field: str
    label: str | None = None
    """For a field that is a dict, what its keys are."""

    @property
    def is_counter(self) -> bool:
        return self.name.endswith("_total")

    def values(self, stats: Stats) -> list[tuple[list[str], int]]:
        value = getattr(stats, self.field)
        return [([key], n) for key, n in sorted(value.items())] if self.label else [([], value)]


_METRICS = (
    _Metric("streamtap_calls_total", "Ended calls, by weakest verdict.", "calls", "verdict"),
    _Metric("streamtap_findings_total", "Findings, by code.", "findings", "code"),
    _Metric("streamtap_supply_total", "Calls by what came of supply=.", "supply", "result"),
    _Metric("streamtap_records_lost_total", "Records that could not be stored.", "lost"),
    _Metric("streamtap_queue_records", "Records that wait to be stored.", "queued"),
    _Metric("streamtap_queue_bytes", "Roughly the memory that they hold.", "queued_bytes"),
)


class LedgerCollector:
    """Exposes `ledger.stats()` to Prometheus. It needs the `prometheus` extra, and opens no port.

    Register it once: `prometheus_client.REGISTRY.register(streamtap.LedgerCollector(ledger))`.
    """

    def __init__(self, ledger: Ledger) -> None:
        if not isinstance(ledger, Ledger):
            raise UsageError(f"LedgerCollector takes a Ledger, not {type(ledger).__name__}")
        try:
            import_module("prometheus_client")
        except ImportError as error:
            raise UsageError(
                "LedgerCollector needs prometheus_client: pip install 'streamtap[prometheus]'"
            ) from error
        self._ledger = ledger

    def collect(self) -> Iterator[Any]:
        """The metric families, as they stand. The registry calls this at each scrape."""
        return families_of(self._ledger.stats())


def families_of(stats: Stats) -> Iterator[Any]:
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

    for metric in _METRICS:
        kind = CounterMetricFamily if metric.is_counter else GaugeMetricFamily
        family = kind(metric.name, metric.help, labels=[metric.label] if metric.label else [])
        for labels, value in metric.values(stats):
            family.add_metric(labels, value)
        yield family
