"""Turns records into calls: each call once, and the two sides of a proxy's exchange as one.

Proxies can stand in tiers. The upstream call of one is then the served call of the next, so each
exchange is joined from the inside out:

    agent --a--> [ served | upstream ] --b--> [ served | upstream ] --c--> engine
                       exchange 1                   exchange 2

Call `b` has two recordings. It takes its tokens from `c`, and then gives them to `a`.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from .._core.labels import is_aside
from .._core.record import Record
from .call import Call, began, has_ids, side_of
from .chains import LinkCalls, chains_of, without_first_halves
from .copies import call_of, innermost_of, served_call
from .joining import join
from .origins import Served, origins_of
from .recordings import by_call, distinct
from .unreceived import unreceived


def gather_calls(records: Iterable[Record], link_calls: LinkCalls) -> list[Call]:
    """The calls that these records are of, in the order in which they began."""
    records = distinct(records)
    recordings = list(by_call(records))
    if any("exchange" in record.labels for record in records):
        calls = _Tiers(recordings, link_calls).calls()
    else:
        calls = [call_of(same) for same in recordings]
    return sorted(without_first_halves(calls), key=lambda call: began(call.record))


@dataclass(eq=False)
class _Sides:
    """The records of one exchange."""

    served: list[Record] = field(default_factory=list)
    upstream: list[Record] = field(default_factory=list)


class _Tiers:
    """Each call goes by the id of the fullest of its recordings."""

    def __init__(self, recordings: Sequence[list[Record]], link_calls: LinkCalls) -> None:
        self._link_calls = link_calls
        self._recordings = {same[0].id: same for same in recordings}
        self._name = {record.id: same[0].id for same in recordings for record in same}
        self._exchange: dict[str, _Sides] = {}
        for exchange in _exchanges(sorted((r for same in recordings for r in same), key=began)):
            self._exchange |= {r.id: exchange for r in (*exchange.served, *exchange.upstream)}
        self._joined: dict[str, list[Call]] = {}
        self._spent: set[str] = set()
        self._unreceived = unreceived(recordings)

    def calls(self) -> list[Call]:
        outermost = [name for name in self._recordings if not self._is_upstream(name)]
        calls = [call for name in outermost for call in self._resolve(name)]
        # Only labels that were set by hand can make two exchanges each other's upstream.
        for name in self._recordings:
            if name not in self._joined and name not in self._spent:
                calls += self._resolve(name)
        return calls

    def _is_upstream(self, name: str) -> bool:
        """Whether it was made in an exchange that served some other call, as `b` and `c` are."""
        for record in self._recordings[name]:
            if side_of(record) == "upstream":
                served = self._names_of(self._exchange[record.id].served)
                if served and name not in served:
                    return True
        return False

    def _names_of(self, records: Iterable[Record]) -> list[str]:
        return [self._name[record.id] for record in records]

    def _resolve(self, name: str) -> list[Call]:
        """A call with its tokens, after the steps that a proxy took on the way to it."""
        if name not in self._joined:
            if any(side_of(record) == "served" for record in self._recordings[name]):
                self._join(name)
            else:
                self._joined[name] = [call_of(self._recordings[name])]
        return self._joined[name]

    def _join(self, name: str) -> None:
        names, exchanges = self._served_with(name)
        self._joined |= {each: [] for each in names}  # so that a ring of exchanges ends
        # A tier that passed its upstream reply on as it came needs no search for its origin.
        converting = [exchange for exchange in exchanges if not self._relays(exchange)]
        relaying = [exchange for exchange in exchanges if exchange not in converting]
        candidates = without_first_halves(self._attempts(converting))
        others = without_first_halves(self._attempts(relaying))
        served = [served_call(self._recordings[each], self._unreceived) for each in names]
        if not converting and len(names) == 1:
            self._joined[name] = self._with_innermost(served[0], others)
            return
        served = [self._with_own_ids(call) for call in served]
        # A reply from a cache is the upstream of several exchanges, and the first has taken it.
        all_seen = len(converting) == 1 and self._sees_all(converting[0], candidates)
        origins = origins_of(served, candidates, self._link_calls, may_be_unworded=all_seen)
        joined = join(served, [*candidates, *others], origins)
        self._joined.update(zip(names, joined, strict=True))

    def _with_own_ids(self, served: Call) -> Call:
        """An outer tier may have hidden the ids that an inner recording of the same reply has."""
        innermost = innermost_of(served.sides)
        if innermost.id == served.record.id or not has_ids(innermost):
            return served
        return self._with_innermost(served, [])[-1]

    def _with_innermost(self, served: Call, others: Sequence[Call]) -> list[Call]:
        """Give a reply the tokens of its recording nearest to the engine, and the steps to that."""
        inner = Call.of(innermost_of(served.sides))
        attempts = [inner, *others]
        if not is_aside(served.record.labels):
            attempts = [call for call in attempts if not is_aside(call.record.labels)]
        origins = {
            Served(served, chain.position): chain
            for chain in chains_of(attempts, self._link_calls)
            if chain.call is inner and chain.position < len(served.sampled_choices)
        }
        return join([served], [inner, *others], origins)[0]

    def _relays(self, exchange: _Sides) -> bool:
        """Whether each call that it served is one that it made, with the same response id."""
        return set(self._names_of(exchange.served)) <= set(self._names_of(exchange.upstream))

    def _sees_all(self, exchange: _Sides, attempts: Sequence[Call]) -> bool:
        seen = {record.id for call in attempts for record in call.sides}
        return all(record.id in seen for record in exchange.upstream)

    def _served_with(self, name: str) -> tuple[list[str], list[_Sides]]:
        """The calls and exchanges that must be joined together, as an `exchange` can be reused."""
        names, exchanges = [name], list[_Sides]()
        for each in names:  # which grows meanwhile
            for record in self._recordings[each]:
                if side_of(record) != "served" or self._exchange[record.id] in exchanges:
                    continue
                exchanges.append(exchange := self._exchange[record.id])
                for other in self._names_of(exchange.served):
                    if other not in names:
                        names.append(other)
        return names, exchanges

    def _attempts(self, exchanges: list[_Sides]) -> list[Call]:
        """Their upstream calls, each of which is handed out once."""
        attempts: list[Call] = []
        for record in (record for exchange in exchanges for record in exchange.upstream):
            name = self._name[record.id]
            if name not in self._spent and (calls := self._resolve(name)):
                self._spent.add(name)
                attempts += calls
        return attempts


def _exchanges(records: Iterable[Record]) -> Iterator[_Sides]:
    by_label: dict[str, list[Record]] = defaultdict(list)
    for record in filter(side_of, records):
        by_label[record.labels["exchange"]].append(record)
    for sides in by_label.values():
        # Two rollouts may number their exchanges alike. One side alone may carry the label.
        shared = len({record.labels.get("rollout") for record in sides} - {None}) > 1
        apart: dict[str | None, _Sides] = defaultdict(_Sides)
        for record in sides:
            exchange = apart[record.labels.get("rollout") if shared else None]
            (exchange.served if side_of(record) == "served" else exchange.upstream).append(record)
        yield from apart.values()
