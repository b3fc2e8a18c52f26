"""One engine, some gateways and a trainer, each a process of its own."""

import asyncio
import os
import re
import sys
from contextlib import asynccontextmanager, suppress
from pathlib import Path

CONTROL_KEY = "key"
_ROOT = Path(__file__).parents[2]


class Process:
    """It can be started again after a kill. `port` is `None` while it does not listen."""

    def __init__(self, folder, module, *arguments):
        self._command = [sys.executable, "-m", f"tests.soak.{module}", *map(str, arguments)]
        self._environment = os.environ | {"STREAMTAP_CONTROL_KEY": CONTROL_KEY, "TMPDIR": folder}
        self._process = self.port = None
        self.log = []

    @property
    def pid(self):
        return self._process.pid

    async def start(self, *more):
        self._listens = asyncio.Event()
        self._process = await asyncio.create_subprocess_exec(
            *self._command,
            *more,
            cwd=_ROOT,
            env=self._environment,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
        )
        self._reading = asyncio.create_task(self._read())

    async def start_server(self):
        await self.start()
        await self._listens.wait()
        self.check_is_running()

    def check_is_running(self):
        assert not self._reading.done(), "".join(self.log[-40:])

    async def end(self, *, kill):
        self.port = None
        if self._process is not None:
            with suppress(ProcessLookupError):
                self._process.kill() if kill else self._process.terminate()
            await self._reading

    async def wait(self):
        await self._reading
        assert self._process.returncode == 0, "".join(self.log[-40:])

    async def _read(self):
        async for line in self._process.stdout:
            self.log.append(line.decode(errors="replace"))
            if found := re.search(rb"Listening on http://127.0.0.1:(\d+)", line):
                self.port = int(found[1])
                self._listens.set()
        await self._process.wait()
        self._listens.set()


class Cluster:
    def __init__(self, ledger, *, seed, trouble_share, prune_every):
        self.ledger, self._folder = ledger, str(ledger.parent)
        self.checkpoint = ledger.with_name("checkpoint")
        self.engine = Process(self._folder, "engine", seed, trouble_share)
        self.trainer = Process(self._folder, "trainer", ledger, self.checkpoint, prune_every)
        self.gateways = []

    @asynccontextmanager
    async def running(self, *, gateways):
        try:
            await self.engine.start_server()
            self.gateways = [self._gateway(number) for number in range(gateways)]
            await asyncio.gather(*(gateway.start_server() for gateway in self.gateways))
            yield self
        finally:
            for process in (*self.gateways, self.trainer, self.engine):
                await process.end(kill=True)

    async def drain(self):
        """Stop the gateways as an operator would, and have the trainer take what is left."""
        for gateway in self.gateways:
            gateway.check_is_running()
        await asyncio.gather(*(gateway.end(kill=False) for gateway in self.gateways))
        await self.trainer.end(kill=True)
        await self.trainer.start("drain")
        await self.trainer.wait()

    def _gateway(self, number):
        switch = self.ledger.with_name(f"disk-{number}")
        serve = ["serve", f"http://127.0.0.1:{self.engine.port}", self.ledger, "--port", 0]
        gateway = Process(self._folder, "gateway", switch, *serve)
        gateway.switch = switch
        return gateway
