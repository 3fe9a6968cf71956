"""Ray on the nodes of a Slurm job: a head here, and one srun step that joins it on each other node.

`ray symmetric-run` has the same layout, but it ends with `ray stop`, which also kills the Ray of the user's
other jobs on a shared node.
"""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import IO, Any

from orchestrator.errors import UserError
from orchestrator.runtime.cluster import slurm
from orchestrator.runtime.cluster.remote import live_nodes

JOIN_SECONDS = 300
LEAVE_SECONDS = 10
# They describe the job's tasks or this machine. srun would read them as options, or pass them on.
_NOT_FOR_STEPS = (
    *("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_TASKS_PER_NODE", "SLURM_CPUS_PER_", "SRUN_CPUS_PER_TASK"),
    *("SLURM_GPU", "SLURM_TRES_", "SLURM_CPU_BIND", "SLURM_DISTRIBUTION", "SLURM_EXACT", "SLURM_EXCLUSIVE"),
)


def own_resources() -> dict[str, Any]:
    """Return what this machine offers to Ray. A count of None leaves Ray to find it."""
    if not slurm.this_node():
        return {"num_cpus": 0, "num_gpus": 0, "memory": None}
    slurm.complete_gpu_masks()
    mask = os.environ.get(slurm.CUDA_MASK, os.environ.get(slurm.HIP_MASK))
    gpus = None
    if mask is not None:
        gpus = len(set(mask.split(",")) - {"", "-1", "NoDevFiles"})
    allowed = len(os.sched_getaffinity(0))
    return {"num_cpus": min(allowed, slurm.cores() or allowed), "num_gpus": gpus, "memory": slurm.memory()}


def address_towards(host: str) -> str:
    """Find this machine's address on the way to `host`, sending nothing. Its name often means loopback."""
    try:
        with socket.socket(type=socket.SOCK_DGRAM) as route:
            route.connect((host, 1))
            return str(route.getsockname()[0])
    except OSError as error:
        raise UserError(
            f"This machine has no route to {host}, of Slurm job {slurm.job()}: {error}\n"
            "Ask for one node with --nodes=1, or start Ray yourself and pass ray.address."
        ) from None


@contextmanager
def joined_by(ray: Any, nodes: Sequence[str]) -> Iterator[None]:
    """Make these nodes part of the Ray that this process is connected to, within the block."""
    head = ray.get_runtime_context().gcs_address
    gpus = slurm.gpus_by_node()
    with ExitStack() as stack:
        logs = {node: stack.enter_context(tempfile.TemporaryFile()) for node in nodes}
        steps: dict[str, subprocess.Popen] = {}
        stack.callback(_end, steps)
        for node in nodes:
            steps[node] = _start_step(node, gpus.get(node), head, logs[node])
        deadline = time.monotonic() + JOIN_SECONDS
        while missing := sorted(set(nodes) - {node["NodeName"] for node in live_nodes(ray)}):
            ended = [node for node in missing if steps[node].poll() is not None]
            if ended or time.monotonic() > deadline:
                node = (ended or missing)[0]
                cause = "did not start" if ended else f"did not join {head} in {JOIN_SECONDS} s"
                raise UserError(
                    f"Ray on {node}, of Slurm job {slurm.job()}, {cause}. {_last_lines(logs[node])}\n"
                    "Each node must have this Python and the working folder at the same paths, and reach "
                    "the others on any port."
                )
            time.sleep(0.2)
        yield


def _start_step(node: str, gpus: int | None, head: str, log: IO[bytes]) -> subprocess.Popen:
    """Start a step on one node. Each has its own, so that losing one node leaves the others."""
    where = [f"--nodelist={node}", "--nodes=1", "--ntasks=1", "--whole", "--overlap", "--cpu-bind=none"]
    # Without this, the step would ask for the job's count, which may be for a task or for all nodes.
    if gpus:
        where.append(f"--gres=gpu:{gpus}")
    elif gpus == 0:
        where.append("--gres=none")
    srun = ["srun", *where, "--mpi=none", "--export=ALL", "--job-name=ray"]
    variables = {name: value for name, value in os.environ.items() if not name.startswith(_NOT_FOR_STEPS)}
    for mask in (slurm.CUDA_MASK, slurm.HIP_MASK, slurm.ROCR_MASK):
        if gpus is not None or variables.get(mask) == "-1":  # any other mask is the user's, for all nodes
            variables.pop(mask, None)
    try:
        # Outside this process's group, so that Ctrl-C leaves the node up while its work is saved.
        return subprocess.Popen(
            [*srun, sys.executable, "-m", "orchestrator.runtime.cluster.node", head],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            env=variables | {slurm.SPANNED: "1"},
            process_group=0,
        )
    except OSError as error:
        raise UserError(
            f"Could not run srun for the nodes of Slurm job {slurm.job()}: {error}\n"
            "Put it on the PATH, or unset SLURM_JOB_ID to use this machine alone."
        ) from None


def _end(steps: dict[str, subprocess.Popen]) -> None:
    """Close each node's input, which makes it leave. That also happens when this process is killed."""
    for step in steps.values():
        assert step.stdin
        step.stdin.close()
    deadline = time.monotonic() + LEAVE_SECONDS
    for step in steps.values():
        with suppress(subprocess.TimeoutExpired):
            step.wait(max(0, deadline - time.monotonic()))
        step.kill()  # a helper of srun's then ends the step
        step.wait()


def _last_lines(log: IO[bytes]) -> str:
    log.seek(0)
    return "\n".join(log.read().decode(errors="replace").strip().splitlines()[-4:])
