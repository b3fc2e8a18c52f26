"""The audit summary as the JSON that `assets/summary.js` draws."""

from collections import Counter
from collections.abc import Mapping, Sequence
from math import log
from statistics import median

from ..._training.advice import WARNINGS
from ..._training.summary import Summary
from ..calls import tone
from ..describe import duration
from ..text import count, percent
from .rows import Json

_BARS = 6
_BINS = 24
_SHORTEST_WAIT = 1e-4


def summary_data(summary: Summary, waits: Sequence[float]) -> Json:
    share = summary.trainable_share
    figures = [
        ("Calls", f"{summary.calls:,}"),
        ("Rollouts", f"{summary.rollouts:,}"),
        ("Sampled tokens", f"{summary.sampled_tokens:,}"),
        ("Trainable", "–" if share is None else percent(share)),
    ]
    continuing = sum(summary.links.values()) - summary.links.get("root", 0)
    drifted = f"{sum(summary.drift.values()):,} of {count(continuing, 'link')} drifted"
    versioned = f"{count(sum(summary.weight_versions.values()), 'token')} with a known version"
    charts = [
        _bars("Verdicts", summary.verdicts, count(sum(summary.verdicts.values()), "choice")),
        _bars("Drift by cause", summary.drift, drifted, "warn"),
        _bars("Tokens by weight version", summary.weight_versions, versioned, "plain"),
        _waits(waits),
    ]
    if summary.supply:
        asked = f"{count(sum(summary.supply.values()), 'call')} under supply"
        charts.append(_bars("Supply", summary.supply, asked))
    if summary.episodes:
        episodes = count(sum(summary.episodes.values()), "episode")
        charts.append(_bars("Episodes", summary.episodes, episodes))
    tallies = {
        "Tokens by model": summary.models,
        "Findings": summary.findings,
        "Tokens not trainable": summary.left_out_tokens,
        "Rollouts": {"incomplete": summary.incomplete_rollouts},
    }
    shown = [(title, list(t.items())) for title, t in tallies.items() if any(t.values())]
    warnings = [(code, n, WARNINGS.get(code, "")) for code, n in summary.warnings.items()]
    return {"figures": figures, "charts": charts, "tallies": shown, "warnings": warnings}


def _bars(title: str, table: Mapping[str, int], note: str, colour: str | None = None) -> Json:
    largest = dict(Counter(table).most_common(_BARS - (len(table) > _BARS)))
    bars = [(name, n, colour or tone(name)) for name, n in table.items() if name in largest]
    if others := len(table) - len(largest):
        bars.append((f"{others:,} others", sum(table.values()) - sum(largest.values()), "plain"))
    return {"title": title, "bars": bars, "spread": None, "note": note}


def _waits(waits: Sequence[float]) -> Json:
    chart: Json = {"title": "Time to first token", "bars": [], "spread": None}
    waits = [max(wait, _SHORTEST_WAIT) for wait in waits if 0 <= wait < 1e9]
    if not waits:
        return {**chart, "note": "Only live calls have times."}
    # A logarithmic axis, as one slow call would squeeze all others into a single bin.
    low = min(waits)
    high = max(*waits, low * 2)
    bins = Counter(min(int(_BINS * log(wait / low, high / low)), _BINS - 1) for wait in waits)
    starts = (low * (high / low) ** (at / _BINS) for at in range(_BINS))
    spread = {
        "bins": [(f"from {duration(start)}", bins[at]) for at, start in enumerate(starts)],
        "axis": [duration(low), duration(high)],
    }
    return {**chart, "spread": spread, "note": f"Median {duration(median(waits))}"}
