"""Reads the episodes of one group, with the few other records that bear on them.

An export sees the whole ledger, and so finds a call's second recording, or the other side of its
exchange, wherever that is filed. A follower must come to the same samples by looking them up.

An export cannot go this way too. It also trains on calls with no label, so it must find the
unlabelled twin of a call that has no response id, and only a pass over all of them does.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence

from .._calls.call import has_ids, side_of
from .._core.episodes import EpisodeState
from .._core.record import Record
from .._ledger.episodes.state import StartEntry, episode_from, is_a
from .._ledger.errors import warn
from .._ledger.format.episode_entries import EpisodeEntry
from .._ledger.format.marks import is_mark
from .._ledger.reader import Reader
from .._rollouts import Rollout, is_random, mark_repeats, rollouts
from .._rollouts.keys import exchange_key
from .cursor import Cursor
from .prune_mark import ahead_of_ledger, older_than_prune

# A stub may give every response one id, so a look-up by id has to stop somewhere.
_FEW_RECORDINGS = 4
_MANY_RECORDINGS = 1024


def state_of(episode: str, entries: Sequence[EpisodeEntry], finished: set[str]) -> EpisodeState:
    """For an episode that has not been handed out, and so cannot rightly have been pruned."""
    state = episode_from(entries, finished)
    if state is not None and state.pruned:
        raise older_than_prune()
    return state or EpisodeState(id=episode)  # its file has been moved away


def load_members(reader: Reader, cursor: Cursor, members: Sequence[str]) -> list[Rollout]:
    """`cursor` stands after the group."""
    to_come = {*cursor.episodes(), *members}

    def was_handed_out(episode: str) -> bool:
        return episode not in to_come and any(
            map(cursor.has_passed, reader.episode_entries(episode))
        )

    loaded = []
    for episode in members:
        if not (entries := reader.episode_entries(episode)):
            warn(f"episode {episode!r} is no longer in the ledger: was one of its files removed?")
        if _is_another_attempt(cursor, entries):
            raise ahead_of_ledger()
        records = list(reader.records(episode))
        state = state_of(episode, entries, _finished(records))
        unlabelled, elsewhere = _kin_of(reader, episode, records)
        rollout = _rollout(state, [*records, *unlabelled])
        # A cache can serve one reply to two episodes. The first to reach the trainer has it.
        for response, found in elsewhere.items():
            if found and is_random(response):
                others = _labels_with(reader, response, episode, found)
                mark_repeats(rollout, _first_trained(reader, others, was_handed_out))
        to_come.remove(episode)
        loaded.append(rollout)
    return loaded


def _is_another_attempt(cursor: Cursor, entries: Sequence[EpisodeEntry]) -> bool:
    """A restore took the episode that the cursor met, and its id has been used again since."""
    starts = [entry for entry in entries if entry.number and is_a(StartEntry, entry)]
    return bool(starts) and not any(map(cursor.has_passed, entries))


def _finished(records: Iterable[Record]) -> set[str]:
    return {record.id for record in records if not is_mark(record)}


def _rollout(state: EpisodeState, records: Iterable[Record]) -> Rollout:
    return next(rollout for rollout in rollouts(records, [state]) if rollout.id == state.id)


def _kin_of(
    reader: Reader, episode: str, own: list[Record]
) -> tuple[list[Record], dict[str, list[Record]]]:
    """The unlabelled records behind an episode's calls; and by response, all other recordings.

    A proxy may label one side of an exchange, or neither, and proxies stand in tiers. So the tokens
    can be several hops away: from a recording to another, to its exchange's other side, and so on.
    """
    known = {record.id: record for record in own}
    elsewhere: dict[str, list[Record]] = {}
    exchanges: set[str] = set()
    new = own
    while new:
        found: list[Record] = []
        for response in {r.response_id for r in new if r.response_id} - elsewhere.keys():
            elsewhere[response] = reader.other_recordings(response, episode, _FEW_RECORDINGS)
            found += (record for record in elsewhere[response] if "rollout" not in record.labels)
        for exchange in {half.labels["exchange"] for half in _lone_sides(new)} - exchanges:
            exchanges.add(exchange)
            found += reader.offering(None, exchange_key(exchange), display=True)
        new = [record for record in found if record.id not in known]
        known |= {record.id: record for record in new}
    unlabelled = [record for record in known.values() if "rollout" not in record.labels]
    return [*unlabelled, *_lost_sides(reader, list(known.values()))], elsewhere


def _lost_sides(reader: Reader, records: list[Record]) -> list[Record]:
    """The begin marks of unlabelled sides that have no record. No index finds those.

    Around an engine, every call is served with no upstream. So this search of the whole ledger is
    only for a side that cannot be the whole of its exchange.
    """
    exchanges = {
        half.labels["exchange"]
        for half in _lone_sides(records)
        if "rollout" in half.labels
        and (side_of(half) == "upstream" or (half.choices and not has_ids(half)))
    }
    if not exchanges:
        return []
    return [record for record in reader.records(None) if record.labels.get("exchange") in exchanges]


def _lone_sides(records: list[Record]) -> list[Record]:
    sides = [record for record in records if side_of(record)]
    known = {(record.labels["exchange"], side_of(record)) for record in sides}
    whole = {name for name, side in known if side == "served" and (name, "upstream") in known}
    return [record for record in sides if record.labels["exchange"] not in whole]


def _labels_with(reader: Reader, response: str, episode: str, few: list[Record]) -> Iterator[str]:
    """The other rollouts that have this response. It looks past `few` only if it is asked to."""
    yield from (record.labels["rollout"] for record in few if "rollout" in record.labels)
    if len(few) == _FEW_RECORDINGS:
        many = reader.other_recordings(response, episode, _MANY_RECORDINGS)
        yield from (record.labels["rollout"] for record in many if "rollout" in record.labels)


def _first_trained(
    reader: Reader, episodes: Iterable[str], was_handed_out: Callable[[str], bool]
) -> list[Rollout]:
    for episode in filter(was_handed_out, episodes):
        entries, records = reader.episode_entries(episode), list(reader.records(episode))
        state = episode_from(entries, _finished(records))
        if state and state.status == "finished" and not state.missing and not state.pruned:
            return [_rollout(state, records)]
    return []
