"""Puts the page together."""

import html
import json
from base64 import b64encode
from hashlib import sha256
from importlib.resources import files
from string import Template
from typing import Any

from ..._training.census import Census
from ..filters import Filters
from ..source import Source
from ..text import count, visible
from ..tokens import SHADES
from ..transcript import HOW_TO_SEE_PROMPTS
from ..vocabulary import Vocabulary
from .budget import Budget, Plan
from .charts import summary_data
from .episodes import Episodes, outline_of
from .rows import Json, Rows
from .texts import Ends

_STYLES = ("theme", "summary", "episodes", "calls", "tokens")
_SCRIPTS = ("dom", "summary", "episodes", "tools", "tokens", "calls", "search", "main")
_MAX_DAMAGE_NOTICES = 5


def render_page(
    title: str, source: Source, filters: Filters, vocabulary: Vocabulary | None
) -> str | None:
    """`None` if the filters select nothing."""
    census, budget, waits = Census(), Budget(), []
    for selection in filters.read(source):
        census.add(selection.rollout)
        budget.add(outline_of(selection), selection.calls)
        records = selection.rollout.records
        waits += [r.first_token_at - r.started_at for r in records if r.first_token_at is not None]
    if not budget.outlines:
        return None
    plan, episodes = budget.plan(), Episodes(budget.outlines)
    calls, texts, all_readable = _read_calls(source, filters, plan, vocabulary)
    notices = [plan.notice, None if all_readable else HOW_TO_SEE_PROMPTS, *_damage(source)]
    flags = filters.as_flags()
    data = {
        "summary": summary_data(census.summary(), waits),
        "steps": episodes.steps(),
        "curves": episodes.curves(),
        "groups": episodes.groups(),
        "scope": flags and _scope(flags, budget.calls, len(budget.outlines)),
        "calls": budget.calls,
        "notices": list(filter(None, notices)),
        "shades": SHADES,
        "texts": texts,
        "rollouts": [
            episodes.heading(outline) | {"calls": calls.get(outline.id, [])}
            for outline in sorted(budget.outlines, key=lambda it: it.began)
            if outline.id in plan.rooms
        ],
    }
    return _document(title, data)


def _read_calls(
    source: Source, filters: Filters, plan: Plan, vocabulary: Vocabulary | None
) -> tuple[dict[str, list[Json]], list[Ends], bool]:
    """The rows of each rollout, the texts that they name, and whether each prompt can be read."""
    rows, calls, all_readable = Rows(vocabulary), {}, True
    wanted = {id for id, rooms in plan.rooms.items() if rooms}
    for selection in filters.select(it for it in source.rollouts(wanted) if it.id in wanted):
        rooms, prompts = plan.rooms[selection.rollout.id], selection.prompts(vocabulary)
        all_readable &= None not in prompts.values()
        calls[selection.rollout.id] = [
            rows.row(call, prompts[call.record.id] or [], rooms[call.row])
            for call in selection.calls
            if call.row in rooms
        ]
    return calls, rows.texts.data(), all_readable


def _damage(source: Source) -> list[str]:
    notices = list(source.damage)
    if (extra := len(notices) - _MAX_DAMAGE_NOTICES) > 0:
        notices[_MAX_DAMAGE_NOTICES:] = [f"{extra:,} more damaged parts were skipped."]
    return notices


def _document(title: str, data: Json) -> str:
    text = json.dumps(_made_visible(data), separators=(",", ":"), ensure_ascii=False)
    style = "".join(_asset(f"{name}.css") for name in _STYLES)
    script = "".join(_asset(f"{name}.js") for name in _SCRIPTS)
    return Template(_asset("page.html")).substitute(
        title=html.escape(visible(title)),
        policy=f"default-src 'none'; style-src {_hash(style)}; script-src {_hash(script)}",
        style=style,
        script=script,
        # With no `<` in it, nothing can end the element that holds the data.
        data=text.replace("<", "\\u003c"),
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
