"""Many workers give what one process does."""

import json

import pytest
from distributed import Client

from tests.cli import run
from tests.ledger.stores import write
from tests.records import chain
from tests.wire import DONE, chat, sse

from .cluster import DieOnce, loopback_cluster


@pytest.fixture(scope="module")
def commands(tmp_path_factory):
    folder = tmp_path_factory.mktemp("work")
    (folder / "logs").mkdir()
    for number in range(600):
        (folder / "logs" / f"{number:03}.sse").write_bytes(sse(*chat(number)) + DONE)
    labels = [{"rollout": str(number)} if number % 2 else {} for number in range(150)]
    write(folder / "runs", [c for n, x in enumerate(labels) for c in chain(3, start=n, **x)])
    return {
        "replay": ["replay", "--json", folder / "logs"],
        "export": ["export", folder / "runs"],
        "audit": ["audit", "--json", folder / "runs"],
    }


def output(*arguments):
    done = run(*arguments)
    assert done.returncode == 0 and done.stdout, done.stderr
    rows = map(json.loads, done.stdout.splitlines())
    return [row | {"id": None, "started_at": None} for row in rows]  # these are new in each replay


@pytest.mark.parametrize("name", ["replay", "export", "audit"])
def test_a_pool(commands, name):
    assert output(*commands[name], "--jobs", 2) == output(*commands[name])


def test_a_dask_cluster_that_loses_a_worker_in_each_command(commands, tmp_path):
    with loopback_cluster(tmp_path) as cluster, Client(cluster) as client:
        for name, command in commands.items():
            client.wait_for_workers(2)
            client.register_plugin(DieOnce(tmp_path / name))
            assert output(*command, "--scheduler", cluster.scheduler_address) == output(*command)
            assert (tmp_path / name).exists(), "no worker was killed"
