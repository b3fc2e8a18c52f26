"""Compares the ids received with the server's own counts."""

from collections.abc import Iterator, Mapping

from ..._core.deltas import Count, Fault
from ..._core.findings import (
    COUNT_ABSENT,
    COUNT_NOT_FINAL,
    TOKEN_GAP,
    TOKENS_MISSING,
    TOKENS_SURPLUS,
)
from .._reply import Reply, ReplyChoice


def check_counts(reply: Reply, received: Mapping[int, int]) -> tuple[set[int], list[Fault]]:
    """Return the choices that a final count covers, and every disagreement.

    `received` has the number of ids of each choice that has any on the wire.
    """
    own = {c.index: n for c in reply.choices if (n := _final(c._tokens.count)) is not None}
    total = _final(reply._total)
    covered = set(own) if total is None else {choice.index for choice in reply.choices}
    faults: list[Fault] = []
    for choice in reply.choices:
        if choice.index not in received:
            continue
        size = received[choice.index]
        if choice.index in own:
            faults += _compare(size, own[choice.index], choice.index)
        elif total is None:
            faults += _without_final_count(choice, size, reply._total)
        faults += _check_running_counts(choice, size)
    if total is not None:
        faults += _check_total(reply, total, own, received)
    return covered, faults


def _final(count: Count | None) -> int | None:
    return count.completion_tokens if count is not None and count.final else None


def _compare(size: int, counted: int, index: int, whose: str = "") -> Iterator[Fault]:
    what = f"The server counted {counted} tokens{whose} but sent {size} ids"
    if size < counted:
        yield TOKENS_MISSING.fault(what, index)
    elif size > counted:
        yield TOKENS_SURPLUS.fault(what, index)


def _without_final_count(choice: ReplyChoice, size: int, total: Count | None) -> Iterator[Fault]:
    running = (choice._tokens.count, total)
    if any(count is not None and count.completion_tokens is not None for count in running):
        what = f"The server sent running counts but no final one to check {size} ids against"
        yield COUNT_NOT_FINAL.fault(what, choice.index)
    else:
        yield COUNT_ABSENT.fault(f"No count came to check {size} ids against", choice.index)


def _check_total(
    reply: Reply, total: int, own: Mapping[int, int], received: Mapping[int, int]
) -> Iterator[Fault]:
    """A sum cannot say whose tokens are missing, so it marks each choice that has no count."""
    suspects = [choice.index for choice in reply.choices if choice.index not in own]
    if suspects:
        total -= sum(own.values())
    elif total != sum(own.values()):
        suspects = list(own)  # the server's counts contradict each other, so they clear nobody
    size = sum(received.get(index, 0) for index in suspects)
    whose = f" over {len(suspects)} choices" if len(suspects) > 1 else ""
    for index in suspects:
        if index in received:
            yield from _compare(size, total, index, whose)


def _check_running_counts(choice: ReplyChoice, size: int) -> Iterator[Fault]:
    """Read the running counts: they place gaps, and show repeats that the final count can hide."""
    evidence, index = choice._tokens, choice.index
    streamed = max(len(evidence.ids or ()), len(evidence.logprob_ids))
    if streamed != size:
        return  # the ids came from a final list, of which running counts say nothing
    counted = (evidence.count and evidence.count.completion_tokens) or 0
    for moment in evidence.mismatches:
        new_counted = moment.counted - moment.counted_before
        new_received = moment.received - moment.received_before
        only_count = moment.counted_before == 0 and moment.counted == counted
        if new_counted <= 0 or (moment.received > moment.counted and not only_count):
            what = (
                f"The running count went from {moment.counted_before} to {moment.counted} "
                f"while {new_received} ids came, so an event was repeated or reordered"
            )
            yield TOKENS_SURPLUS.fault(what, index, moment.received_before, moment.received)
        elif new_counted > new_received and size < counted and not (only_count and new_received):
            # Ids can lag the count and catch up, so this is a gap only if some never came.
            lost = new_counted - new_received
            what = (
                f"{lost} of the sampled tokens from position "
                f"{moment.counted_before} up to {moment.counted} never came"
            )
            yield TOKEN_GAP.fault(what, index, moment.counted_before, moment.counted, lost)
    if size < counted and _final(evidence.count) is None:
        yield from _compare(size, counted, index, " so far")
