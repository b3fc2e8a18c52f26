"""Gives a served reply the tokens of its origin."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace as changed

from msgspec.structs import replace

from .._core.findings import FindingKind
from .._core.labels import is_aside
from .._core.record import Choice, Finding, Record
from .._wire.finish_reasons import ABORTS
from .call import Call, Media, SampledChoice, has_ids, trusted_prompt
from .chains import Chain
from .origins import Served

EXCHANGE_AMBIGUOUS = FindingKind(
    "exchange_ambiguous",
    "Record the call whose reply is served, and make all others inside `streamtap.aside()`.",
)
# A served side's findings are about its own tokens, which the join replaces. These are not.
_ABOUT_THE_EXCHANGE = (
    *("server_error", "stream_truncated", "stream_interrupted", "client_left"),
    *("labels_failed", "request_unreadable"),
)
_EPISODE_LABELS = ("rollout", "group")


def join(
    served: Sequence[Call], attempts: Sequence[Call], origins: Mapping[Served, Chain]
) -> list[list[Call]]:
    """For each served call, the steps that led to it and then the call itself.

    Every upstream choice ends up in just one place:

        the origin of a served choice       in that call
        an earlier member of its chain      in a step, which is a call of its own
        neither, as a guard's reply         among the first call's `unserved`
    """
    members = {member for chain in origins.values() for member in chain.members()}
    used = {(member.call, member.position) for member in members}
    steps = {member.call for member in members} - {chain.call for chain in origins.values()}
    joined, unmade = [], set(steps)
    for call in served:
        own = {choice.position: chain for choice, chain in origins.items() if choice.call is call}
        last = _with_origins(call, own, attempts)
        earlier = _take_steps(own.values(), unmade)
        joined.append([*(_step(member, call, last, used) for member in earlier), last])
    rest = [call for call in attempts if call not in steps]
    _account_for(rest, used, joined[0][-1])
    return joined


def _take_steps(chains: Iterable[Chain], unmade: set[Call]) -> list[Chain]:
    """One member for each step of these chains. Two choices may have come by the same step."""
    members = (member for chain in chains for member in chain.members())
    by_call = {member.call: member for member in members if member.call in unmade}
    unmade -= by_call.keys()
    return list(by_call.values())


def _account_for(upstream: Sequence[Call], used: set[tuple[Call, int]], first: Call) -> None:
    """Put upstream calls behind the first served call, so that each is counted once."""
    for call in upstream:
        for at, sampled in enumerate(call.sampled_choices):
            if (call, at) not in used:
                first.unserved += (sampled._replace(delivered=False),)
    for call in upstream:
        first.unserved += call.unserved
        first.copies += call.copies
    sides = {record.id: record for call in (first, *upstream) for record in call.sides}
    first.sides = tuple(sides.values())


def _with_origins(served: Call, origins: Mapping[int, Chain], attempts: Sequence[Call]) -> Call:
    record = replace(served.record, labels=_labels(served, origins, attempts))
    if "rollout" not in served.record.labels:  # then the episode knows only the upstream side
        known = [chain.call for chain in origins.values()] or attempts
        served = changed(served, fronts=tuple(front for call in known for front in call.fronts))
    if has_ids(record):  # an origin with no ids has nothing to give to a reply that has its own
        origins = {at: chain for at, chain in origins.items() if has_ids(chain.call.record)}
    if origins:
        return _with_tokens(served, record, origins)
    return _without_origin(served, record, attempts)


def _labels(served: Call, origins: Mapping[int, Chain], attempts: Sequence[Call]) -> dict[str, str]:
    """The served side's win, then its origins'. Any other attempt can only name the episode."""
    labels: dict[str, str] = {}
    for call in attempts:
        labels |= _episode_labels(call.record)
    for chain in origins.values():
        labels |= chain.call.record.labels
    return labels | served.record.labels


def _episode_labels(record: Record) -> dict[str, str]:
    return {name: value for name, value in record.labels.items() if name in _EPISODE_LABELS}


def _without_origin(served: Call, record: Record, attempts: Sequence[Call]) -> Call:
    """Say why it has no tokens: no upstream reply fits, or none was recorded at all."""
    lacks_ids = bool(record.choices) and not has_ids(record)
    attempts = [call for call in attempts if not is_aside(call.record.labels)]
    if lacks_ids and any(call.sampled_choices for call in attempts):
        what = "Nothing shows which upstream reply was served, if any, so none gave its tokens"
        record = replace(record, findings=(*record.findings, EXCHANGE_AMBIGUOUS.finding(what)))
    no_upstream = lacks_ids and record.status == "complete" and not attempts
    return changed(served, record=record, no_upstream=no_upstream)


def _with_tokens(served: Call, record: Record, origins: Mapping[int, Chain]) -> Call:
    choices, sampled_choices = list(record.choices), list(served.sampled_choices)
    for at, chain in origins.items():
        choices[at] = _served_as(chain.sampled.choice, choices[at])
        sampled_choices[at] = _passed_on(chain.sampled, served.sampled_choices[at], record)
    # A proxy may make `n` choices with `n` calls. The first then speaks for the whole record,
    # but for a prompt and counts that the others need not share.
    first, chain = next(iter(origins.items()))
    origin = chain.call.record
    one_call = all(other.call is chain.call for other in origins.values())
    one_prompt = one_call or all(it.prompt == chain.sampled.prompt for it in sampled_choices)
    usage = origin.usage if one_call else None
    record = replace(
        record,
        choices=tuple(choices),
        findings=tuple(dict.fromkeys(_findings(record, origins))),
        prompt_token_ids=origin.prompt_token_ids if one_prompt else None,
        usage=usage or record.usage,
        model=origin.model,
        engine=origin.engine or record.engine,
        sampling=sampled_choices[first].record.sampling,
        logprobs_mode=origin.logprobs_mode,
        supply=origin.supply or record.supply,
    )
    return changed(
        served,
        record=record,
        sampled_choices=tuple(sampled_choices),
        prompt=trusted_prompt(record),
        media=_media(chain.call.media, served.media),
        no_upstream=chain.call.no_upstream,
        after=replace(chain.link, call=record.id) if chain.link and one_call else None,
    )


def _step(member: Chain, served: Call, last: Call, used: set[tuple[Call, int]]) -> Call:
    """An upstream call on the way to a reply. It belongs to the episode as that reply does."""
    call, labels = member.call, last.record.labels
    episode = _episode_labels(last.record)
    delivered = any(sampled.delivered for sampled in served.sampled_choices)
    sampled_choices = (
        _passed_on(sampled, served.sampled_choices[0], served.record)._replace(
            delivered=delivered and (call, at) in used
        )
        for at, sampled in enumerate(call.sampled_choices)
    )
    return changed(
        call,
        record=replace(call.record, labels=labels | call.record.labels | episode),
        sampled_choices=tuple(sampled_choices),
        asked=served.asked,
        media=_media(call.media, served.media),
        fronts=last.fronts,
        is_step=True,
        after=member.link,
    )


def _passed_on(sampled: SampledChoice, served: SampledChoice, record: Record) -> SampledChoice:
    origin = sampled.record
    if origin.conversation is None and not origin.sampling:  # it was tapped without its request
        origin = replace(origin, sampling=record.sampling)
    return sampled._replace(
        record=origin,
        media=_media(sampled.media, served.media),
        delivered=sampled.delivered and served.delivered,
        cut=sampled.cut or record.status != "complete" or served.choice.finish_reason in ABORTS,
    )


def _media(upstream: Media, served: Media) -> Media:
    """The upstream request's. A proxy may also pass media on in a form that we do not know."""
    if upstream or served is None:
        return upstream
    return served


def _served_as(sampled: Choice, served: Choice) -> Choice:
    # A proxy has no word for an abort in most dialects.
    aborted = sampled.finish_reason is None or sampled.finish_reason in ABORTS
    return replace(
        sampled,
        index=served.index,
        text=served.text,
        reasoning=served.reasoning,
        tool_calls=served.tool_calls,
        extras=served.extras,
        finish_reason=(sampled if aborted else served).finish_reason,
    )


def _findings(served: Record, origins: Mapping[int, Chain]) -> Iterator[Finding]:
    unexplained = [choice.index for at, choice in enumerate(served.choices) if at not in origins]
    for finding in served.findings:
        if finding.code in _ABOUT_THE_EXCHANGE or finding.choice in unexplained:
            yield finding
    for index in unexplained:
        yield EXCHANGE_AMBIGUOUS.finding("Nothing shows which upstream reply this one is", index)
    for at, chain in origins.items():
        origin = chain.call.record
        for finding in origin.findings:
            if finding.choice is None:
                yield finding
            elif finding.choice == origin.choices[chain.position].index:
                yield replace(finding, choice=served.choices[at].index)
