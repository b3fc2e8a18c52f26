"""Puts the page together."""

import html
import json
from base64 import b64encode
from collections.abc import Iterable
from hashlib import sha256
from importlib.resources import files
from string import Template
from typing import Any

from ..._training.summary import Summary, combine, summarize
from ..filters import Selection
from ..text import visible
from ..tokens import SHADES
from ..vocabulary import Vocabulary
from .budget import Budget
from .charts import summary_data

_STYLES = ("theme", "summary", "calls", "tokens")
_SCRIPTS = ("dom", "summary", "tokens", "calls", "main")
_MAX_DAMAGE_NOTICES = 5


def render_page(
    title: str, selections: Iterable[Selection], vocabulary: Vocabulary | None, damage: list[str]
) -> str | None:
    """`None` if nothing is selected. `damage` is read only once the selections have been."""
    summary, budget, waits = Summary(), Budget(), []
    for selection in selections:
        summary = combine([summary, summarize([selection.rollout])])
        records = selection.rollout.records
        waits += [r.first_token_at - r.started_at for r in records if r.first_token_at is not None]
        budget.add(selection)
    if not summary.calls:
        return None
    rollouts, notices = budget.spend(vocabulary)
    if budget.calls < summary.calls:
        notices.append("The figures count every call of the rollouts that the filters chose from.")
    notices += damage[:_MAX_DAMAGE_NOTICES]
    if len(damage) > _MAX_DAMAGE_NOTICES:
        notices.append(f"{len(damage) - _MAX_DAMAGE_NOTICES:,} more damaged parts were skipped.")
    data = {
        "summary": summary_data(summary, waits),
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
