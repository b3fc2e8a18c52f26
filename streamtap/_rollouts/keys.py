"""Keys by which the few records that bear on a call are found, in a ledger too large to read.

A key only brings records together. What they have to do with each other is decided elsewhere, so a
collision costs time and nothing else. A key that is missing here changes a result.
"""

from collections.abc import Hashable, Iterator
from hashlib import sha256

from .._calls.call import Call, has_ids, messages_of, side_of
from .._calls.recordings import recording_keys
from .._core.record import Record
from . import weak_evidence
from .replies import SILENCE, GivenReply, firm_evidence, firm_keys, replies_of

# For splitting a ledger into sets of records that can be linked apart.


def kin_keys(record: Record) -> Iterator[Hashable]:
    """Records that share one of these may be the sides, or the recordings, of one call."""
    if "exchange" in record.labels:
        yield "exchange", record.labels["exchange"]
    yield from recording_keys(record)


def content_keys(record: Record) -> tuple[set[Hashable], set[Hashable]]:
    """What an unlabelled record offers, and what it seeks.

    Apart from tokens and `kin_keys`, one call's link rests on another only if it seeks a key that
    the other offers.
    """
    offers: set[Hashable] = set()
    seeks: set[Hashable] = set()
    call = Call.of(record)
    for reply in replies_of(call):
        offers.update(firm_keys(reply), weak_evidence.moved_keys(reply, related=False))
    if (asked := call.asked) is None:
        return offers, seeks
    offers.add(asked.history.content)
    seeks.update(
        evidence.key
        for evidence in (*firm_evidence(asked), *weak_evidence.moved_evidence(asked, related=False))
    )
    seeks.update(before for before, _ in asked.earlier_echoes)
    if asked.before_echo is not None:
        seeks.update((asked.opening, asked.before_echo.content))
    if asked.thread is not None:
        offers.add(asked.thread)
        seeks.add(asked.thread)
    return offers, seeks


# For an index of a ledger, which outlives the process and answers `prefix`.

KEYS_VERSION = 1
"""Raise it when `offered_keys` changes, so that stored indexes are built again."""


def offered_keys(record: Record) -> tuple[str, ...]:
    """The keys under which a record is to be found. It needs no prompt ids."""
    keys = list(_side_keys(record))
    if record.response_id is not None:
        keys.append(response_key(record.response_id))
    call = Call.of(record)
    for position in range(len(record.choices)):
        content = GivenReply(call, position).digests.content
        if call.asked is not None:
            keys.append(turn_key(call.asked.history.content, content))
        if content != SILENCE:
            keys.append(echo_key(content))
    if call.asked is not None and record.choices:
        keys.append(asked_key(call.asked.history.content))
    return tuple(dict.fromkeys(keys))


def needed_keys(record: Record) -> tuple[str, ...]:
    """The keys of the records that may hold this one's tokens, or show who got its reply."""
    return tuple(_side_keys(record)) if side_of(record) or not has_ids(record) else ()


def turn_key(history: str, reply: str) -> str:
    return f"t{history}{reply}"


def asked_key(history: str) -> str:
    return f"a{history}"


def echo_key(reply: str) -> str:
    return f"e{reply}"


def response_key(response_id: str) -> str:
    return _key("r", response_id)


def exchange_key(exchange: str) -> str:
    return _key("x", exchange)


def _side_keys(record: Record) -> Iterator[str]:
    if side_of(record):
        yield exchange_key(record.labels["exchange"])
    if record.response_id is not None:
        asked = messages_of(record)
        yield _key("c", f"{asked and asked.history.content} {record.response_id}")


def _key(kind: str, name: str) -> str:
    return kind + sha256(name.encode("utf-8", "surrogatepass")).hexdigest()[:32]
