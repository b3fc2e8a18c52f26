"""Meets a plan's needs.

In a rollout, a plan gets only lasting answers. A render that is refused or slow is sent again, so
a busy engine slows the call down and never costs it its ids. Outside a rollout the caller's stream
comes first: whatever fails or is late is answered with `None`, and the plan goes on without it.
"""

from contextlib import closing
from functools import partial
from typing import TypeVar

from ..._core.episodes import EpisodeState
from ..._engines import CallFailed, Fetch, FindEpisode, FindPrefix, SideReply, Wait
from ..._engines.needs import Steps
from ..call import logger
from ..pending import Settings
from .orders import LookUp, Orders, SendAside
from .patience import GaveUp, Patience, Trouble, trouble_of

T = TypeVar("T")

_HASTY_LOOK_UP_SECONDS = 10.0


class Needs:
    def __init__(self, settings: Settings, server: str, rollout: str | None) -> None:
        self._settings = settings
        self._server = server
        self._rollout = rollout
        self._was_held = False
        self._episode: list[EpisodeState | None] = []  # once it has been looked up

    def meet(self, steps: Steps[T]) -> Orders[T]:
        answer: object = None
        with closing(steps):
            while True:
                try:
                    need = steps.send(answer)
                except StopIteration as end:
                    result: T = end.value
                    return result
                if isinstance(need, Fetch):
                    answer = yield from self._fetch(need)
                elif isinstance(need, FindEpisode):
                    answer = yield from self.episode()
                elif isinstance(need, Wait):
                    answer = yield need
                else:
                    answer = yield from self._look_up(need)

    def episode(self) -> Orders[EpisodeState | None]:
        if self._rollout is None:
            return None
        if not self._episode:
            state = yield from self._look_up(FindEpisode())
            self._episode.append(state if isinstance(state, EpisodeState) else None)
        return self._episode[0]

    def hold(self, seconds: float) -> Orders[None]:
        """Wait, and count that among the held calls."""
        counts = self._settings.counts
        counts["held_total", ""] += not self._was_held
        self._was_held = True
        counts["held", ""] += 1
        try:
            yield Wait(seconds)
        finally:
            counts["held", ""] -= 1

    def _look_up(self, need: FindPrefix | FindEpisode) -> Orders[object]:
        work = partial(need.look_up, self._settings.ledger, self._rollout)
        patience = Patience(self._settings.max_wait)
        while True:
            seconds = _HASTY_LOOK_UP_SECONDS if self._rollout is None else patience.left
            found = yield LookUp(work, seconds)
            if not isinstance(found, Exception):
                return found
            is_late = isinstance(found, TimeoutError)
            if self._settings.strict and not is_late:
                raise found
            if self._rollout is None:
                logger.error("No prefix could be looked up; the call goes on", exc_info=found)
                return None
            if is_late or (pause := patience.pause_after(Trouble.FAULT)) is None:
                logger.error("The ledger cannot be read, so a call fails", exc_info=found)
                raise CallFailed(503, "The ledger cannot be read. Try again")
            yield from self.hold(pause)

    def _send(self, order: SendAside) -> Orders[list[SideReply | Exception]]:
        outcomes: list[SideReply | Exception] = yield order
        if any(isinstance(outcome, ConnectionError) for outcome in outcomes):
            self._settings.steering.lost_contact(self._server)
        return outcomes

    def _fetch(self, need: Fetch) -> Orders[list[SideReply | None]]:
        if self._rollout is None:
            outcomes = yield from self._send(SendAside(need.requests, need.timeout, need.timeout))
            return [None if isinstance(outcome, Exception) else outcome for outcome in outcomes]
        replies: list[SideReply | None] = [None] * len(need.requests)
        patience, seconds = Patience(self._settings.max_wait), 2 * need.timeout
        unanswered = list(range(len(replies)))
        while True:
            requests = tuple(need.requests[at] for at in unanswered)
            outcomes = yield from self._send(
                SendAside(requests, min(seconds, patience.left), patience.left)
            )
            troubles = {}
            for at, outcome in zip(unanswered, outcomes, strict=True):
                replies[at] = None if isinstance(outcome, Exception) else outcome
                if trouble := _trouble_in(outcome):
                    troubles[at] = trouble
            if not troubles:
                return replies
            if any(isinstance(outcome, TimeoutError) for outcome in outcomes):
                seconds *= 2  # or a render that needs longer would never be waited for
            unanswered = list(troubles)
            worst = min(troubles.values(), key=list(Trouble).index)
            if (pause := patience.pause_after(worst)) is not None:
                yield from self.hold(pause)
            elif worst is Trouble.FAULT and patience.tries[worst] > 2:
                return replies  # the engine fails on this very request, and always will
            elif worst is Trouble.UNREACHABLE:
                raise CallFailed(502, "The engine did not answer")
            else:
                raise GaveUp()


def _trouble_in(outcome: object) -> Trouble | None:
    if isinstance(outcome, SideReply):
        return trouble_of(outcome.status)
    if isinstance(outcome, TimeoutError):
        return Trouble.BUSY
    return Trouble.UNREACHABLE if isinstance(outcome, ConnectionError) else Trouble.FAULT
