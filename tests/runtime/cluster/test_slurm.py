"""Slurm's variables and commands as release 22.05 gives them. The benchmark `slurm_jobs` uses a real one."""

import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path
from unittest import mock

import psutil
import pytest

from orchestrator.errors import UserError
from orchestrator.runtime.cluster import slurm
from orchestrator.runtime.cluster.connection import connect, is_cluster
from orchestrator.runtime.cluster.remote import on_every_node, require_shared_locks
from orchestrator.runtime.devices import budget

BATCH_SCRIPT = Path(__file__).parents[3] / "examples/train.sbatch"
BATCH = {"SLURM_JOB_ID": "7", "SLURMD_NODENAME": "n1", "SLURM_JOB_NODELIST": "n[1-2]", "SLURM_GTIDS": "0"}
SCONTROL = """
case "$*" in
    "show hostnames n[1-2]") printf 'n1\\nn2\\n' ;;
    "show hostnames "*) echo "$3" ;;
    "--oneliner show node n2") echo "NodeName=n2 NodeAddr=127.0.0.1 NodeHostName=n2" ;;
    "--details show job 7")
        echo "     Nodes=n1 CPU_IDs=0 Mem=4000 GRES="
        echo "     Nodes=n2 CPU_IDs=0 Mem=4000 GRES=shard:8(0/4),gpu:a100:2(IDX:2-3)" ;;
    *) echo "$*" >> asked ;;
esac
"""
SRUN = """
while [[ $1 == --* ]]; do
    case $1 in
        --nodelist=*) export SLURMD_NODENAME=${1#*=} ;;
        --gres=gpu:2) export CUDA_VISIBLE_DEVICES=2,3 ;;
    esac
    shift
done
SLURM_STEP_ID=0 exec "$@"
"""


@pytest.fixture
def install(workdir, monkeypatch):
    """Puts a shell script on the PATH."""
    monkeypatch.setenv("PATH", f"{workdir}{os.pathsep}{os.environ['PATH']}")

    def write(name, text):
        (workdir / name).write_text(f"#!/bin/bash\n{textwrap.dedent(text)}")
        (workdir / name).chmod(0o755)

    return write


@pytest.fixture
def job(install):
    """The batch script of a job with two nodes, whose variables a test may change."""
    install("scontrol", SCONTROL)
    install("srun", SRUN)
    with mock.patch.dict(os.environ, BATCH, SLURM_JOB_NUM_NODES="2", SLURM_CPUS_ON_NODE="1"):
        yield os.environ


@pytest.mark.parametrize(
    ("variables", "cores", "has_other_nodes"),
    [
        ({}, 8, True),
        ({"SLURM_JOB_NUM_NODES": "1"}, 8, False),
        ({"SLURM_STEP_ID": "4294967290"}, 8, True),  # the shell of salloc, on a node
        ({"SLURMD_NODENAME": "", "SLURM_JOB_NUM_NODES": "1"}, 64, True),  # and on a login node
        ({"SLURM_STEP_ID": "0", "SLURM_GTIDS": "0,1,2,3"}, 2, False),
        ({"SLURM_STEP_ID": "3", "SLURM_CPUS_PER_TASK": "3"}, 3, False),
        ({"SLURM_JOB_ID": ""}, 64, False),
    ],
)
def test_a_process_keeps_to_what_slurm_gave_it(job, monkeypatch, capsys, variables, cores, has_other_nodes):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.setattr(budget, "CGROUP_MEMBERSHIP", Path("absent"))
    job.update({"SLURM_CPUS_ON_NODE": "8", "SLURM_MEM_PER_CPU": "10", **variables})
    assert (budget.usable_cores(), is_cluster()) == (cores, has_other_nodes)
    assert (budget.usable_memory() == 80 * 2**20) == (cores < 64)
    slurm.warn_idle_nodes()
    assert ("Slurm job 7" in capsys.readouterr().err) == has_other_nodes


def test_ray_spans_the_job_with_each_nodes_own_resources_and_leaves_nothing(job, workdir):
    (workdir / "users_module.py").write_text("ANSWER = 42")
    job["CUDA_VISIBLE_DEVICES"] = "5"
    handler, others = signal.getsignal(signal.SIGTERM), set(psutil.Process().children(recursive=True))

    def look():
        return os.environ["SLURMD_NODENAME"], __import__("users_module").ANSWER, is_cluster()

    with connect(cores=99) as ray:
        held = {
            node["NodeName"]: (node["Resources"]["CPU"], node["Resources"]["GPU"]) for node in ray.nodes()
        }
        assert held == {"n1": (1, 1), "n2": (1, 2)}
        assert sorted(seen for _, seen in on_every_node(ray, look)) == [("n1", 42, False), ("n2", 42, False)]
        assert signal.getsignal(signal.SIGTERM) == handler
        require_shared_locks(ray, workdir)
        started = set(psutil.Process().children(recursive=True)) - others
    _, left = psutil.wait_procs(started, timeout=30)
    assert [process for process in left if process.status() != psutil.STATUS_ZOMBIE] == []


def test_locks_that_do_not_reach_another_node_are_refused(workdir, monkeypatch):
    # A process may always take again the POSIX lock that it holds, as another node could on such a mount.
    monkeypatch.setattr("orchestrator.runtime.cluster.remote.on_every_node", lambda _, look: [("n2", look())])
    with pytest.raises(UserError, match="do not reach the Ray node n2"):
        require_shared_locks(None, workdir)
    assert not list(workdir.iterdir())


@pytest.mark.slow
def test_a_node_that_does_not_start_is_reported_with_what_srun_said(job, install):
    install("srun", "echo 'srun: error: Unable to create step' >&2; exit 1")
    with pytest.raises(UserError, match=r"n2, of Slurm job 7.*Unable to create step"), connect():
        pass
    assert slurm.SPANNED not in os.environ


@pytest.mark.parametrize(
    ("sent", "status", "requeued"),
    [(signal.SIGUSR1, 138, "7"), (signal.SIGUSR1, 138, "7_0"), (signal.SIGTERM, 143, ""), (0, 3, "")],
)
def test_the_batch_script_waits_for_the_save_and_requeues_only_after_the_warning(
    job, install, workdir, sent, status, requeued, monkeypatch
):
    if "_" in requeued:
        monkeypatch.setenv("SLURM_ARRAY_JOB_ID", "7")
        monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "0")
    (workdir / "command.py").write_text("""
import pathlib, sys, time
from orchestrator.runtime.signals.stop import Stop
with Stop() as stop, stop.deferred():
    time.sleep(0.2)
    print(*sys.argv[1:], sep="|", flush=True)
    while sys.argv[-1] != "0" and not stop.requested:
        time.sleep(0.01)
    time.sleep(0.2)
    pathlib.Path("saved").touch()
    try:
        stop.raise_if_requested()
    except KeyboardInterrupt as stopped:
        sys.exit(stopped.exit_status)
sys.exit(3)
""")
    install("python", f'exec "{sys.executable}" command.py "$@"')
    command = ["bash", BATCH_SCRIPT, "run_name=a b", str(int(sent))]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, process_group=0) as shell:
        assert shell.stdout.readline() == f"-m|orchestrator|run_name=a b|{int(sent)}\n"
        (os.killpg if sent == signal.SIGTERM else os.kill)(shell.pid, sent)
    assert (shell.returncode, (workdir / "saved").exists()) == (status, True)
    asked = (workdir / "asked").read_text() if (workdir / "asked").exists() else ""
    assert asked == (f"requeue {requeued}\n" if requeued else "")
