"""Whether an episode is whole, and whether its reward is its own.

The end of an episode lists the calls that were stored by then. These rules find what that list
cannot show by itself. Where they use a clock or an order, it is only ever to doubt an episode.
"""

from collections import defaultdict
from collections.abc import Sequence

from .._calls.call import Call, SampledChoice, client_left, is_hole
from .._core.digests import Conversation
from .._core.episodes import EpisodeState
from .._core.findings import ENGINE_UNAVAILABLE
from .._core.labels import is_aside
from .._core.links import Link
from .._wire.finish_reasons import ABORTS


def is_late(call: Call, episode: EpisodeState) -> bool:
    """By the client's side of it, as a proxy's upstream record may be stored a moment later."""
    return all(episode.is_after_end(record.id) for record in call.fronts)


def is_complete(calls: Sequence[Call], episode: EpisodeState | None) -> bool:
    """Whether each turn that was served has its record, and is in the episode."""
    holes = {record.id for call in calls for record in call.sides if is_hole(record)}
    if episode is None or episode.status == "open":
        return not holes
    if episode.missing:
        return False
    # A call that began after the end is no part of the episode, and neither is its hole.
    if any(id in episode.calls or id in episode.running for id in holes):
        return False
    return not _end_overtook_a_turn(calls, episode)


def _end_overtook_a_turn(calls: Sequence[Call], episode: EpisodeState) -> bool:
    """A tap waits for a slow disk only so long, and then lets the client have its reply.

    The agent finishes, another process ends the episode, and the last turn is stored after that:

        turn 2 served  ->  end lists only turn 1  ->  turn 2 stored, and looks like a straggler

    Only its time tells it from a true straggler. A time from before the episode began shows
    nothing but a wrong clock.
    """
    late = [call for call in calls if is_late(call, episode)]
    if not late or episode.ended_at is None:
        return False
    in_time = (call.record.started_at for call in calls if not is_late(call, episode))
    began = min([episode.started_at, *in_time])
    for call in filter(_was_served_whole, late):
        ended_at = call.record.ended_at
        if ended_at is not None and began <= ended_at < episode.ended_at:
            return True
    return False


def _was_served_whole(call: Call) -> bool:
    if call.record.status != "complete" or is_aside(call.record.labels):
        return False
    return any(sampled.delivered for sampled in call.sampled_choices)


def was_interrupted(calls: Sequence[Call], links: Sequence[Link], episode: EpisodeState) -> bool:
    """Whether the agent had to make do with a reply that the engine aborted.

    Its reward then tells of a weight update, and its earlier turns would take the blame.
    """
    own = [
        (call, link)
        for call, link in zip(calls, links, strict=True)
        if not is_late(call, episode) and not is_aside(call.record.labels)
    ]
    children: defaultdict[str | None, list[Call]] = defaultdict(list)
    for call, link in own:
        children[link.parent].append(call)
    for at, (call, link) in enumerate(own):
        if not _was_aborted(call):
            continue
        if followers := children[link.call]:
            is_mended = any(_continues(follower, call) for follower in followers)
        else:
            is_mended = any(_asks_again(later, call) for later, _ in own[at + 1 :])
        if not is_mended:
            return True
    return False


def _was_aborted(call: Call) -> bool:
    """By the engine. An agent that stops reading, as at its own timeout, has earned its reward."""
    if call.is_step or any(map(client_left, call.fronts)):
        return False
    if any(finding.code == ENGINE_UNAVAILABLE.code for finding in call.record.findings):
        return True
    if any(sampled.delivered and _engine_stopped(sampled) for sampled in call.sampled_choices):
        return True
    # A proxy that cannot go on with an aborted reply serves an error in its place.
    return call.record.status == "error" and any(map(_engine_stopped, call.unserved))


def _engine_stopped(sampled: SampledChoice) -> bool:
    """Not every API has a word for an abort.

    vLLM's Messages ends the reply with no reason at all, and SGLang's Responses calls it failed.
    An error before any output is no abort: the agent may have earned it, with a prompt too long.
    """
    choice, status = sampled.choice, sampled.record.status
    if choice.finish_reason in ABORTS:
        return True
    if status == "error":
        return bool(choice.token_ids or choice.text or choice.reasoning or choice.tool_calls)
    return status == "complete" and choice.finish_reason is None


def _continues(follower: Call, aborted: Call) -> bool:
    """Whether it goes on with that very reply, with no input in between."""
    if follower.asked is not None and follower.asked.prefill is not None:
        return True
    ends = {
        len(sampled.prompt) + len(sampled.choice.token_ids or ())
        for sampled in aborted.sampled_choices
        if sampled.prompt
    }
    return len(follower.prompt or ()) in ends


def _asks_again(later: Call, aborted: Call) -> bool:
    """Whether it got an answer to the same request. If that was aborted too, it is judged next."""
    if not any(sampled.delivered for sampled in later.sampled_choices):
        return False
    if later.asked is not None and aborted.asked is not None:
        return _question(later.asked) == _question(aborted.asked)
    return later.prompt is not None and later.prompt == aborted.prompt


def _question(asked: Conversation) -> tuple[object, ...]:
    return asked.history.content, asked.system, asked.model, asked.previous_response_id
