"""One call in full: its link, its tokens and its findings."""

from collections.abc import Iterable

from rich.cells import cell_len

from ..._core.record import Choice, Record
from .. import describe
from ..calls import ShownCall, short_id
from ..drift import Pair, parting
from ..text import visible
from ..tokens import SHADES, Mark, Strip, Token, strips
from ..vocabulary import Vocabulary
from .screen import Part, Screen, toned

# Each sets both colours, so it reads the same on a light and on a dark terminal.
_SHADE_STYLES = (
    "",
    "color(16) on color(189)",
    "color(16) on color(117)",
    "color(16) on color(75)",
    "color(231) on color(20)",
)
_MARK_STYLES = {"gap": "bold red", "weights": "bold yellow"}


def print_call(screen: Screen, call: ShownCall, vocabulary: Vocabulary | None) -> None:
    record = call.record
    screen.line(
        (f"call {short_id(record.id)}  ", "bold"),
        toned(record.status),
        "  ",
        toned(call.link.kind),
    )
    rollout = [("rollout", record.labels["rollout"])] if "rollout" in record.labels else []
    _print_facts(screen, [*rollout, *describe.call_facts(call)])
    if explained := describe.link(call):
        screen.line()
        screen.line((f"{explained[0]}  ", "bold yellow"), explained[1])
        _print_pairs(screen, parting(call, vocabulary))
    for choice in record.choices:
        screen.line()
        _print_choice(screen, call, choice, vocabulary)
    if record.findings:
        screen.line()
    for finding in record.findings:
        screen.line((f"{finding.code}  ", "bold yellow"), describe.finding_text(record, finding))


def _print_facts(screen: Screen, facts: Iterable[describe.Fact]) -> None:
    for name, value in facts:
        first, *rest = value.split("\n") if name in ("text", "reasoning") else [value]
        screen.line((f"  {name:<12}", "dim"), first)
        for line in rest:
            screen.line(("│ ".rjust(14), "dim"), line)


def _print_pairs(screen: Screen, pairs: list[Pair]) -> None:
    if not pairs:
        return
    rows = [("", "parent", "this prompt")]
    rows += [(" " if same else "≠", _side(left), _side(right)) for left, right, same in pairs]
    width = max(cell_len(left) for _, left, _ in rows)
    for sign, left, right in rows:
        style = {"": "dim", "≠": "bold yellow"}.get(sign, "")
        screen.line((f"  {sign:1} {left}{' ' * (width - cell_len(left))}  │  {right}", style))


def _side(token: Token | None) -> str:
    return f"{token.position:<6}{token.id:>7} {_quoted(token.text)}" if token else ""


def _print_choice(
    screen: Screen, call: ShownCall, choice: Choice, vocabulary: Vocabulary | None
) -> None:
    aligned = "aligned" if choice.aligned else "not aligned"
    screen.line((f"choice {choice.index}  ", "bold"), toned(choice.verdict), f"  {aligned}")
    if reason := call.left_out.get(choice.index):
        screen.line((f"{reason}  ", "bold yellow"), describe.why_not_trained(reason))
    _print_facts(screen, [*describe.choice_facts(choice), *describe.passages(choice)])
    print_tokens(screen, call.record, choice, vocabulary)


def print_tokens(
    screen: Screen, record: Record, choice: Choice, vocabulary: Vocabulary | None
) -> None:
    for strip in strips(record, choice, vocabulary):
        screen.line()
        if strip.note:
            screen.line((strip.note, "dim"))
        (_print_shaded if screen.colored else _print_table)(screen, strip)


def _print_shaded(screen: Screen, strip: Strip) -> None:
    line: list[Part] = []
    for item in strip.items:
        if isinstance(item, Mark):
            line.append((f" ⟦{item.label}⟧ ", _MARK_STYLES[item.kind]))
            continue
        style = "underline" if item.shade is None else _SHADE_STYLES[item.shade]
        if item.text is None:
            line += [("?" if item.id is None else str(item.id), style), " "]
            continue
        line.append((item.text.replace("\n", "↵") or "∅", style))
        if item.text.endswith("\n"):
            screen.line(*line)
            line = []
    screen.line(*line)
    if any(isinstance(item, Token) and item.shade is not None for item in strip.items):
        legend = zip((f" {label} " for label in SHADES), _SHADE_STYLES, strict=True)
        screen.line()
        screen.line(("probability ", "dim"), *legend)


def _print_table(screen: Screen, strip: Strip) -> None:
    """Without colour, each token gets a line, and a bar stands for its shade."""
    screen.line(f"{'position':>10} {'id':>7} {'logprob':>9}       token")
    for item in strip.items:
        if isinstance(item, Mark):
            screen.line(f"  ⟦{item.label}⟧")
            continue
        id = "-" if item.id is None else item.id
        logprob = "-" if item.logprob is None else f"{item.logprob:.4f}"
        bar = "▪" * (item.shade or 0)
        screen.line(f"{item.place:>10} {id:>7} {logprob:>9} {bar:<4}  {_quoted(item.text)}")


def _quoted(text: str | None) -> str:
    return "" if text is None else f'"{visible(text)}"'
