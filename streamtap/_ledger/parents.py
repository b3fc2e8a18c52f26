"""Finds the call that a request continues, at a cost that follows the request and not the ledger.

Only the records that offer one of the request's keys are read. What decides among them is
`PrefixSearch`. Nothing here holds a lock, so no rollout waits for another.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import islice

from .._core.record import Record
from .._rollouts.prefix import Match, Prefix, PrefixSearch, needed_keys, offered_keys
from .format.marks import is_mark
from .reader import Reader


def find_parent(
    search: PrefixSearch, rollout: str | None, reader: Reader, queued: Sequence[Record]
) -> Match:
    """`queued` must be taken before `reader` is opened, or a record could slip between the two."""
    queued = [record for record in queued if not is_mark(record)]
    if rollout is None and (named := search.previous_response_id) is not None:
        labels = {r.labels.get("rollout") for r in queued if r.response_id == named}
        labels = (labels | reader.rollouts_with_response(named)) - {None}
        if len(labels) > 1:
            return Match(Prefix(reason="parent_ambiguous"))
        rollout = next(iter(labels), None)

    @cache
    def waiting(label: str | None) -> list[tuple[Record, tuple[str, ...]]]:
        return [(r, offered_keys(r)) for r in queued if r.labels.get("rollout") == label]

    def offering(key: str, label: str | None = rollout) -> Iterator[Record]:
        yield from (record for record, keys in waiting(label) if key in keys)
        yield from reader.offering(label, key)

    def other_sides(key: str) -> Iterator[Record]:
        """A proxy in another process may have recorded the same call, with no label."""
        for label in dict.fromkeys([rollout, None]):
            yield from offering(key, label)

    match = search.match(_with_needed((r for k in search.keys for r in offering(k)), other_sides))
    if match.prefix.reason == "parent_not_found" and search.wider_key is not None:
        match = search.match(_with_needed(offering(search.wider_key), other_sides))
    if match.prefix.reason == "parent_not_found" and search.echo_key is not None:
        whole = (record for record in offering(search.echo_key) if record.status == "complete")
        hinted = search.match(_with_needed(islice(whole, 1), other_sides))
        # One record can make the reason more precise. It can never show that it has no rival.
        return match if hinted.prefix else hinted
    return match


def _with_needed(
    records: Iterable[Record], offering: Callable[[str], Iterable[Record]]
) -> Iterable[Record]:
    """The records and all that they need, such as the other side of a proxy."""
    found = {record.id: record for record in records}
    asked: set[str] = set()
    while keys := {key for record in found.values() for key in needed_keys(record)} - asked:
        asked |= keys
        found = {record.id: record for key in keys for record in offering(key)} | found
    return found.values()
