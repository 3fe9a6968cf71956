"""Run a sweep of 200 tiny trials, and kill its driver twice and a worker five times.

    python -m benchmarks sweep_soak

All kills come in the first 60 trials, because a restart would hide a leak. Memory is the private memory of
all the sweep's processes, and its peak in the last 70 trials is set against its peak in the 70 before.
"""

import argparse
import contextlib
import random
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.processes import ORCHESTRATOR, scratch_folder
from orchestrator.store.tracking import tags
from orchestrator.store.tracking.connection import open_store
from orchestrator.store.tracking.lookup import find_run, runs_tagged

TRIALS = 200
MIDDLE = 130
LAST_KILL = 60
COMMAND = [*ORCHESTRATOR, "-m", "+experiment=digits", f"seed=range(0,{TRIALS})"]
COMMAND += ["trainer.epochs=2", "model.hidden=[16]", "checkpoint.every_steps=30", "device=cpu"]
# What is killed once that many trials have ended.
KILLS = {5: "worker", 12: "driver", 20: "worker", 28: "worker", 36: "driver", 44: "worker", 52: "worker"}
MOST_GROWTH = 1.1


class Sample(NamedTuple):
    trials_ended: int
    megabytes: dict[str, float]  # of all processes, and of the driver


def private_megabytes(processes: list[psutil.Process]) -> float:
    total = 0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            memory = process.memory_info()
            total += memory.rss - getattr(memory, "shared", 0)
    return total / 1e6


def workers_among(processes: list[psutil.Process]) -> list[psutil.Process]:
    found = []
    for process in processes:
        with contextlib.suppress(psutil.Error):
            if " ".join(process.cmdline()).startswith("ray::Worker.poll"):
                found.append(process)
    return found


def survivors(processes: list[psutil.Process]) -> int:
    _, alive = psutil.wait_procs(processes, timeout=10)
    return sum(process.status() != psutil.STATUS_ZOMBIE for process in alive)


def kill_if_due(driver: psutil.Popen, kills: dict[int, str], ended: int, chance: random.Random) -> None:
    """Take the next kill from `kills` and carry it out, if enough trials have ended and a worker runs."""
    if not kills or ended < min(kills):
        return
    workers = workers_among(driver.children(recursive=True))
    if not workers:
        return
    victim = kills.pop(min(kills))
    if victim == "driver":
        driver.kill()
        driver.wait()
    else:
        chance.choice(workers).kill()
        time.sleep(1)
    print(f"killed a {victim} after {ended} trials", flush=True)


def soak(log: Path) -> tuple[list[Sample], int]:
    """Run the sweep to its end. Return samples of its memory, and how many processes outlived a driver."""
    chance = random.Random(0)
    kills = dict(KILLS)
    samples = []
    left = 0
    while True:
        with log.open("ab") as output:
            driver = psutil.Popen(COMMAND, stdout=output, stderr=subprocess.STDOUT)
        children = set()
        while driver.poll() is None:
            time.sleep(chance.uniform(0.1, 0.9))
            with contextlib.suppress(psutil.NoSuchProcess):
                family = driver.children(recursive=True)
                children.update(family)
                ended = log.read_text("utf-8").count(") finished at step")
                megabytes = {
                    "all processes": private_megabytes([driver, *family]),
                    "the driver": private_megabytes([driver]),
                }
                samples.append(Sample(ended, megabytes))
                kill_if_due(driver, kills, ended, chance)
        left += survivors(list(children))
        if driver.returncode > 0 or (driver.returncode == 0 and kills):
            sys.exit(log.read_text("utf-8"))
        if driver.returncode == 0:
            return samples, left


def check_runs() -> bool:
    """Print what the store holds, and return whether it has each trial once, finished and whole."""
    store = open_store()
    sweep = find_run(store, "last")
    trials = runs_tagged(store, {tags.PARENT: sweep.id})
    others = len(store.client.search_runs([sweep.experiment_id])) - len(trials) - 1
    curves = []
    for run in trials:
        curves.append([point.step for point in store.client.get_metric_history(run.id, "train/loss")])
    statuses = Counter(run.status for run in trials)
    seeds = {run.params["seed"] for run in trials}
    whole = sum(sorted(curve) == sorted(set(curves[0])) for curve in curves)
    print(f"runs: {dict(statuses)}, {len(seeds)} seeds, {whole} whole curves, {others} stray runs")
    print(f"continued runs: {sum(tags.RESUMED_AT in run.tags for run in trials)}")
    return statuses == {"FINISHED": TRIALS} and len(seeds) == whole == TRIALS and not others


def memory_growth(samples: list[Sample], name: str) -> float:
    early = max(sample.megabytes[name] for sample in samples if LAST_KILL <= sample.trials_ended < MIDDLE)
    late = max(sample.megabytes[name] for sample in samples if MIDDLE <= sample.trials_ended < TRIALS)
    print(f"peak memory of {name}: {early:.0f} MB, then {late:.0f} MB")
    return late / early


def main(_options: argparse.Namespace) -> None:
    with scratch_folder() as folder:
        samples, left = soak(folder / "log")
        is_exact = check_runs()
    print(f"processes left behind: {left}")
    growth = max(memory_growth(samples, name) for name in samples[0].megabytes)
    if not is_exact or left or growth > MOST_GROWTH:
        sys.exit("FAILED")
