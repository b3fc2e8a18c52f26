"""Gives a served reply the tokens of its source."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace as changed

from msgspec.structs import replace

from .._core.findings import FindingKind
from .._core.labels import is_aside
from .._core.record import Choice, Finding, Record
from .call import ABORTS, Call, Draw, has_ids, trusted_prompt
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
    served: Sequence[Call], attempts: Sequence[Call], sources: Mapping[Served, Chain]
) -> list[list[Call]]:
    """For each served call, the steps that led to it and then the call itself."""
    members = {member for chain in sources.values() for member in chain.members()}
    used = {(member.call, member.position) for member in members}
    steps = {member.call for member in members} - {chain.call for chain in sources.values()}
    unserved = [
        draw._replace(delivered=False)
        for call in attempts
        for at, draw in enumerate(call.draws)
        if (call, at) not in used and call not in steps
    ]
    joined, to_make = [], set(steps)
    for call in served:
        own = {choice.position: chain for choice, chain in sources.items() if choice.call is call}
        last = _with_sources(call, own, attempts)
        earlier = {
            m.call: m for chain in own.values() for m in chain.members() if m.call in to_make
        }
        to_make -= earlier.keys()
        joined.append([*(_step(member, call, last, used) for member in earlier.values()), last])
    # What no served reply explains is counted once, with the first of them.
    first = joined[0][-1]
    rest = [call for call in attempts if call not in steps]
    first.unserved += (*unserved, *(draw for call in rest for draw in call.unserved))
    first.sides = tuple({r.id: r for call in (first, *rest) for r in call.sides}.values())
    first.copies += sum(call.copies for call in rest)
    return joined


def _with_sources(served: Call, sources: Mapping[int, Chain], attempts: Sequence[Call]) -> Call:
    record = served.record
    labels = {k: v for c in attempts for k, v in c.record.labels.items() if k in _EPISODE_LABELS}
    for chain in sources.values():
        labels |= chain.call.record.labels
    record = replace(record, labels=labels | record.labels)
    if "rollout" not in served.record.labels:  # then the episode knows only the upstream side
        known = [chain.call for chain in sources.values()] or attempts
        served = changed(served, fronts=tuple(r for call in known for r in call.fronts))
    # A source with no ids has nothing to give to a reply that has its own.
    giving = {at: c for at, c in sources.items() if has_ids(c.call.record) or not has_ids(record)}
    if giving:
        return _with_tokens(served, record, giving)
    answered = bool(record.choices) and not has_ids(record)
    attempts = [call for call in attempts if not is_aside(call.record.labels)]
    if answered and any(call.draws for call in attempts):
        what = "Nothing shows which upstream reply was served, if any, so none gave its tokens"
        record = replace(record, findings=(*record.findings, EXCHANGE_AMBIGUOUS.finding(what)))
    no_upstream = answered and record.status == "complete" and not attempts
    return changed(served, record=record, no_upstream=no_upstream)


def _with_tokens(served: Call, record: Record, sources: Mapping[int, Chain]) -> Call:
    choices, draws = list(record.choices), list(served.draws)
    for at, chain in sources.items():
        choices[at] = _served_as(chain.draw.choice, choices[at])
        draws[at] = _passed_on(chain.draw, served.draws[at], record)
    chain = next(iter(sources.values()))
    source = chain.call.record
    one_call = all(other.call is chain.call for other in sources.values())
    one_prompt = one_call or all(draw.prompt == chain.draw.prompt for draw in draws)
    record = replace(
        record,
        choices=tuple(choices),
        findings=tuple(dict.fromkeys(_findings(record, sources))),
        prompt_token_ids=source.prompt_token_ids if one_prompt else None,
        usage=(one_call and source.usage) or record.usage,
        model=source.model,
        engine=source.engine or record.engine,
        sampling=chain.draw.record.sampling or draws[next(iter(sources))].record.sampling,
        supply=source.supply or record.supply,
    )
    return changed(
        served,
        record=record,
        draws=tuple(draws),
        prompt=trusted_prompt(record),
        media=_media(chain.call.media, served.media),
        no_upstream=chain.call.no_upstream,
        after=replace(chain.link, call=record.id) if chain.link and one_call else None,
    )


def _step(member: Chain, served: Call, last: Call, used: set[tuple[Call, int]]) -> Call:
    """An upstream call on the way to a reply. It belongs to the episode as that reply does."""
    call, labels = member.call, last.record.labels
    episode = {name: labels[name] for name in _EPISODE_LABELS if name in labels}
    delivered = any(draw.delivered for draw in served.draws)
    draws = (
        _passed_on(draw, served.draws[0], served.record)._replace(
            delivered=delivered and (call, at) in used
        )
        for at, draw in enumerate(call.draws)
    )
    return changed(
        call,
        record=replace(call.record, labels=labels | call.record.labels | episode),
        draws=tuple(draws),
        asked=served.asked,
        media=_media(call.media, served.media),
        fronts=last.fronts,
        is_step=True,
        after=member.link,
    )


def _passed_on(sampled: Draw, served: Draw, record: Record) -> Draw:
    source = sampled.record
    if source.conversation is None and not source.sampling:  # it was tapped without its request
        source = replace(source, sampling=record.sampling)
    return sampled._replace(
        record=source,
        media=_media(sampled.media, served.media),
        delivered=sampled.delivered and served.delivered,
        cut=sampled.cut or record.status != "complete" or served.choice.finish_reason in ABORTS,
    )


def _media(
    sampled: tuple[str, ...] | None, served: tuple[str, ...] | None
) -> tuple[str, ...] | None:
    """The upstream request's. A proxy may also pass media on in a form that we do not know."""
    return sampled or served or (sampled if served is None else served)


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


def _findings(served: Record, sources: Mapping[int, Chain]) -> Iterator[Finding]:
    unsourced = [choice.index for at, choice in enumerate(served.choices) if at not in sources]
    for finding in served.findings:
        if finding.code in _ABOUT_THE_EXCHANGE or finding.choice in unsourced:
            yield finding
    for index in unsourced:
        yield EXCHANGE_AMBIGUOUS.finding("Nothing shows which upstream reply this one is", index)
    for at, chain in sources.items():
        source = chain.call.record
        for finding in source.findings:
            if finding.choice is None:
                yield finding
            elif finding.choice == source.choices[chain.position].index:
                yield replace(finding, choice=served.choices[at].index)
