"""Whether a call is steered, or only tapped.

A host with no `ask` still steers a call whose episode has `sampling`, so it looks that episode up.
Around a tap the user's stream comes first, so a look-up that fails or is slow leaves it a tap.
"""

from functools import partial

import anyio
import anyio.to_thread

from ..._core.episodes import EpisodeState
from ..._core.labels import is_aside
from ..._ledger.episodes.attempts import episode_state
from ..call import logger
from ..pending import PendingCall
from .drivers import in_threads

_LOOK_UP_SECONDS = 2.0


def is_steered(pending: PendingCall) -> bool:
    if (rollout := _rollout_to_look_up(pending)) is None:
        return bool(pending.settings.steering)
    look_up = partial(episode_state, pending.settings.ledger, rollout)
    return _has_sampling(in_threads([look_up], _LOOK_UP_SECONDS)[0])


async def is_steered_async(pending: PendingCall) -> bool:
    if (rollout := _rollout_to_look_up(pending)) is None:
        return bool(pending.settings.steering)
    look_up = partial(episode_state, pending.settings.ledger, rollout)
    try:
        with anyio.fail_after(_LOOK_UP_SECONDS):
            return _has_sampling(await anyio.to_thread.run_sync(look_up, abandon_on_cancel=True))
    except Exception as error:
        return _has_sampling(error)


def _rollout_to_look_up(pending: PendingCall) -> str | None:
    is_settled = bool(pending.settings.steering) or is_aside(pending.labels)
    return None if is_settled else pending.labels.get("rollout")


def _has_sampling(found: object) -> bool:
    if isinstance(found, Exception):
        logger.warning("An episode's `sampling`, if it has any, is not known: %r", found)
    return isinstance(found, EpisodeState) and bool(found.sampling)
