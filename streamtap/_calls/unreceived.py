"""Replies that a server sent in full, and that its client never got.

A server does not always notice that its client has timed out: a load balancer may keep the
connection open. If the client is tapped too, its record of that attempt has no response id, so it
cannot be matched with the server's. But such a client has a record of each reply that it did get.
So where it gave up on a request, a reply to that request which only the server recorded is not
shown to have arrived:

    the agent's records     Q1 timed out        Q1 -> "Used"
    the server's            Q1 -> "Never seen"  Q1 -> "Used"
"""

from collections.abc import Hashable, Iterator, Sequence

from .._core.record import Record
from .call import is_hole, side_of


def unreceived(recordings: Sequence[Sequence[Record]]) -> set[str]:
    """The ids of those served records. `recordings` has those of each call."""
    given_up = [record for same in recordings for record in same if _got_no_reply(record)]
    if not given_up:
        return set()
    by_agents = {_question(record) for record in given_up if side_of(record) is None}
    # The client may be a proxy, whose own served reply no one else has recorded either. So the
    # server in question must be shown to stand behind it, by a call that both ends recorded.
    between_tiers = [record for same in recordings for record in _proxys_ends(same)]
    by_proxies = set(map(_question, given_up)) & set(map(_question, between_tiers))
    outer = {r.labels["exchange"] for r in (*given_up, *between_tiers) if side_of(r)}
    found = set()
    for record in _recorded_by_server_alone(recordings):
        asked = _question(record)
        is_inner = record.labels["exchange"] not in outer
        if asked in by_agents or (is_inner and asked in by_proxies):
            found.add(record.id)
    return found


def _recorded_by_server_alone(recordings: Sequence[Sequence[Record]]) -> Iterator[Record]:
    """The served records of calls that neither an agent nor a proxy in front has recorded."""
    for same in recordings:
        if all(map(side_of, same)) and not _proxys_ends(same):
            yield from (record for record in same if side_of(record) == "served")


def _got_no_reply(record: Record) -> bool:
    """Without a label, nothing says that a request like its own is of the same client."""
    if record.status == "complete" or record.response_id is not None or is_hole(record):
        return False
    is_known = "rollout" in record.labels and record.conversation is not None
    return is_known and side_of(record) != "served"


def _proxys_ends(same: Sequence[Record]) -> list[Record]:
    """A proxy's recordings of a call that it made to another tapped server."""
    served = [r.labels["exchange"] for r in same if side_of(r) == "served"]
    upstream = (r for r in same if side_of(r) == "upstream")
    return [r for r in upstream if served and r.labels["exchange"] not in served]


def _question(record: Record) -> Hashable:
    asked = record.conversation
    content = asked and (asked.history.content, asked.system, asked.model, asked.media)
    return record.labels.get("rollout"), content
