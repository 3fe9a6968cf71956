import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from orchestrator.errors import UserError
from orchestrator.runtime.cluster.connection import connect
from orchestrator.store.tracking import tags
from tests.jobs.sweeps.processes import HELD, held_worker, start, trials_of_last_sweep
from tests.runtime.cluster.nodes import two_nodes

JOINS = """
import os, pathlib, sys
from orchestrator.runtime.cluster.remote import on_every_node, require_shared_storage
from orchestrator.runtime.cluster.connection import connect
with connect(cores=1):  # leaves nothing in the way of joining a cluster
    pass
with connect(sys.argv[1], modules={"holding.py": pathlib.Path("holding.py")}) as ray:
    print([answer for _, answer in on_every_node(ray, lambda: __import__("holding").wait.__name__)])
    # Each process has a folder of its own under this name.
    require_shared_storage(ray, [pathlib.Path("/proc/self/cwd")])
"""


@pytest.mark.parametrize("address", ["ray://head:10001", "head", "head:port"])
def test_what_is_no_address_is_refused(address):
    with pytest.raises(UserError, match="host:port"), connect(address):
        pass


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_sweep_on_two_nodes_survives_the_loss_of_one(workdir, monkeypatch, server, cli_process):
    with two_nodes(monkeypatch) as (address, raylet):
        command = ["-m", *HELD, "name=cluster", f"ray.address={address}", f"tracking.uri={server.uri}"]
        holds = [Path("hold-0.001"), Path("hold-0.002")]
        for hold in holds:
            hold.touch()
        with start(*command, "optimizer.learning_rate=0.001,0.002,0.003") as driver:
            try:
                assert raylet in {held_worker(driver).ppid(), held_worker(driver).ppid()}
                for process in (node := psutil.Process(raylet), *node.children(recursive=True)):
                    process.kill()
            finally:
                for hold in holds:
                    hold.unlink()
            output = driver.stdout.read()
        assert driver.returncode == 0, output
        assert output.count("goes on from its last checkpoint") == 1
        _, trials = trials_of_last_sweep(server.uri)
        assert [run.status for run in trials] == ["FINISHED"] * 3
        [resumed_at] = [
            json.loads(run.tags[tags.RESUMED_AT]) for run in trials if tags.RESUMED_AT in run.tags
        ]
        assert resumed_at[0] > 0

        refused = cli_process(*command, "device=gpu")
        assert refused.returncode == 2
        assert "There is a machine with 1 core and 0 GPUs" in refused.stderr

        joined = subprocess.run(
            [sys.executable, "-c", JOINS, address], capture_output=True, text=True, timeout=300
        )
        assert "['wait']" in joined.stdout
        assert "does not see /proc/self/cwd" in joined.stderr

        stranger = cli_process(*command, env=os.environ | {"RAY_AUTH_TOKEN": "another"})
        assert stranger.returncode == 2
        assert "needs its token" in stranger.stderr
