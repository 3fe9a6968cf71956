"""Time a sweep from the command to its first trial, for a grid of 10,000 configs and for a grid of two.

python -m benchmarks sweep_start [--rounds 3]
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.figures import spread
from benchmarks.processes import ORCHESTRATOR, scratch_folder


def ten_multiples(step: float) -> str:
    return ",".join(f"{step * number:.4g}" for number in range(1, 11))


GRIDS = {
    "two": ["seed=0,1"],
    "10,000": [
        "seed=range(0,10)",
        f"optimizer.learning_rate={ten_multiples(1e-3)}",
        f"model.dropout={ten_multiples(0.05)}",
        f"trainer.batch_size={ten_multiples(16)}",
    ],
}


def has_started_a_trial(folder: Path) -> bool:
    records = folder.glob(".orchestrator/runs/*/files/sweep/trials/0.json")
    return any(json.loads(record.read_text())["state"] != "waiting" for record in records)


def seconds_to_first_trial(grid: list[str]) -> float:
    command = [*ORCHESTRATOR, "-m", "+experiment=digits", *grid]
    with scratch_folder() as folder:
        started = time.monotonic()
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as sweep:
            while not has_started_a_trial(folder):
                if sweep.poll() is not None:
                    sys.exit(f"The sweep ended with status {sweep.returncode}.")
                time.sleep(0.1)
            seconds = time.monotonic() - started
            sweep.terminate()
    return seconds


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rounds", type=int, default=3)


def main(options: argparse.Namespace) -> None:
    seconds = {name: [] for name in GRIDS}
    for _ in range(options.rounds):
        for name, grid in GRIDS.items():
            seconds[name].append(seconds_to_first_trial(grid))
    for name in GRIDS:
        print(f"{name}: {spread(seconds[name], '.1f')} s")
