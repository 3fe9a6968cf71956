"""Submit examples/train.sbatch to a real Slurm, interrupt the jobs, and compare their weights.

    python -m benchmarks slurm_jobs [run] [workers] [sweep]

Slurm runs in a private network that has only a loopback device, so this needs root. A job is held back by a
hook until its last start. Each must then end with the weights of the same command outside Slurm.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from benchmarks.arguments import add_names
from benchmarks.crashes import slurm_site
from benchmarks.crashes.slurm_site import output, wait_until
from benchmarks.processes import ORCHESTRATOR, ROOT, run_command
from orchestrator.store.tracking import tags
from orchestrator.store.tracking.connection import open_store
from orchestrator.store.tracking.store import Query

BATCH_SCRIPT = ROOT / "examples/train.sbatch"
COMMON = ["+experiment=digits", "trainer.epochs=60", "model.hidden=[16]", "model.dropout=0.1", "device=cpu"]
COMMON += ["trainer.jit=false", "hooks=[held.back]", "checkpoint.every_seconds=1000"]
HOOK = """
import os, pathlib, time

def back(evaluation):
    if node := os.environ.get("SLURMD_NODENAME"):
        start = os.environ.get("SLURM_RESTART_COUNT", "0")
        pathlib.Path(f"training-{start}-{node}").touch()
        if not pathlib.Path("last-start").exists():
            time.sleep(3)
"""
# Options for sbatch, the command, and what is added to it outside Slurm.
CASES = {
    "run": (["--cpus-per-task=1"], [], ["device.threads=1"]),
    "workers": (
        ["--nodes=2"],
        ["trainer.shards=2", "device.workers=2"],
        ["device.threads=1", "device.workers=1"],
    ),
    "sweep": (["--nodes=2"], ["-m", "seed=0,1"], ["device.threads=1"]),
}


def weights() -> list[str]:
    """Return the digest of every run here that trained. One that started anew would add an entry."""
    runs = [run for run in open_store().search(Query(trials=True)) if "train/loss" in run.metrics]
    return sorted(run.tags.get(tags.WEIGHTS_SHA256, run.status) for run in runs)


def interrupted_job(options: list[str], command: list[str]) -> None:
    """Run a job whose first start ends with Slurm's warning of the time limit, and its second preempted."""
    job = output("sbatch", "--parsable", "--output=log", "--time=60", *options, str(BATCH_SCRIPT), *command)
    nodes = 2 if "-m" in command else 1  # on which a hook is called

    def state() -> str:
        return output("squeue", "--noheader", "--states=all", f"--job={job}", "--format=%T")

    def wait_for_training(start: int) -> None:
        wait_until(lambda: state() == "FAILED" or len(list(Path().glob(f"training-{start}-*"))) == nodes)

    wait_for_training(0)
    output("scontrol", "update", f"JobId={job}", "TimeLimit=2")  # which makes the warning due
    wait_until(lambda: state() in ("PENDING", "FAILED", "TIMEOUT"))
    output("scontrol", "update", f"JobId={job}", "TimeLimit=60")
    wait_for_training(1)
    output("scontrol", "requeue", job)
    wait_until(lambda: state() == "PENDING")
    Path("last-start").touch()
    wait_until(lambda: state() in ("COMPLETED", "FAILED"))


def check(case: str, root: Path) -> bool:
    options, command, outside = CASES[case]
    found = {}
    for place in ("slurm", "outside"):
        (root / case / place).mkdir(parents=True)
        os.chdir(root / case / place)
        Path("held.py").write_text(HOOK)
        if place == "slurm":
            try:
                interrupted_job(options, [*command, *COMMON])
            finally:
                print(Path("log").read_text(), flush=True)
        else:
            run_command([*ORCHESTRATOR, *command, *COMMON, *outside])
        found[place] = weights()
    if found["outside"] and found["slurm"] == found["outside"]:
        print(f"{case}: the same weights\n", flush=True)
        return True
    print(f"{case}: {found}\n", flush=True)
    return False


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_names(parser, "cases", CASES)


def main(options: argparse.Namespace) -> int:
    slurm_site.move_to_private_network()
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    os.environ.pop("MLFLOW_TRACKING_URI", None)
    with tempfile.TemporaryDirectory() as folder:
        slurm_site.start(Path(folder))
        print(output("sbatch", "--version"), flush=True)
        outcomes = [check(case, Path(folder)) for case in options.cases]
    return int(not all(outcomes))
