"""The two runs. Each returns its figures, and a line for each episode that came out wrong."""

import asyncio
import json
import random
import time

from .agents import Agents, Request
from .cluster import Cluster
from .faults import Faults
from .oracle import judge
from .trainer import GROUP_SIZE, steps_in

_AT_ONCE = 16


async def soak(ledger, *, seed, rounds, round_size, trouble_share, prune_every):
    """Each round has one fault, which strikes while its episodes are running."""
    cluster = Cluster(ledger, seed=seed, trouble_share=trouble_share, prune_every=prune_every)
    async with cluster.running(gateways=2):
        await cluster.trainer.start()
        agents = Agents(cluster.gateways, seed=seed, slow_share=trouble_share)
        faults = Faults(cluster, agents, draw := random.Random(seed))

        async def strike(kind, after):
            while len(agents.episodes) < after:
                await asyncio.sleep(0.01)
            await faults.strike(kind)

        for number in range(rounds):
            kind = faults.kinds[number % len(faults.kinds)]
            after = len(agents.episodes) + draw.randint(round_size // 4, round_size * 3 // 4)
            await asyncio.gather(_play(agents, round_size), strike(kind, after))
        cluster.trainer.check_is_running()
        await cluster.drain()
        troubles = json.loads((await Request(cluster.engine, "GET", "/counts").reply).body)
    steps = steps_in(cluster.checkpoint)
    outcomes, wrongs = judge(agents.episodes, steps, faults.losses)
    figures = {
        "episodes": dict(outcomes),
        "faults": dict(faults.counts),
        "engine": troubles,
        "timeouts": sum(episode.timeouts for episode in agents.episodes),
        "prunes": sum(step["prunes"] for step in steps),
    }
    return figures, wrongs + _tracebacks(cluster)


async def overload(ledger, *, seed, seconds, factor=4):
    """Begin `factor` times as many episodes a second as one gateway serves in that very flood."""
    cluster = Cluster(ledger, seed=seed, trouble_share=0, prune_every=10**9)
    async with cluster.running(gateways=1):
        agents = Agents(cluster.gateways, seed=seed, slow_share=0)
        await _play(agents, 2 * _AT_ONCE)  # to warm it up
        at_ease = served = 400 / await _timed(_play(agents, 400))
        begun = 0
        while begun < factor * served:  # again, if it turns out to serve more than was thought
            count = round(1.2 * factor * served * seconds / GROUP_SIZE) * GROUP_SIZE
            served = count / await _timed(_arrive(agents, count, seconds))
            begun = count / seconds
        await cluster.drain()
    outcomes, wrongs = judge(agents.episodes, steps_in(cluster.checkpoint))
    flood = agents.episodes[-count:]
    figures = {
        "episodes": dict(outcomes),
        "served a second, at ease": round(at_ease),
        "begun a second": round(count / (flood[-1].began - flood[0].began)),
        "served a second, overloaded": round(served),
        "turns, overloaded": sum(len(episode.turns) for episode in flood),
        "most at once": max(sum(o.began <= e.began < o.ended for o in flood) for e in flood),
    }
    return figures, wrongs + _tracebacks(cluster)


async def _play(agents, count):
    left = iter(range(count))

    async def one_after_another():
        for _ in left:
            await agents.play()

    await asyncio.gather(*(one_after_another() for _ in range(_AT_ONCE)))


async def _arrive(agents, count, seconds):
    """At an even pace, whether or not the earlier ones are over."""
    began = time.monotonic()
    async with asyncio.TaskGroup() as tasks:
        for number in range(count):
            if (early := began + seconds * number / count - time.monotonic()) > 0:
                await asyncio.sleep(early)
            tasks.create_task(agents.play())


async def _timed(work):
    began = time.monotonic()
    await work
    return time.monotonic() - began


def _tracebacks(cluster):
    logs = ("".join(process.log) for process in (*cluster.gateways, cluster.trainer))
    return [log[log.index("Traceback") :][:6000] for log in logs if "Traceback" in log]
