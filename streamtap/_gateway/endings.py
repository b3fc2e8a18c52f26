"""Stops the calls of an episode that has ended, so that the engine samples no more for them.

Another worker or the trainer's own process may have ended it, and only the ledger tells of that.
So while calls are running, one task looks their episodes up.
"""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import anyio.to_thread

from .._core.errors import Error
from .._engines import CallFailed
from .._ledger import Ledger
from .._ledger.episodes.attempts import episode_state
from .._live.steered.call import EPISODE_ENDED
from .._live.steered.responding import Responder

logger = logging.getLogger("streamtap")

_SHORTEST_PAUSE = 0.5
_SHARE_OF_TIME = 0.05  # with thousands of calls running, it looks less often


class Endings:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._running: defaultdict[str, set[Responder]] = defaultdict(set)
        self._watcher: asyncio.Task[None] | None = None

    @contextmanager
    def watching(self, rollout: str, call: Responder) -> Iterator[None]:
        self._running[rollout].add(call)
        self._watcher = self._watcher or asyncio.create_task(self._watch())
        try:
            yield
        finally:
            self._running[rollout].remove(call)
            if not self._running[rollout]:
                del self._running[rollout]
            if not self._running:
                self._watcher.cancel()
                self._watcher = None

    def stop(self, rollout: str) -> None:
        for call in self._running.get(rollout, ()):
            call.stop(CallFailed(*EPISODE_ENDED))

    async def _watch(self) -> None:
        pause = _SHORTEST_PAUSE
        while True:
            await asyncio.sleep(pause)
            started, rollouts = time.monotonic(), list(self._running)
            ended = await anyio.to_thread.run_sync(self._ended, rollouts, abandon_on_cancel=True)
            for rollout in ended:
                self.stop(rollout)
            pause = max(_SHORTEST_PAUSE, (time.monotonic() - started) / _SHARE_OF_TIME)

    def _ended(self, rollouts: list[str]) -> list[str]:
        try:
            states = [episode_state(self._ledger, rollout) for rollout in rollouts]
        except (Error, OSError) as error:
            logger.info("The ledger cannot say which episodes have ended: %s", error)
            return []
        return [state.id for state in states if state is not None and state.status != "open"]
