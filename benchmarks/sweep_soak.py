"""A sweep of 200 tiny trials, with its driver killed twice and a worker five times.

    python benchmarks/sweep_soak.py

All kills come in the first 60 trials, because a restart would hide a leak. Memory is the private memory of
all the sweep's processes, and its peak in the last 70 trials is set against its peak in the 70 before.
"""

import contextlib
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

from orchestrator.tracking import tags
from orchestrator.tracking.lookup import find_run, runs_tagged
from orchestrator.tracking.session import open_store

TRIALS, MIDDLE, LAST_KILL = 200, 130, 60
COMMAND = [sys.executable, "-m", "orchestrator", "-m", "+experiment=digits", f"seed=range(0,{TRIALS})"]
COMMAND += ["trainer.epochs=2", "model.hidden=[16]", "checkpoint.every_steps=30", "device=cpu"]
# What is killed once that many trials have ended.
KILLS = {5: "worker", 12: "driver", 20: "worker", 28: "worker", 36: "driver", 44: "worker", 52: "worker"}
MOST_GROWTH = 1.1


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


def soak(log: Path) -> tuple[list[tuple[int, float, float]], int]:
    """Samples of (trials ended, all memory, the driver's), and how many processes outlived a driver."""
    chance, kills, samples, left = random.Random(0), dict(KILLS), [], 0
    while True:
        with log.open("ab") as output:
            driver = psutil.Popen(COMMAND, stdout=output, stderr=subprocess.STDOUT)
        children = set()
        while driver.poll() is None:
            time.sleep(chance.uniform(0.1, 0.9))
            with contextlib.suppress(psutil.NoSuchProcess):
                children |= set(family := driver.children(recursive=True))
                ended = log.read_text("utf-8").count(") finished at step")
                samples.append((ended, private_megabytes([driver, *family]), private_megabytes([driver])))
                if kills and ended >= min(kills) and (workers := workers_among(family)):
                    victim = kills.pop(min(kills))
                    (driver if victim == "driver" else chance.choice(workers)).kill()
                    print(f"killed a {victim} after {ended} trials", flush=True)
                    if victim == "driver":
                        driver.wait()
                    else:
                        time.sleep(1)
        left += survivors(list(children))
        if driver.returncode > 0 or (driver.returncode == 0 and kills):
            sys.exit(log.read_text("utf-8"))
        if driver.returncode == 0:
            return samples, left


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        samples, left = soak(Path("log"))
        store = open_store()
        sweep = find_run(store, "last")
        trials = runs_tagged(store, {tags.PARENT: sweep.id})
        others = len(store.client.search_runs([sweep.experiment_id])) - len(trials) - 1
        curves = [
            [point.step for point in store.client.get_metric_history(run.id, "train/loss")] for run in trials
        ]
    statuses, seeds = Counter(run.status for run in trials), {run.params["seed"] for run in trials}
    whole = sum(sorted(curve) == sorted(set(curves[0])) for curve in curves)
    print(f"runs: {dict(statuses)}, {len(seeds)} seeds, {whole} whole curves, {others} stray runs")
    continued = sum(tags.RESUMED_AT in run.tags for run in trials)
    print(f"continued runs: {continued}; processes left behind: {left}")
    growth = []
    for column, name in ((1, "all processes"), (2, "the driver")):
        spans = ((LAST_KILL, MIDDLE), (MIDDLE, TRIALS))
        early, late = (max(row[column] for row in samples if low <= row[0] < high) for low, high in spans)
        growth.append(late / early)
        print(f"peak memory of {name}: {early:.0f} MB, then {late:.0f} MB")
    exact = statuses == {"FINISHED": TRIALS} and len(seeds) == whole == TRIALS and not others
    sys.exit(0 if exact and not left and max(growth) <= MOST_GROWTH else "FAILED")


if __name__ == "__main__":
    main()
