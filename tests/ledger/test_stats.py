import prometheus_client
import pytest
from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families

import streamtap
from tests.records import record

from .stores import write_to
from .test_failures import StalledSink

EXACT = record([1], [2])
SHORT = record([1], [2], count=5)
MIXED = replace(record([1], [2]), choices=EXACT.choices + SHORT.choices, supply="supplied")
EMPTY = streamtap.Record(id="empty", findings=(streamtap.Finding('an "odd"\ncode', ""),))


def samples(text):
    families = text_string_to_metric_families(text)
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def test_calls_are_counted_by_their_weakest_verdict_while_they_wait():
    with streamtap.Ledger(sink := StalledSink(), commit_timeout=0) as ledger:
        assert ledger.stats() == streamtap.Stats()
        write_to(ledger, [EXACT, SHORT, MIXED, EMPTY])
        waiting = ledger.stats()
        sink.gate.set()
    assert waiting.calls == {"exact": 1, "partial": 2, "absent": 1}
    assert waiting.findings == {f.code: 1 for f in SHORT.findings + EMPTY.findings}
    assert (waiting.supply, waiting.queued) == ({"supplied": 1}, 4) and waiting.queued_bytes
    assert ledger.stats() == replace(waiting, queued=0, queued_bytes=0)


def test_prometheus_gets_the_same_with_the_client_and_without():
    sink, registry = StalledSink(), prometheus_client.CollectorRegistry()
    sink.write = lambda marks, records: 1 / 0
    with (
        pytest.raises(streamtap.Error, match="2 records were lost"),
        streamtap.Ledger(sink) as ledger,
    ):
        registry.register(streamtap.LedgerCollector(ledger))
        write_to(ledger, [EXACT, EMPTY])
    scraped = samples(prometheus_client.generate_latest(registry).decode())
    assert scraped == {
        ("streamtap_calls_total", "exact"): 1,
        ("streamtap_calls_total", "absent"): 1,
        ("streamtap_findings_total", 'an "odd"\ncode'): 1,
        ("streamtap_records_lost_total",): 2,
        ("streamtap_queue_records",): 0,
        ("streamtap_queue_bytes",): 0,
    }
