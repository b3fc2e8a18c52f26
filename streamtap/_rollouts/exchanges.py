"""Turns records into calls: each call once, and the two sides of a proxy's exchange as one.

Proxies can stand in tiers. The upstream call of one is then the served call of the next, so each
exchange is joined from the inside out.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from .._core.labels import is_aside
from .._core.record import Record
from .._wire.dialects.choices.endings import CONTEXT_ONLY
from .calls import Call, began, client_left, has_ids, side_of
from .joining import join
from .recordings import by_call, distinct, fullness
from .sources import Chain, Served, chains_of, find_sources, find_unworded_sources


def calls_of(records: Iterable[Record]) -> list[Call]:
    """In the order in which they began."""
    records = distinct(records)
    recordings = list(by_call(records))
    if any("exchange" in record.labels for record in records):
        calls = _Tiers(recordings).calls()
    else:
        calls = [_call_of(same) for same in recordings]
    return sorted(_without_first_halves(calls), key=lambda call: began(call.record))


@dataclass(eq=False)
class _Exchange:
    served: list[Record] = field(default_factory=list)
    upstream: list[Record] = field(default_factory=list)


class _Tiers:
    """Each call goes by the id of the fullest of its recordings."""

    def __init__(self, recordings: Sequence[list[Record]]) -> None:
        self._recordings = {same[0].id: same for same in recordings}
        self._name = {record.id: same[0].id for same in recordings for record in same}
        self._exchange: dict[str, _Exchange] = {}
        for exchange in _exchanges(sorted((r for same in recordings for r in same), key=began)):
            self._exchange |= {r.id: exchange for r in (*exchange.served, *exchange.upstream)}
        self._joined: dict[str, list[Call]] = {}
        self._spent: set[str] = set()

    def calls(self) -> list[Call]:
        outermost = [name for name in self._recordings if not self._is_upstream(name)]
        calls = [call for name in outermost for call in self._resolve(name)]
        # Only labels that were set by hand can make two exchanges each other's upstream.
        for name in self._recordings:
            if name not in self._joined and name not in self._spent:
                calls += self._resolve(name)
        return calls

    def _is_upstream(self, name: str) -> bool:
        """Whether another call was served in an exchange in which this one was made."""
        upstream = (r for r in self._recordings[name] if side_of(r) == "upstream")
        served = [[self._name[s.id] for s in self._exchange[r.id].served] for r in upstream]
        return any(names and name not in names for names in served)

    def _resolve(self, name: str) -> list[Call]:
        """A call with its tokens, after the steps that a proxy took on the way to it."""
        if name not in self._joined:
            if any(side_of(record) == "served" for record in self._recordings[name]):
                self._join(name)
            else:
                self._joined[name] = [_call_of(self._recordings[name])]
        return self._joined[name]

    def _join(self, name: str) -> None:
        names, exchanges = self._served_with(name)
        self._joined |= {each: [] for each in names}
        # A tier that passed its upstream reply on as it came needs no search for its source.
        converting = [exchange for exchange in exchanges if not self._relays(exchange)]
        candidates = _without_first_halves(self._attempts(converting))
        others = _without_first_halves(
            self._attempts([e for e in exchanges if e not in converting])
        )
        served = [_served_call(self._recordings[each]) for each in names]
        if converting or len(names) > 1:
            served = [_with_innermost(call, [], only_for_ids=True)[-1] for call in served]
            # A reply from a cache is the upstream of several exchanges, and the first has taken it.
            all_seen = len(converting) == 1 and self._sees_all(converting[0], candidates)
            sources = _sources(served, candidates, may_be_unworded=all_seen)
            joined = join(served, [*candidates, *others], sources)
        else:
            joined = [_with_innermost(served[0], others, only_for_ids=False)]
        self._joined.update(zip(names, joined, strict=True))

    def _relays(self, exchange: _Exchange) -> bool:
        upstream = {self._name[record.id] for record in exchange.upstream}
        return all(self._name[record.id] in upstream for record in exchange.served)

    def _sees_all(self, exchange: _Exchange, attempts: Sequence[Call]) -> bool:
        seen = {record.id for call in attempts for record in call.sides}
        return all(record.id in seen for record in exchange.upstream)

    def _served_with(self, name: str) -> tuple[list[str], list[_Exchange]]:
        """The calls and exchanges that must be joined together, as an `exchange` can be reused."""
        names, exchanges = [name], list[_Exchange]()
        for each in names:
            for record in self._recordings[each]:
                if side_of(record) == "served" and self._exchange[record.id] not in exchanges:
                    exchanges.append(exchange := self._exchange[record.id])
                    found = dict.fromkeys(self._name[served.id] for served in exchange.served)
                    names += [other for other in found if other not in names]
        return names, exchanges

    def _attempts(self, exchanges: list[_Exchange]) -> list[Call]:
        """Their upstream calls, each of which is handed out once."""
        attempts: list[Call] = []
        for record in (record for exchange in exchanges for record in exchange.upstream):
            name = self._name[record.id]
            if name not in self._spent and (calls := self._resolve(name)):
                self._spent.add(name)
                attempts += calls
        return attempts


def _exchanges(records: Iterable[Record]) -> Iterator[_Exchange]:
    by_label: dict[str, list[Record]] = defaultdict(list)
    for record in filter(side_of, records):
        by_label[record.labels["exchange"]].append(record)
    for sides in by_label.values():
        # Two rollouts may number their exchanges alike. One side alone may carry the label.
        shared = len({record.labels.get("rollout") for record in sides} - {None}) > 1
        apart: dict[str | None, _Exchange] = defaultdict(_Exchange)
        for record in sides:
            exchange = apart[record.labels.get("rollout") if shared else None]
            (exchange.served if side_of(record) == "served" else exchange.upstream).append(record)
        yield from apart.values()


def _sources(
    served: Sequence[Call], attempts: Sequence[Call], *, may_be_unworded: bool
) -> Mapping[Served, Chain]:
    if not all(is_aside(call.record.labels) for call in served):
        attempts = [call for call in attempts if not is_aside(call.record.labels)]
    chains = chains_of(attempts)
    whole = [c for c in served if c.record.status == "complete" and not client_left(c.record)]
    sources: dict[Served, Chain] = {}
    for calls in (whole, [call for call in served if call not in whole]):
        choices = [Served(call, at) for call in calls for at in range(len(call.draws))]
        taken = {member for chain in sources.values() for member in chain.members()}
        sources |= find_sources(choices, chains, taken)
    if sources or not may_be_unworded or len(only := whole or served) > 1:
        return sources
    choices = [Served(only[0], at) for at in range(len(only[0].draws))]
    # An upstream call whose record is missing may have been a rival.
    in_doubt = any(call.lost for call in attempts) or any(c.best_of(chains) for c in choices)
    return {} if in_doubt else find_unworded_sources(choices, chains)


def _call_of(same: Sequence[Record]) -> Call:
    """One call from recordings that no server made."""
    call = Call.of(same[0])
    if len(same) > 1:
        call.record = replace(call.record, labels=_labels(same))
        call.fronts = call.sides = tuple(same)
        call.copies = len(same) - 1
    return call


def _served_call(same: Sequence[Record]) -> Call:
    """The reply as the outermost server gave it. It arrived if no recording shows otherwise."""
    served = [record for record in same if side_of(record) == "served"]
    front = min(served, key=lambda r: (_is_mirrored(r, same), "rollout" not in r.labels, began(r)))
    call = Call.of(front)
    if len(same) == 1:
        return call
    call.record = replace(front, labels=_labels([front, *same]))
    call.fronts = call.sides = tuple(same)
    exchanges = {record.labels["exchange"] for record in served}
    relayed = [r for r in same if side_of(r) == "upstream" and r.labels["exchange"] in exchanges]
    call.copies = len(same) - 1 - bool(relayed)
    if any(
        client_left(r) or (r.status != "complete" and side_of(r) != "served")
        for r in same
        if r not in relayed
    ):
        call.draws = tuple(draw._replace(delivered=False) for draw in call.draws)
    return call


def _with_innermost(served: Call, others: Sequence[Call], *, only_for_ids: bool) -> list[Call]:
    """Give a reply the tokens of its own recording nearest to the engine, and the steps to that."""
    innermost = _innermost(served.sides)
    if only_for_ids and (innermost.id == served.record.id or not has_ids(innermost)):
        return [served]
    attempts = [inner := Call.of(innermost), *others]
    if not is_aside(served.record.labels):
        attempts = [call for call in attempts if not is_aside(call.record.labels)]
    own = (chain for chain in chains_of(attempts) if chain.call is inner)
    sources = {
        Served(served, chain.position): chain for chain in own if chain.position < len(served.draws)
    }
    return join([served], [inner, *others], sources)[0]


def _innermost(same: Sequence[Record]) -> Record:
    """The recording nearest to the engine, whose request has the settings that were used."""

    def depth(record: Record) -> tuple[object, ...]:
        passed_on = side_of(record) == "upstream" and not _is_mirrored(record, same)
        return fullness(record), passed_on, side_of(record) is not None, began(record)

    return max(same, key=depth)


def _is_mirrored(record: Record, same: Iterable[Record]) -> bool:
    """Whether another tier recorded this very request, at the other end of the connection."""
    return any(
        side_of(other) not in (None, side_of(record))
        and other.labels["exchange"] != record.labels["exchange"]
        and (other.conversation, other.sampling) == (record.conversation, record.sampling)
        for other in same
    )


def _labels(same: Sequence[Record]) -> dict[str, str]:
    """Those of all the recordings, as only the client's may name the rollout. The first wins."""
    return {name: value for record in reversed(same) for name, value in record.labels.items()}


def _without_first_halves(calls: list[Call]) -> list[Call]:
    """A context-only reply holds one token, which the reply of the decoding worker repeats."""
    halves: dict[object, list[Call]] = defaultdict(list)
    for call in calls:
        if call.draws and call.draws[0].choice.finish_reason == CONTEXT_ONLY:
            halves[_opening(call)].append(call)
    if not halves:
        return calls
    repeated = set()
    for call in calls:
        if call.draws and call.draws[0].choice.finish_reason != CONTEXT_ONLY:
            waiting = halves.get(_opening(call), [])
            if first := next((half for half in waiting if half.prompt == call.prompt), None):
                waiting.remove(first)
                repeated.add(first)
                call.sides += first.sides
    return [call for call in calls if call not in repeated]


def _opening(call: Call) -> object:
    ids = call.draws[0].choice.token_ids
    return call.record.labels.get("rollout"), len(call.prompt or ()), ids[0] if ids else None
