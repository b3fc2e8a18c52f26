"""A rollout's whole conversation. A bar precedes every line of text, so none can pose as ours."""

from .. import describe
from ..calls import ShownCall, short_id
from ..filters import ShownRollout
from ..transcript import NOTE, Message
from ..vocabulary import Vocabulary
from .call import print_tokens
from .screen import Part, Screen, toned
from .tree import print_heading


def print_transcript(
    screen: Screen, selection: ShownRollout, vocabulary: Vocabulary | None, *, tokens: bool
) -> bool:
    """Returns whether every prompt could be read."""
    print_heading(screen, selection)
    prompts = selection.prompts(vocabulary)
    for call in selection.calls:
        indent = "    " * call.place.lane
        screen.line()
        screen.line(indent, *_turn_line(call))
        for message in prompts[call.record.id] or ():
            _print_message(screen, indent, message)
        _print_reply(screen, indent, call, vocabulary, tokens)
    screen.line()
    return all(prompts[call.record.id] is not None for call in selection.calls)


def _turn_line(call: ShownCall) -> list[Part]:
    notes = [describe.speaker(call), "side branch" * call.place.forks, call.link.cause]
    return [
        (f"── turn {call.place.turn}  {short_id(call.record.id)}  ", "bold"),
        *(toned(f"{word}  ") for word in (call.link.kind, *call.outcomes)),
        (f"{describe.size(call.record)}  ", "dim"),
        (", ".join(filter(None, [*notes, *call.codes])), "yellow"),
    ]


def _print_message(screen: Screen, indent: str, message: Message) -> None:
    if message.role == NOTE:
        screen.line(indent, (f"⟦{message.text}⟧", "yellow"))
    else:
        screen.line(indent, (message.heading, "bold"))
        _print_text(screen, (f"{indent}│ ", "dim"), message.text)


def _print_reply(
    screen: Screen, indent: str, call: ShownCall, vocabulary: Vocabulary | None, tokens: bool
) -> None:
    record = call.record
    for choice in record.choices:
        reason = call.left_out.get(choice.index)
        mark = (f"not trained: {reason}", "bold yellow") if reason else ("trained", "cyan")
        bar = (f"{indent}│ ", "dim") if reason else (f"{indent}┃ ", "cyan")
        speaker = f"assistant, choice {choice.index}" if len(record.choices) > 1 else "assistant"
        for name, text in list(describe.passages(choice)) or [("text", "")]:
            heading = speaker if name == "text" else f"{speaker} {name}"
            screen.line(indent, (f"{heading}  ", "bold"), mark)
            _print_text(screen, bar, text)
        if tokens:
            print_tokens(screen, record, choice, vocabulary)
    if record.error:
        screen.line(indent, ("error", "bold red"))
        _print_text(screen, (f"{indent}│ ", "dim"), record.error.message)


def _print_text(screen: Screen, bar: Part, text: str) -> None:
    for line in text.strip("\n").split("\n"):
        screen.line(bar, line.removesuffix("\r").expandtabs(4))
