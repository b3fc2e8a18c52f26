"""The entries that say what became of an episode. Here they are only kept in order.

A follower must be able to say how far it has read, and a file's name or an offset will not do:
files are renamed, compressed, joined and pruned. So each entry carries its position, a `number`
that rises within its `stream`. In a folder each writer has a stream of its own, as writers share
nothing. A SQLite file has one stream for all, and so has a sink.

A stream's name begins with the ledger's id, which a writer takes from the streams that are there
already. Two that begin an empty folder at once each make one up, so a ledger may have several.
"""

import os
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ..._core.values import to_json
from .entries import Entry, Head, make_entry

EPISODE = "episode"
"""Their `kind`."""
RETIRED = "retired"
"""The `kind` of what `prune` leaves of a stream. It is found by its `retired_key`."""


class EpisodeEntry(NamedTuple):
    stream: str
    number: int
    """From 1, with gaps where a write failed or an entry was pruned. 0 if no follower needs it."""
    rollout: str | None
    """`None` for an entry about the ledger itself."""
    body: Any
    """As JSON: `values.from_json` gives it back its type."""
    id: str = ""
    file: int = 0
    """Equal for the entries that one reader finds in one file."""

    @property
    def ledger(self) -> str:
        return ledger_of(self.stream)


def ledger_of(stream: str) -> str:
    return stream.partition(".")[0]


def new_stream(existing: Iterable[str]) -> str:
    ledger = min(map(ledger_of, existing), default=None) or os.urandom(6).hex()
    return f"{ledger}.{os.urandom(6).hex()}"


def draft_entry(rollout: str | None, body: Any, *, numbered: bool) -> Entry:
    """An entry to which the store has yet to give a position."""
    head = Head(EPISODE, os.urandom(8).hex(), rollout, number=None if numbered else 0)
    return make_entry(head, to_json(body))


def unnumbered_entry(ledger: str, rollout: str | None, body: Any) -> Entry:
    """One that no follower has to pass, such as a tombstone. It is in no writer's stream."""
    return draft_entry(rollout, body, numbered=False).with_head(stream=ledger)


def retired_entry(stream: str, body: Any) -> Entry:
    return make_entry(Head(RETIRED, os.urandom(8).hex(), key=retired_key(stream)), to_json(body))


def retired_key(stream: str) -> str:
    return f"retired:{stream}"


def positioned(drafts: Iterable[Entry], stream: str, last: int) -> tuple[list[Entry], int]:
    """The drafts as the next entries of `stream`, and its last number after them."""
    entries = []
    for draft in drafts:
        last += (numbered := draft.head.number is None)
        entries.append(draft.with_head(stream=stream, number=last if numbered else 0))
    return entries, last


def episode_entries_in(entries: Iterable[Entry], kind: str = EPISODE) -> Iterator[EpisodeEntry]:
    """Each once. A file and its copy hold the same ones."""
    seen = set()
    for entry in entries:
        if (head := entry.head).kind == kind and head.id not in seen:
            seen.add(head.id)
            position = head.stream or "", head.number or 0
            yield EpisodeEntry(*position, head.rollout, entry.body(), head.id, entry.file)
