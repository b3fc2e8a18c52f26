"""A rollout's calls, one to a line."""

from .. import describe
from ..calls import ShownCall, short_id
from ..filters import ShownRollout
from ..text import count
from ..tree import Place
from .screen import Part, Screen, toned

_OUTCOMES = 10


def print_heading(screen: Screen, selection: ShownRollout) -> None:
    shown, size = len(selection.calls), selection.size
    screen.line(
        (selection.name, "bold"),
        (f"  {'' if shown == size else f'{shown:,} of '}{count(size, 'call')}  ", "dim"),
        *(toned(f"{word}  ") for word in describe.episode_words(selection.rollout)),
        *(f"{name} {value}  " for name, value in describe.episode_facts(selection.rollout)),
    )


def print_tree(screen: Screen, selection: ShownRollout) -> None:
    """Draw the tree if every call is selected. Otherwise list them, each naming its parent."""
    calls = selection.calls
    whole = len(calls) == selection.size
    if selection.label is not None or selection.size > 1:
        print_heading(screen, selection)
    width = 2 * max((call.place.lane for call in calls), default=0) + 2 if whole else 2
    for call in calls:
        gutter = _gutter(call.place) if whole else "-"
        screen.line(
            (gutter, "dim"),
            " ",
            (short_id(call.record.id), "bold"),
            " " * (width - len(gutter)),
            *_columns(call, name_parent=not whole),
            crop=True,
        )


def _gutter(place: Place) -> str:
    if place.forks:
        return "│ " * (place.lane - 1) + "├─●"
    return "│ " * place.lane + ("○" if place.begins else "●")


def _columns(call: ShownCall, *, name_parent: bool) -> list[Part]:
    parts: list[Part] = [(f" turn {call.place.turn:<4} ", "dim"), toned(call.link.kind, 11)]
    if name_parent:
        parts.append(f"{f'← {short_id(call.link.parent)}' if call.link.parent else '':<12}")
    for word in call.outcomes:
        parts += [toned(word), " "]
    parts.append(" " * (_OUTCOMES - len(" ".join(call.outcomes))))
    parts.append((f"{describe.size(call.record):>12}  ", "dim"))
    if speaker := describe.speaker(call):
        parts.append((f"({speaker}) ", "bold"))
    if trouble := describe.trouble(call):
        parts.append((f"[{trouble}] ", "yellow"))
    return [*parts, describe.preview(call.record)]
