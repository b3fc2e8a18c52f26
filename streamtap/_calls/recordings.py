"""Finds the records that are of one and the same call.

A call is recorded twice where a client and its server are both tapped, where proxies stand in
tiers, and where a log is replayed again. Equal tokens do not show that: a model can well give the
same reply twice. The server's own id for the response does.
"""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from zlib import crc32

from .._core.errors import UsageError
from .._core.record import Choice, Record
from .call import Call, began, has_ids, is_hole, messages_of, side_of
from .wording import begins_like, says_the_same

# A UUID, or a long run of letters and digits.
_RANDOM_ID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}|[0-9A-Za-z]{16,}")


def distinct(records: Iterable[Record]) -> list[Record]:
    """Each record once, and a begin mark only if its record is not there."""
    if isinstance(records, str | bytes) or not isinstance(records, Iterable):
        raise UsageError(
            f"Expected records, as `streamtap.read(path)` gives them, not {type(records).__name__}"
        )
    by_id: dict[str, Record] = {}
    for record in records:
        if not isinstance(record, Record):
            raise UsageError(f"Expected records, but one is {type(record).__name__}")
        if record.id not in by_id or is_hole(by_id[record.id]):
            by_id[record.id] = record
    return sorted(by_id.values(), key=began)


def by_call(records: Iterable[Record]) -> Iterator[list[Record]]:
    """The recordings of each call, the one that holds the most first."""
    by_response: dict[str | None, list[Record]] = defaultdict(list)
    for record in records:
        by_response[record.response_id].append(record)
    for response_id, named_alike in by_response.items():
        if len(named_alike) == 1:
            yield named_alike
        elif response_id is None and not any(r.source or side_of(r) for r in named_alike):
            yield from ([record] for record in named_alike)  # see `_may_be_unnamed_copy`
        else:
            yield from _sort_out(named_alike)


def recording_keys(record: Record) -> Iterator[tuple[Hashable, ...]]:
    """Two records can be of one call only if they share one of these."""
    if with_ids := has_ids(record):
        yield "tokens", record.response_id, *_token_key(record)
    asked = messages_of(record)
    # A recording may lack the ids, and another be of a stream that broke. Those meet by request.
    may_need_request = asked is not None or side_of(record) is not None or not with_ids
    if record.response_id is not None and may_need_request:
        yield "asked", record.response_id, asked and asked.history.content


def repeats(calls: Iterable[Call]) -> Iterator[Call]:
    """The calls that an earlier one of these is too, though they are of different rollouts.

    A cache can serve one reply to two episodes, and a log can be replayed under two labels. Only a
    random response id shows that, as two servers that number theirs can give twins the same one.
    """
    by_response: dict[str, list[Record]] = defaultdict(list)
    for call in calls:
        if not call.sampled_choices or not call.sampled_choices[0].delivered:
            continue
        record = call.sampled_choices[0].record
        if record.response_id is None:
            continue
        earlier = by_response[record.response_id]
        if not earlier:  # as nearly always, so nothing more is worked out
            earlier.append(record)
        elif is_random(record.response_id) and has_ids(record):
            if any(_same_tokens(record, other) for other in earlier):
                yield call
            else:
                earlier.append(record)


def is_random(response_id: str) -> bool:
    """Whether no other response can have this id."""
    return any(len(set(run)) >= 6 for run in _RANDOM_ID.findall(response_id))  # not 0000001


def count_lookalikes(records: Sequence[Record]) -> int:
    """Calls that repeat another's tokens and logprobs, and may be its copies as well as its twins.

    A response id tells the two apart, unless there is none, or a proxy has replaced it.
    """
    if len({len(record.prompt_token_ids or ()) for record in records} - {0}) == len(records):
        return 0  # as in a plain chain, no two prompts are of one length
    latest: dict[Hashable, Record] = {}
    count = 0
    for record in filter(has_ids, records):
        key = _token_key(record)
        other, latest[key] = latest.get(key), record
        if other is None or not _same_tokens(other, record):
            continue
        # A call that began while a proxy was serving the other may be that proxy's own.
        is_within = side_of(other) == "served" and record.started_at < (other.ended_at or 0)
        if is_within or record.response_id is None:
            count += 1
    return count


def fullness(record: Record) -> tuple[bool, ...]:
    """How much a recording holds. A tier may strip the ids, the logprobs or the prompt."""
    choices = record.choices
    return (
        has_ids(record),
        all(choice.verdict == "exact" for choice in choices),
        all(choice.aligned for choice in choices),
        all(choice.prompt_token_ids for choice in choices),
        any(choice.weight_versions for choice in choices),
        record.status == "complete",
        record.conversation is not None,
    )


def _token_key(record: Record) -> tuple[int | None, int]:
    counted = record.usage.prompt_tokens if record.usage else None
    ids = b"".join(choice.token_ids.tobytes() for choice in record.choices if choice.token_ids)
    return len(record.prompt_token_ids or ()) or counted, crc32(ids)


def _sort_out(records: list[Record]) -> list[list[Record]]:
    """Some servers number their responses, and start again at 1. So the rest must agree too."""
    calls: list[list[Record]] = []
    by_key: dict[Hashable, list[list[Record]]] = defaultdict(list)
    for record in sorted(records, key=fullness, reverse=True):
        keys = list(recording_keys(record))
        known = (call for key in keys for call in by_key[key] if _belongs(record, call))
        if (call := next(known, None)) is None:
            calls.append(call := [])
        for key in keys:
            is_filed = call and any(call is other for other in by_key[key])
            if not is_filed:
                by_key[key].append(call)
        call.append(record)
    return calls


def _belongs(record: Record, call: list[Record]) -> bool:
    if record.response_id is None and not _may_be_unnamed_copy(record, call):
        return False
    if not _is_copy(record, call[0]):
        return False
    # A label is the user's word for whose call this is, and is not overruled.
    rollout = record.labels.get("rollout")
    return rollout is None or all(r.labels.get("rollout", rollout) == rollout for r in call)


def _may_be_unnamed_copy(record: Record, call: list[Record]) -> bool:
    """With no response id: the same place in the same log, or the two ends of one connection."""
    if record.source is not None:
        return record.source == call[0].source
    return len(call) == 1 and _are_two_ends(record, call[0])


def _is_copy(record: Record, fuller: Record) -> bool:
    """Whether two records under one response id agree in all that both of them hold."""
    if _were_asked_apart(record, fuller):
        return False
    # The client's end of a stream that it left, or that broke after it had left the server.
    if record.status == "truncated" and _are_two_ends(record, fuller):
        return _is_start_of(record, fuller)
    if fuller.status == "truncated" and _are_two_ends(record, fuller):
        return _is_start_of(fuller, record)
    if len(record.choices) != len(fuller.choices) or record.status != fuller.status:
        return False
    if has_ids(record):
        return _same_tokens(record, fuller)
    return bool(record.choices) and all(map(says_the_same, record.choices, fuller.choices))


def _is_start_of(part: Record, whole: Record) -> bool:
    return all(map(begins_like, whole.choices, part.choices)) and _prompts_agree(part, whole)


def _are_two_ends(one: Record, other: Record) -> bool:
    """A server's record and a client's, and not the front and the back of one proxy."""
    sides = [side_of(one), side_of(other)]
    return sides.count("served") == 1 and one.labels.get("exchange") != other.labels.get("exchange")


def _were_asked_apart(one: Record, other: Record) -> bool:
    """A proxy may rewrite a request. With none between them, two requests are two calls."""
    if side_of(one) or side_of(other):
        return False
    a, b = one.conversation, other.conversation
    if a is None or b is None:
        return False
    other_media = a.media is not None and b.media is not None and a.media != b.media
    return other_media or (a.history.content, a.model) != (b.history.content, b.model)


def _same_tokens(one: Record, other: Record) -> bool:
    pairs = list(zip(one.choices, other.choices, strict=False))
    same_size = len(one.choices) == len(other.choices)
    return same_size and all(_same_choice(a, b) for a, b in pairs) and _prompts_agree(one, other)


def _same_choice(a: Choice, b: Choice) -> bool:
    return (
        a.token_ids == b.token_ids
        and _agree(a.logprobs, b.logprobs)
        and _agree(a.weight_versions, b.weight_versions)
    )


def _prompts_agree(one: Record, other: Record) -> bool:
    pairs = zip(one.choices, other.choices, strict=False)
    return all(_agree(a.prompt_token_ids, b.prompt_token_ids) for a, b in pairs)


def _agree(a: object, b: object) -> bool:
    return a is None or b is None or a == b
