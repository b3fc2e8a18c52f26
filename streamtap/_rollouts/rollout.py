"""Groups calls into rollouts."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from .._core.record import Record
from .calls import Call, calls_of
from .linker import link_calls
from .links import Link
from .samples import Admission, LeftOut, Sample, build_samples, find_left_out


class Rollout:
    """The calls of one episode. `streamtap.rollouts` makes these.

    Attributes:
        id: Its `rollout` label, or for calls without one, the id of the first.
        labels: The labels that all its calls share.
        records: One for each call, in the order in which they began. A call through a proxy has
            the id and content of its served side, and the tokens of its upstream side.
        links: One for each of `records`.
        complete: False if a call began whose record was never stored.
    """

    def __init__(self, calls: Sequence[Call], links: Sequence[Link]) -> None:
        self._calls = calls
        self.records: list[Record] = [call.record for call in calls]
        self.links: list[Link] = list(links)
        self.labels: dict[str, str] = _shared_labels(self.records)
        self.id: str = self.labels.get("rollout", self.records[0].id)
        self.complete: bool = not any(call.lost for call in calls)

    def samples(
        self, *, include_aborted: bool = False, include_unverified: bool = False
    ) -> list[Sample]:
        """One sample for each branch that has something to train on.

        Each token of an `exact` and aligned choice is unmasked in one sample, in the context that
        it was sampled in. `left_out` names the other choices.
        """
        return build_samples(
            self._calls, self.links, Admission(include_aborted, include_unverified)
        )

    def left_out(
        self, *, include_aborted: bool = False, include_unverified: bool = False
    ) -> list[LeftOut]:
        """The choices that `samples` does not train on, each with the reason."""
        return list(find_left_out(self._calls, Admission(include_aborted, include_unverified)))

    def __repr__(self) -> str:
        return f"Rollout(id={self.id!r}, calls={len(self.links)}, complete={self.complete})"


def rollouts(records: Iterable[Record]) -> list[Rollout]:
    """Group records, given in any order, by their `rollout` label, and link the calls of each.

    Records without that label are grouped by their links. Rollouts are in the order they began.
    """
    calls = calls_of(records)
    by_label: dict[str | None, list[Record]] = defaultdict(list)
    for call in calls:
        by_label[call.record.labels.get("rollout")].append(call.record)
    links = {
        link.call: link
        for label, group in by_label.items()
        for link in link_calls(group, related=label is not None)
    }
    roots: dict[str, str] = {}
    groups: dict[tuple[str, str], list[Call]] = defaultdict(list)
    for call in calls:
        label = call.record.labels.get("rollout")
        key = ("root", _root(call.record.id, links, roots)) if label is None else ("label", label)
        groups[key].append(call)
    return [Rollout(group, [links[call.record.id] for call in group]) for group in groups.values()]


def _root(call: str, links: dict[str, Link], known: dict[str, str]) -> str:
    path = []
    while call not in known and (parent := links[call].parent) is not None:
        path.append(call)
        call = parent
    root = known.get(call, call)
    known.update(dict.fromkeys(path, root))
    return root


def _shared_labels(records: Sequence[Record]) -> dict[str, str]:
    return {
        name: value
        for name, value in records[0].labels.items()
        if name not in ("exchange", "side") and all(r.labels.get(name) == value for r in records)
    }
