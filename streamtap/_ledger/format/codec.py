"""Records, begin marks and raw calls as entries, and back."""

import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from ..._core.findings import MESSAGES_LOST
from ..._core.packed import TokenIds
from ..._core.record import Alternative, Choice, Record
from ..._core.values import MALFORMED, Blob, decode_json, encode_json, from_json, to_json
from ..errors import PROMPT_LOST, Damaged, noting_damage
from .bases import Bases
from .entries import Entry, Head, make_entry
from .messages import MessageReader, Rebuilt, StoredMessages
from .prompts import Piece, PromptReader, StoredPrompt, recent_pieces


class RawCall(NamedTuple):
    """The bytes of one call, as they went by."""

    request: bytes | None
    body: bytes


class _Body(msgspec.Struct):
    record: Record
    """Without what the other fields hold."""
    prompts: tuple[StoredPrompt, ...]
    """Each distinct prompt once."""
    prompt_of: tuple[int | None, ...]
    """A position in `prompts` for the record, and then for each choice."""
    display: Blob | None = None
    """A `_Display` for each choice, as compressed JSON. It would otherwise be most of a ledger."""
    messages: StoredMessages | None = None


class _Display(msgspec.Struct):
    tokens: tuple[str, ...] | None = None
    top_logprobs: tuple[tuple[Alternative, ...], ...] | None = None


_DISPLAYS = msgspec.json.Decoder(list[_Display])
_NO_IDS = TokenIds()
_NO_DISPLAY = _Display()


def encode_mark(mark: Record) -> Entry:
    return make_entry(Head("begin", mark.id, mark.labels.get("rollout")), to_json(mark))


def decode_mark(entry: Entry) -> Record:
    with _decoding():
        return from_json(entry.body(), Record)


def encode_raw(record: Record, raw: RawCall) -> Entry:
    parts = [None if part is None else zlib.compress(part, 1) for part in raw]
    return make_entry(Head("raw", record.id, record.labels.get("rollout")), to_json(parts))


def decode_raw(entry: Entry) -> RawCall:
    with _decoding():
        request, body = from_json(entry.body(), tuple[bytes | None, bytes])
        return RawCall(request and zlib.decompress(request), zlib.decompress(body))


def encode_record(record: Record, bases: Bases) -> Entry:
    """Later entries may borrow from this one, so drop `bases` unless it is then stored."""
    rollout, key = record.labels.get("rollout"), os.urandom(8).hex()
    prompts, prompt_of = _distinct_prompts(record)
    sequences = _sequences(record, prompt_of)
    stored = tuple(
        bases.store(
            rollout,
            prompt,
            {(key, at): ids for at, (used, ids) in enumerate(sequences) if used == number},
        )
        for number, prompt in enumerate(prompts)
    )
    bare = tuple(
        replace(choice, prompt_token_ids=None, tokens=None, top_logprobs=None)
        for choice in record.choices
    )
    rest = replace(record, prompt_token_ids=None, choices=bare, messages=None, tools=None)
    displays, messages = _pack_displays(record.choices), _store_messages(record, key, bases)
    tree = to_json(_Body(rest, stored, prompt_of, displays, messages))
    from_json(tree["record"], Record)  # refuse now what could not be read later
    return make_entry(Head("record", record.id, rollout, record.response_id, key), tree)


def _store_messages(record: Record, key: str, bases: Bases) -> StoredMessages | None:
    if record.messages is None:
        return None
    # Calls with no label share by their opening, or all of them would make one endless chain.
    opening = record.conversation and record.conversation.opening
    shared_with = record.labels.get("rollout", (opening,))
    return bases.messages.store(shared_with, key, record.messages, record.tools or ())


WithKey = Callable[[str], Entry | None]
"""Finds an entry by its key. It may raise `Damaged`."""


class EarlierEntries:
    """Gives a record what it borrows."""

    def __init__(self, with_key: WithKey, *, for_prefix: bool = False) -> None:
        """The search for a prefix reads the same few entries again and again, for their ids."""
        pieces = partial(_pieces_under, with_key)
        self.prompts = PromptReader(partial(recent_pieces, pieces) if for_prefix else pieces)
        self.messages = None if for_prefix else MessageReader(partial(_messages_under, with_key))


def _pieces_under(with_key: WithKey, key: str) -> list[Piece]:
    return _pieces(body) if (body := _body_under(with_key, key)) else []


def _messages_under(with_key: WithKey, key: str) -> StoredMessages | None:
    return body.messages if (body := _body_under(with_key, key)) else None


def _body_under(with_key: WithKey, key: str) -> _Body | None:
    # The read that passes a damaged entry reports it.
    with suppress(Damaged, *MALFORMED), noting_damage():
        if (entry := with_key(key)) is not None:
            return _decode_body(entry)
    return None


def decode_record(entry: Entry, earlier: EarlierEntries, *, display: bool = True) -> Record:
    """Without `display`, `tokens` and `top_logprobs` stay `None`. They cost the most to decode."""
    try:  # as `_decoding`, which would add a tenth to the time
        body = _decode_body(entry)
        rebuilt = [earlier.prompts.rebuild(prompt) for prompt in body.prompts]
        shared, *prompts = [None if at is None else rebuilt[at] for at in body.prompt_of]
        record = body.record
        displays = _unpack_displays(body.display if display else None, len(record.choices))
        choices = [
            replace(choice, prompt_token_ids=ids, tokens=it.tokens, top_logprobs=it.top_logprobs)
            for choice, ids, it in zip(record.choices, prompts, displays, strict=True)
        ]
        if entry.head.key is not None:
            earlier.prompts.remember(entry.head.key, _pieces(body))
            if body.messages is not None and earlier.messages is not None:
                record = _with_messages(
                    record, earlier.messages.rebuild(entry.head.key, body.messages)
                )
    except MALFORMED as error:
        raise Damaged(f"{error!s:.200}") from error
    findings = record.findings
    if any(prompt is None for prompt in rebuilt):
        findings += (PROMPT_LOST.finding("The entries that held this call's prompt are lost"),)
    return replace(record, prompt_token_ids=shared, choices=tuple(choices), findings=findings)


def _with_messages(record: Record, rebuilt: Rebuilt) -> Record:
    findings = record.findings
    if rebuilt.lost:
        what = f"An entry that held {rebuilt.lost} of this call's messages and tools is lost"
        findings += (MESSAGES_LOST.finding(what),)
    return replace(record, messages=rebuilt.messages, tools=rebuilt.tools, findings=findings)


def _decode_body(entry: Entry) -> _Body:
    return decode_json(bytes(entry.body_text()), _Body)


def _pieces(body: _Body) -> list[Piece]:
    """What a record's entry holds for later prompts to borrow."""
    pieces = []
    for used, ids in _sequences(body.record, body.prompt_of):
        prompt = StoredPrompt(_NO_IDS) if used is None else body.prompts[used]
        pieces.append(Piece(prompt.borrowed, prompt.ids.tobytes() + ids.tobytes()))
    return pieces


def _distinct_prompts(record: Record) -> tuple[list[TokenIds], tuple[int | None, ...]]:
    numbers: dict[bytes, int] = {}
    prompt_of = tuple(
        None if ids is None else numbers.setdefault(TokenIds(ids).tobytes(), len(numbers))
        for ids in (record.prompt_token_ids, *(c.prompt_token_ids for c in record.choices))
    )
    return [TokenIds.frombytes(ids) for ids in numbers], prompt_of


def _sequences(
    record: Record, prompt_of: tuple[int | None, ...]
) -> list[tuple[int | None, TokenIds]]:
    """Each choice's prompt number and sampled ids. A record with no choices counts as one."""
    shared, *own = prompt_of
    return [
        (shared if used is None else used, _packed(choice.token_ids))
        for choice, used in zip(record.choices, own, strict=True)
    ] or [(shared, _NO_IDS)]


def _packed(ids: TokenIds | None) -> TokenIds:
    """A record that was made by hand may hold a list."""
    return ids if type(ids) is TokenIds else TokenIds(ids or ())


def _pack_displays(choices: tuple[Choice, ...]) -> Blob | None:
    if all(choice.tokens is None and choice.top_logprobs is None for choice in choices):
        return None
    displays = [_Display(choice.tokens, choice.top_logprobs) for choice in choices]
    text = encode_json(displays)
    if b'"logprob":null' in text:  # null may be standing in for NaN
        text = msgspec.json.encode(to_json(displays))
    return Blob(zlib.compress(text, 1))


def _unpack_displays(packed: bytes | None, count: int) -> list[_Display]:
    if packed is None:
        return [_NO_DISPLAY] * count
    data = zlib.decompress(packed)
    if b'{"$' in data:
        return from_json(msgspec.json.decode(data), list[_Display])
    return _DISPLAYS.decode(data)


@contextmanager
def _decoding() -> Iterator[Any]:
    try:
        yield
    except MALFORMED as error:
        raise Damaged(f"{error!s:.200}") from error


def decode_outline(entry: Entry) -> Record:
    """A record without its prompts, `tokens` and `top_logprobs`. It needs no other entry."""
    with _decoding():
        return _decode_body(entry).record
