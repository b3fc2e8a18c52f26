"""An episode's steps for a caller that has only its id, such as the gateway's routes.

Each blocks, checks all that it can before it writes, and is safe to repeat, as an HTTP client does.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ..._core.episodes import MAIN_REWARD, EpisodeState
from ..._core.errors import UsageError
from .checks import check_ending, check_name, check_reward, check_reward_name
from .episode import Episode
from .state import episode_from

if TYPE_CHECKING:
    from ..ledger import Ledger


class UnknownEpisode(UsageError):
    """The ledger has neither a start nor a call with this id."""

    def __init__(self, rollout: str) -> None:
        super().__init__(f"episode {rollout!r} was never started and has no call: is it mistyped?")


def episode_state(ledger: "Ledger", rollout: str | None) -> EpisodeState | None:
    """The state of an episode, or `None` if there is none. It is cheap enough for each call.

    It does not look at the calls, so `missing` says nothing.
    """
    if rollout is None or not ledger._may_have_episodes():
        return None
    ledger._wait_for_queued_start()
    with ledger._reader() as reader:
        return episode_from(reader.episode_entries(rollout), ())


def episode_progress(ledger: "Ledger", rollout: str) -> tuple[EpisodeState, int]:
    """The state of an episode, and how many calls it has. One that was only called is open.

    Raises:
        UnknownEpisode: It has no start and no call.
    """
    ledger._flush().wait_stored()
    with ledger._reader() as reader:
        state = episode_from(reader.episode_entries(rollout), ())
        # The two sides of a proxy's exchange are one call.
        calls = {record.labels.get("exchange", record.id) for record in reader.records(rollout)}
    if state is None and not calls:
        raise UnknownEpisode(rollout)
    return state or EpisodeState(id=rollout), len(calls)


def start_attempt(
    ledger: "Ledger",
    rollout: str,
    *,
    group: str | None = None,
    labels: Mapping[str, str] | None = None,
    sampling: Mapping[str, Any] | None = None,
    train: bool = True,
) -> None:
    """Open an episode that is to make its calls from now on.

    Raises:
        EpisodeConflict: The id has calls or an end, or was started in another way.
    """
    episode = Episode(
        ledger, group=group, rollout=rollout, labels=labels, sampling=sampling, train=train
    )
    episode._begin_attempt()


def finish_attempt(
    ledger: "Ledger",
    rollout: str,
    *,
    reward: float | None = None,
    rewards: Mapping[str, float] | None = None,
    failed: bool = False,
    retry: bool = False,
) -> bool:
    """Reward and end an episode in one entry. If this raises a `UsageError`, nothing has changed.

    Returns whether this call ended it, and was no repeat.

    Raises:
        UnknownEpisode: It has no start and no call.
        EpisodeConflict: It has ended in another way.
    """
    check_name("rollout", rollout)
    check_ending(failed, retry)
    given = _checked_rewards(reward, rewards)
    if episode_state(ledger, rollout) is None:
        ledger._flush().wait_stored()
        with ledger._reader() as reader:
            if not reader.calls(rollout):
                raise UnknownEpisode(rollout)
    return Episode(ledger, rollout=rollout)._end_with(given, failed=failed, retry=retry)


def _checked_rewards(reward: object, named: object) -> dict[str, float]:
    if not isinstance(named, Mapping | None):
        raise UsageError(f"rewards must map names to numbers, not be {named!r:.60}")
    given = {check_reward_name(name): check_reward(value) for name, value in (named or {}).items()}
    if reward is not None:
        number = check_reward(reward)
        if given.setdefault(MAIN_REWARD, number) != number:
            raise UsageError(f"reward and rewards[{MAIN_REWARD!r}] are one reward, but differ")
    return given
