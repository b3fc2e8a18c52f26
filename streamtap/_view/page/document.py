"""Puts the page together."""

import html
import json
from base64 import b64encode
from collections.abc import Iterable
from hashlib import sha256
from importlib.resources import files
from string import Template
from typing import Any

from ..._training.census import Census
from ..filters import ShownRollout
from ..text import count, visible
from ..tokens import SHADES
from ..vocabulary import Vocabulary
from .budget import Budget
from .charts import summary_data
from .episodes import Episodes

_STYLES = ("theme", "summary", "episodes", "calls", "tokens")
_SCRIPTS = ("dom", "summary", "episodes", "tokens", "calls", "main")
_MAX_DAMAGE_NOTICES = 5


def render_page(
    title: str,
    flags: str,
    selections: Iterable[ShownRollout],
    vocabulary: Vocabulary | None,
    damage: list[str],
) -> str | None:
    """`None` if nothing is selected. `flags` are the filters that chose the selections.

    `damage` is read only once the selections have been.
    """
    census, episodes, budget, waits = Census(), Episodes(), Budget(), []
    for selection in selections:
        census.add(selection.rollout)
        episodes.add(selection.rollout)
        records = selection.rollout.records
        waits += [r.first_token_at - r.started_at for r in records if r.first_token_at is not None]
        budget.add(selection)
    summary = census.summary()
    if not summary.rollouts:
        return None
    rollouts, notices = budget.spend(vocabulary)
    notices += damage[:_MAX_DAMAGE_NOTICES]
    if len(damage) > _MAX_DAMAGE_NOTICES:
        notices.append(f"{len(damage) - _MAX_DAMAGE_NOTICES:,} more damaged parts were skipped.")
    data = {
        "summary": summary_data(summary, waits),
        "curve": episodes.curve(),
        "groups": episodes.groups(),
        "scope": flags and _scope(flags, budget.calls, summary.rollouts),
        "calls": budget.calls,
        "notices": notices,
        "shades": SHADES,
        "rollouts": rollouts,
    }
    style = "".join(_asset(f"{name}.css") for name in _STYLES)
    script = "".join(_asset(f"{name}.js") for name in _SCRIPTS)
    return Template(_asset("page.html")).substitute(
        title=html.escape(visible(title)),
        policy=f"default-src 'none'; style-src {_hash(style)}; script-src {_hash(script)}",
        style=style,
        script=script,
        # With no `<` in it, nothing can end the element that holds the data.
        data=json.dumps(_made_visible(data), separators=(",", ":")).replace("<", "\\u003c"),
    )


def _scope(flags: str, calls: int, rollouts: int) -> str:
    return (
        f"Filtered by {flags}. The figures are not those of the whole run, but of the "
        f"{count(rollouts, 'rollout')} with the {count(calls, 'call')} that matched."
    )


def _asset(name: str) -> str:
    return (files(__package__) / "assets" / name).read_text("utf-8")


def _hash(text: str) -> str:
    return f"'sha256-{b64encode(sha256(text.encode()).digest()).decode()}'"


def _made_visible(value: Any) -> Any:
    if isinstance(value, str):
        return visible(value, keep="\n\t")
    if isinstance(value, list | tuple):
        return [_made_visible(item) for item in value]
    if isinstance(value, dict):
        return {key: _made_visible(item) for key, item in value.items()}
    return value
