"""What befalls a gateway or the trainer. The engine has troubles of its own."""

import asyncio
import resource
import time
from collections import Counter
from contextlib import asynccontextmanager
from pathlib import Path

from .agents import Request


class Faults:
    def __init__(self, cluster, agents, draw):
        self._cluster, self._agents, self._draw = cluster, agents, draw
        self.kinds = [self.kill_gateway, self.slow_disk, self.full_disk, self.kill_trainer]
        self.counts = Counter()
        self.losses = []
        """From when to when a gateway could lose what it had to store."""

    async def strike(self, kind):
        self.counts[kind.__name__] += 1
        await kind(self._draw.choice(self._cluster.gateways))

    async def kill_gateway(self, gateway):
        """Its disk is slow just before, so that the kill often falls between two steps."""
        slow = Path(f"{gateway.switch}.slow")
        async with self._losing(gateway):
            slow.touch()
            await asyncio.sleep(self._draw.uniform(0, 0.4))
            gateway.check_is_running()
            await gateway.end(kill=True)
        slow.unlink()
        await gateway.start_server()

    async def kill_trainer(self, _):
        self._cluster.trainer.check_is_running()
        await self._cluster.trainer.end(kill=True)
        await self._cluster.trainer.start()

    async def full_disk(self, gateway):
        """The kernel refuses its every write to a file."""
        async with self._losing(gateway):
            _, most = before = resource.prlimit(gateway.pid, resource.RLIMIT_FSIZE)
            resource.prlimit(gateway.pid, resource.RLIMIT_FSIZE, (0, most))
            await asyncio.sleep(self._draw.uniform(0.1, 0.4))
            resource.prlimit(gateway.pid, resource.RLIMIT_FSIZE, before)

    async def slow_disk(self, gateway):
        """It stalls until some agents have timed out, and then it crawls."""
        stalled, slow = Path(f"{gateway.switch}.stalled"), Path(f"{gateway.switch}.slow")
        stalled.touch()
        await asyncio.sleep(self._draw.uniform(0.1, 0.4))
        await _catch_up(gateway)
        waiting = [request for request in self._agents.calling if request.gateway is gateway]
        leaving = [request for request in waiting if self._draw.random() < 0.7]
        for request in leaving:
            request.leave()
        await asyncio.gather(*(request.reply for request in leaving))
        await _catch_up(gateway)
        stalled.rename(slow)
        await asyncio.sleep(self._draw.uniform(0.3, 0.8))
        slow.unlink()

    @asynccontextmanager
    async def _losing(self, gateway):
        began = time.monotonic()
        # This waits for the gateway's queue, so an episode that was over by now can lose nothing.
        await Request(gateway, "GET", "/rollouts/e0").reply
        yield
        await Request(gateway, "GET", "/rollouts/e0").reply
        self.losses.append((began, time.monotonic()))


async def _catch_up(gateway):
    """Let its event loop deal with what has happened so far, however starved it is."""
    for _ in range(2):
        await Request(gateway, "GET", "/health").reply
