"""Makes one call of its several recordings, each of which may know something that the others lack.

The client's has the rollout's label and shows whether the reply arrived. The outermost server's has
the request as the client wrote it. The innermost has the settings that the engine used.
"""

from collections.abc import Container, Iterable, Sequence

from msgspec.structs import replace

from .._core.record import Record
from .call import Call, began, client_left, side_of
from .recordings import fullness


def call_of(same: Sequence[Record]) -> Call:
    """One call from recordings that no server made."""
    call = Call.of(same[0])
    if len(same) > 1:
        call.record = replace(call.record, labels=_labels(same))
        call.fronts = call.sides = tuple(same)
        call.copies = len(same) - 1
        if any(map(client_left, same)):
            _undeliver(call)
    return call


def served_call(same: Sequence[Record], unreceived: Container[str]) -> Call:
    """The reply as the outermost server gave it. It arrived if no recording shows otherwise."""
    served = [record for record in same if side_of(record) == "served"]

    def depth(record: Record) -> tuple[object, ...]:
        return _is_mirrored(record, same), "rollout" not in record.labels, began(record)

    front = min(served, key=depth)
    call = Call.of(front)
    if front.id in unreceived:
        _undeliver(call)
    if len(same) == 1:
        return call
    call.record = replace(front, labels=_labels([front, *same]))
    call.fronts = call.sides = tuple(same)
    # A proxy that relays a reply as it came records it on both its sides. That is no second
    # recording, and its upstream side says nothing of whether the client got the reply.
    exchanges = {record.labels["exchange"] for record in served}
    relayed = [r for r in same if side_of(r) == "upstream" and r.labels["exchange"] in exchanges]
    call.copies = len(same) - (2 if relayed else 1)
    if any(_did_not_arrive(record) for record in same if record not in relayed):
        _undeliver(call)
    return call


def _did_not_arrive(record: Record) -> bool:
    """The server saw its client leave, or the client's own recording breaks off."""
    is_a_clients = side_of(record) != "served"
    return client_left(record) or (is_a_clients and record.status != "complete")


def _undeliver(call: Call) -> None:
    call.sampled_choices = tuple(
        sampled._replace(delivered=False) for sampled in call.sampled_choices
    )


def innermost_of(same: Sequence[Record]) -> Record:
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
