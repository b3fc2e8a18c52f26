"""What each call's prompt adds to its conversation. With the replies, that is all the model saw.

Every request repeats the history, so a call shows only what it has beyond its parent:

    parent  [task]                   -> A1
    call    [task, A1, result]       shows   result
    call    [summary, A1, result]    shows   a note of the change, summary, result

An edit of an old message can leave a call with an earlier parent, or none. It is then set against
the call whose reply it echoes last. Failing that, it leaves out the opening that it shares with an
earlier call. So a transcript grows with a conversation's length, and not with its square.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from difflib import SequenceMatcher
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

from .._core.findings import MESSAGES_LOST
from .._core.packed import TokenIds
from .._core.record import Choice, Record
from .._rollouts.tokens import shared_length
from .._wire.conversation.as_chat import reply_as_chat
from .calls import ShownCall, short_id
from .text import clip, count
from .vocabulary import Vocabulary

HOW_TO_SEE_PROMPTS = (
    "Some prompts' text was not kept. Record with `keep_messages=True` or `--keep-messages`, "
    "or pass --tokenizer to spell out their ids."
)
NOTE = "note"
"""The role of what we say ourselves."""

Json = dict[str, Any]

_TOOL_SUMMARY = 160
_MEDIA = {"image_url": "image", "input_audio": "audio", "video_url": "video", "audio_url": "audio"}


class Message(NamedTuple):
    role: str
    """A role of Chat's; `tools` for their list; `prompt` for ids that were spelt out; or `NOTE`."""
    text: str
    name: str = ""
    """Of the tool that gave a result."""
    rewritten: bool = False
    """The agent put it into the history that the model had already seen."""

    @property
    def heading(self) -> str:
        return " ".join(filter(None, [self.role, self.name, "(rewritten)" * self.rewritten]))


class Transcript:
    """Of one rollout. Give it each call after its parent."""

    def __init__(self, vocabulary: Vocabulary | None) -> None:
        self._vocabulary = vocabulary
        self._numbers: dict[Any, int] = {}
        """One for each distinct message, as numbers are quick to compare."""
        self._requests: dict[str, list[int]] = {}
        self._repliers: dict[int, str] = {}
        """The latest call that gave each reply."""
        self._openings: dict[int, str] = {}
        """The first call whose request began with some messages, by their running hash."""
        self._tools_shown: Any = None
        self._tool_names: dict[str, str] = {}

    def prompt(self, call: ShownCall) -> list[Message] | None:
        """`None` if there is no way to read it."""
        record = call.record
        self._tool_names |= {tool.id: tool.name for tool in _continued(call).tool_calls}
        if record.messages is not None:
            added = [*self._tools(call), *self._added(call, record.messages)]
            return _despite_damage(added) if _is_damaged(call) else added
        if self._vocabulary and (ids := _prompt_ids(record)):
            return list(_spelled(call, ids, self._vocabulary))
        return None

    def _tools(self, call: ShownCall) -> Iterator[Message]:
        tools = call.record.tools
        before = call.parent.tools if call.parent else self._tools_shown
        if tools and tools != before:
            self._tools_shown = tools
            yield Message("tools", "\n".join(map(_tool_line, tools)), rewritten=bool(call.parent))
        elif before and not tools and call.parent:
            yield Message(NOTE, "This call has no tools.")

    def _added(self, call: ShownCall, messages: Sequence[Json]) -> list[Message]:
        record = call.record
        self._tool_names |= {id: name for it in messages for id, name, _ in _tool_calls(it)}
        own = self._requests[record.id] = [self._number(it) for it in messages]
        turns = [at for at, message in enumerate(messages) if message.get("role") == "assistant"]
        history = self._history(call, own, turns)
        self._repliers |= {self._number(reply_as_chat(it)): record.id for it in record.choices}
        shared, first_asker = self._opening(record.id, own)

        if record.conversation and record.conversation.is_stateful:
            # The server holds the history. Only the instructions come again with each request.
            repeats_instructions = shared and messages[0].get("role") in ("system", "developer")
            return [self._read(it) for it in messages[1 if repeats_instructions else 0 :]]
        if history is not None:
            # What follows the last model turn is new, even if an old message has the same words.
            new = turns[-1] + 1 if turns else len(own)
            changes = self._changes(history, own[:new], messages)
            return [*changes, *map(self._read, messages[new:])]
        note = f"It begins as {short_id(first_asker)} does: {count(shared, 'message')}."
        return [Message(NOTE, note)] * bool(shared) + [self._read(it) for it in messages[shared:]]

    def _history(self, call: ShownCall, own: list[int], turns: list[int]) -> list[int] | None:
        """The messages that the reader has seen lead up to this call."""
        last_turn = own[turns[-1]] if turns else None
        of_parent = None
        if (asked := self._requests.get(call.link.parent or "")) is not None:
            # If the ids extend, the model saw its own reply, however the agent spelt the echo.
            is_proven = call.link.kind == "extends" and len(asked) in turns
            reply = own[len(asked)] if is_proven else self._number(reply_as_chat(_continued(call)))
            of_parent = [*asked, reply]
            if reply == last_turn:
                return of_parent
        if last_turn is not None and last_turn in self._repliers:
            return [*self._requests[self._repliers[last_turn]], last_turn]
        return of_parent

    def _opening(self, id: str, own: list[int]) -> tuple[int, str]:
        """How many messages it shares with the start of an earlier request, and whose that is."""
        openings = list(accumulate(own, lambda before, it: hash((before, it)), initial=-2))[1:]
        shared = sum(opening in self._openings for opening in openings)
        self._openings |= dict.fromkeys(openings[shared:], id)
        return shared, self._openings[openings[shared - 1]] if shared else id

    def _changes(
        self, history: list[int], own: list[int], messages: Sequence[Json]
    ) -> Iterator[Message]:
        if own[: len(history)] == history:
            yield from map(self._read, messages[len(history) : len(own)])
            return
        matcher = SequenceMatcher(None, history, own, autojunk=False)
        for change, old_start, old_end, start, end in matcher.get_opcodes():
            if change != "equal":
                yield Message(NOTE, _describe_change(old_start, old_end - old_start, end - start))
                yield from (self._read(it)._replace(rewritten=True) for it in messages[start:end])

    def _number(self, message: Json) -> int:
        return self._numbers.setdefault(_essence(message), len(self._numbers))

    def _read(self, message: Json) -> Message:
        reasoning = message.get("reasoning_content")
        parts = [reasoning and f"Reasoning: {reasoning}", _text_of(message.get("content"))]
        parts += [f"{name}({arguments})" for _, name, arguments in _tool_calls(message)]
        name = self._tool_names.get(str(message.get("tool_call_id"))) or message.get("name")
        return Message(str(message.get("role")), "\n".join(filter(None, parts)), str(name or ""))


def prompts_of(
    calls: Iterable[ShownCall], vocabulary: Vocabulary | None
) -> dict[str, list[Message] | None]:
    """For all the calls of a rollout, in the order of its tree, by their ids."""
    transcript = Transcript(vocabulary)
    return {call.record.id: transcript.prompt(call) for call in calls}


def _is_damaged(call: ShownCall) -> bool:
    records = filter(None, [call.record, call.parent])
    return any(it.code == MESSAGES_LOST.code for record in records for it in record.findings)


def _despite_damage(added: list[Message]) -> list[Message]:
    """A gap in the history is then no sign that the agent rewrote it."""
    note = Message(NOTE, "Some messages up to here were lost to damage.")
    return [note, *(it._replace(rewritten=False) for it in added if it.role != NOTE)]


def _describe_change(at: int, removed: int, added: int) -> str:
    if not added:
        change = f"removed {count(removed, 'message')}"
    elif not removed:
        change = f"inserted {count(added, 'message')}"
    else:
        change = f"replaced {count(removed, 'message')} with {added:,}"
    return f"The agent rewrote its history: at message {at + 1:,}, it {change}."


def _continued(call: ShownCall) -> Choice:
    """The parent's reply."""
    choices = call.parent.choices if call.parent else ()
    return next((it for it in choices if it.index == call.link.parent_choice), Choice(index=0))


def _essence(message: Json) -> Any:
    """Without what a client may change as it echoes: reasoning, spacing at the ends, call ids."""
    content = message.get("content") or ""
    words = content.strip() if isinstance(content, str) else repr(content)
    calls = tuple((name, _respelled(arguments)) for _, name, arguments in _tool_calls(message))
    return str(message.get("role")), words, calls


@lru_cache(maxsize=4096)  # each later request holds the same arguments again
def _respelled(arguments: str) -> str:
    try:
        return json.dumps(json.loads(arguments), sort_keys=True)
    except (ValueError, RecursionError):
        return arguments


def _tool_calls(message: Json) -> list[tuple[str, str, str]]:
    """The id, the name and the arguments of each."""
    calls = ((call.get("id"), call.get("function", {})) for call in message.get("tool_calls") or ())
    return [(str(id), str(it.get("name")), str(it.get("arguments"))) for id, it in calls]


def _text_of(content: Any) -> str:
    if not isinstance(content, list | tuple):
        return str(content or "")
    return "\n".join(map(_text_of_part, content))


def _text_of_part(part: Json) -> str:
    kind = str(part.get("type"))
    return str(part.get("text")) if kind == "text" else f"[{clip(_MEDIA.get(kind, kind), 40)}]"


def _tool_line(tool: Json) -> str:
    function = tool.get("function") or tool
    parameters = function.get("parameters")
    names = parameters.get("properties") if isinstance(parameters, dict) else None
    signature = f"({', '.join(names if isinstance(names, dict) else ())})"
    summary = clip(" ".join(str(function.get("description") or "").split()), _TOOL_SUMMARY)
    return f"{function.get('name') or tool.get('type')}{signature}  {summary}".rstrip()


def _prompt_ids(record: Record) -> TokenIds | None:
    return record.prompt_token_ids or next((it.prompt_token_ids for it in record.choices), None)


def _spelled(call: ShownCall, ids: TokenIds, vocabulary: Vocabulary) -> Iterator[Message]:
    shared = 0
    if call.parent is not None:
        reply = _continued(call)
        before = (reply.prompt_token_ids or call.parent.prompt_token_ids, reply.token_ids)
        shared = shared_length(b"".join(part.tobytes() for part in before if part), ids.tobytes())
        if call.link.kind != "extends":
            yield Message(NOTE, f"From position {shared:,} on, where it leaves its parent's ids.")
    if shared < len(ids):
        yield Message("prompt", vocabulary.text(ids[shared:]))
