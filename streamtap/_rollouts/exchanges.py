"""Turns records into calls: each call once, and the two sides of a proxy's exchange as one.

Proxies can stand in tiers. The upstream call of one is then the served call of the next, so each
exchange is joined from the inside out.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from dataclasses import replace as changed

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
        served = [_served_call(self._recordings[each]) for each in names]
        relays = {e for e in exchanges if any(self._name[r.id] in names for r in e.upstream)}
        converting = [exchange for exchange in exchanges if exchange not in relays]
        attempts = [call for each in names for call in self._relayed(each, bool(converting))]
        attempts += self._attempts([e for e in exchanges if e in relays])
        of_converter = self._attempts(converting)
        attempts = _without_first_halves([*attempts, *of_converter])
        # A reply from a cache is the upstream of several exchanges, and the first has taken it.
        all_seen = len(converting) == 1 and len(of_converter) >= len(
            self._others(converting, names)
        )
        sources = _sources(served, attempts, of_converter if all_seen else [])
        for each, calls in zip(names, join(served, attempts, sources), strict=True):
            calls[-1].no_upstream &= not any(exchange.upstream for exchange in exchanges)
            self._joined[each] = calls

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

    def _relayed(self, name: str, converted_further_in: bool) -> list[Call]:
        """The upstream recording of a reply that was served as it came."""
        same = self._recordings[name]
        upstream = [record for record in same if side_of(record) == "upstream"]
        if not upstream or (converted_further_in and not has_ids(same[0])):
            return []
        return [Call.of(_innermost(same))]

    def _others(self, exchanges: list[_Exchange], names: list[str]) -> set[str]:
        return {self._name[r.id] for e in exchanges for r in e.upstream}.difference(names)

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
    served: Sequence[Call], attempts: Sequence[Call], may_be_unworded: Sequence[Call]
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
    # An upstream call whose record is missing may have been a rival.
    if not sources and len(only := whole or served) == 1 and not any(c.lost for c in attempts):
        choices = [Served(only[0], at) for at in range(len(only[0].draws))]
        if not any(choice.best_of(chains) for choice in choices):
            return find_unworded_sources(choices, [c for c in chains if c.call in may_be_unworded])
    return sources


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
    if not relayed and (fullest := _innermost(same)) is not front and has_ids(fullest):
        inner = Call.of(fullest)
        pairs = {
            Served(call, at): Chain(inner, at)
            for at in range(min(len(call.draws), len(inner.draws)))
        }
        call = changed(join([call], [inner], pairs)[0][-1], sides=tuple(same))
    return call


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
