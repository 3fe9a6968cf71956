"""Kill workers, the chief and whole nodes of a run on two Ray nodes, and compare it with one left in peace.

    unshare -rn sh -c 'ip link set lo up && python -m benchmarks workers_campaign --kills 50'

Both nodes are on this machine, beside a head without cores. The reference runs on one worker, without Ray.
"""

import argparse
import contextlib
import os
import random
import secrets
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import psutil

from benchmarks.processes import ORCHESTRATOR
from benchmarks.stores import record

RUN = [
    "+experiment=digits",
    "model=cnn",
    "model.batch_norm=true",
    "optimizer.global_clipnorm=1",
    "trainer.epochs=25",
    "trainer.shards=2",
    "trainer.log_every=10",
    "checkpoint.every_seconds=0.3",
]
NODE = {"num_cpus": 1, "object_store_memory": 10**8, "include_dashboard": False}
STARTING_SHARE = 0.2
TRAINING_S = 1.5
STARTING_S = 10.0


class Command:
    def __init__(self, folder: Path, overrides: list[str]) -> None:
        self.log = folder / "log.txt"
        with self.log.open("ab") as log:
            command = [*ORCHESTRATOR, *RUN, *overrides]
            self.process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)

    def starts(self) -> int:
        return self.log.read_text().count("Training digits")

    def checkpoints(self) -> set[Path]:
        return set(self.log.parent.glob(".orchestrator/runs/*/files/checkpoints/step-*.npz"))

    def wait(self, seconds: float, until: Callable[[], object] = lambda: False) -> bool:
        """Wait that long or until the condition holds, and return whether the command still runs."""
        end = time.monotonic() + seconds
        while self.process.poll() is None and time.monotonic() < end and not until():
            time.sleep(0.05)
        if self.process.poll():
            sys.exit(f"exit status {self.process.returncode}:\n{self.log.read_text()}")
        return self.process.poll() is None

    def wait_for_training(self) -> bool:
        """Wait until the next start has saved once, since a run that never gets so far would give up."""
        starts = self.starts()
        self.wait(600, lambda: self.starts() > starts)
        saved = self.checkpoints()
        return self.wait(600, lambda: self.checkpoints() - saved)


def followers(nodes: list) -> list[tuple[psutil.Process, object]]:
    with contextlib.suppress(psutil.Error):
        found = [(each, node) for node in nodes for each in raylet(node).children()]
        return [(each, node) for each, node in found if each.name().startswith("ray::Follower")]
    return []


def raylet(node) -> psutil.Process:
    return psutil.Process(node.all_processes["raylet"][0].process.pid)


def kill(*roots: psutil.Process) -> None:
    for process in [each for root in roots for each in (root, *root.children(recursive=True))]:
        with contextlib.suppress(psutil.Error):
            process.kill()


def replace_lost_nodes(cluster, nodes: list) -> None:
    while len(nodes) < 2:
        nodes.append(cluster.add_node(**NODE))


def kill_node(cluster, nodes: list, node, *others: psutil.Process) -> None:
    kill(raylet(node), *others)
    nodes.remove(node)
    cluster.remove_node(node, allow_graceful=False)


def wait_for_a_moment(command: Command, moments: random.Random) -> bool:
    """Wait for a random moment of the start or of training, and return whether the command still runs."""
    if moments.random() < STARTING_SHARE:
        return command.wait(moments.uniform(0, STARTING_S))
    return command.wait_for_training() and command.wait(moments.uniform(0, TRAINING_S))


def one_run(cluster, nodes: list, folder: Path, kills: Counter, wanted: int, moments: random.Random) -> None:
    def start() -> Command:
        replace_lost_nodes(cluster, nodes)
        return Command(folder, [f"ray.address={cluster.address}", "device.workers=2"])

    command = start()
    while kills.total() < wanted:
        starts = command.starts()
        if not wait_for_a_moment(command, moments):
            return
        phase = "starting" if command.starts() == starts else "training"
        others = followers(nodes)
        supervisor = psutil.Process(command.process.pid)
        chiefs = supervisor.children()
        # A lost node comes back after the next start, which therefore has one worker.
        replace_lost_nodes(cluster, nodes)
        victims = []
        if chiefs:
            victims += ["chief", "chief"]
        if others:
            victims += ["worker", "worker", "node", "chief's node"]
            follower, followers_node = others[0]
        if not victims or record(folder)["runs"] == [("", "FINISHED")]:
            continue
        victim = moments.choice(victims)
        if victim == "chief":
            chiefs[0].kill()
        elif victim == "worker":
            follower.kill()
        elif victim == "node":
            kill_node(cluster, nodes, followers_node)
        else:  # the command runs there too
            chiefs_node = next(node for node in nodes if node is not followers_node)
            kill_node(cluster, nodes, chiefs_node, supervisor)
            command.process.wait()
            command = start()
        kills[victim, phase] += 1
        print(f"{kills.total()}: {victim}, while {phase}", flush=True)
    command.wait(3600)


def campaign(root: Path, wanted: int, moments: random.Random) -> None:
    import ray
    from ray.cluster_utils import Cluster

    reference = Path(tempfile.mkdtemp(dir=root))
    Command(reference, []).wait(3600)
    expected = record(reference)
    assert expected["weights"] and expected["curves"] and not expected["steps logged twice"]
    kills = Counter()
    runs = 0
    alone = 0
    nodes = []
    # Without its API server, the head neither reports usage nor asks cloud metadata services where it is.
    head = ray._private.node.Node
    with mock.patch.object(head, "start_api_server"), mock.patch.object(head, "_webui_url", "", create=True):
        cluster = Cluster(initialize_head=True, head_node_args=NODE | {"num_cpus": 0})
        try:
            while kills.total() < wanted:
                folder = Path(tempfile.mkdtemp(dir=root))
                one_run(cluster, nodes, folder, kills, wanted, moments)
                log = (folder / "log.txt").read_text()
                if differing := [part for part, value in record(folder).items() if value != expected[part]]:
                    sys.exit(f"A run differs in {', '.join(differing)}:\n{log}")
                time.sleep(5)
                if left := followers(nodes):
                    sys.exit(f"Left behind: {left}")
                runs += 1
                alone += log.count("room for 1 of the 2")
                print(f"run {runs}: identical", flush=True)
        finally:
            cluster.shutdown()
    print(f"{kills.total()} kills: {dict(kills)}\n{runs} runs, all identical; {alone} starts had one worker")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)


def main(options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp") as scratch:
        os.environ |= {
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_TMPDIR": scratch,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_enable_pipe_based_agent_to_parent_health_check": "1",
        }
        campaign(Path(scratch), options.kills, random.Random(options.seed))
