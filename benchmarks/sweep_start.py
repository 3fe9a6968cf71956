"""Seconds from the command to the first trial, for a grid of 10,000 configs and for a grid of two.

python benchmarks/sweep_start.py [--rounds 3]
"""

import argparse
import json
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def listed(step: float) -> str:
    return ",".join(f"{step * number:.4g}" for number in range(1, 11))


GRIDS = {
    "two": ["seed=0,1"],
    "10,000": [
        *["seed=range(0,10)", f"optimizer.learning_rate={listed(1e-3)}"],
        *[f"model.dropout={listed(0.05)}", f"trainer.batch_size={listed(16)}"],
    ],
}


def seconds_to_first_trial(grid: list[str]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        command, started = (
            [sys.executable, "-m", "orchestrator", "-m", "+experiment=digits"],
            time.monotonic(),
        )
        silent = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with subprocess.Popen([*command, *grid], cwd=folder, **silent) as sweep:
            while not any(
                json.loads(record.read_text())["state"] != "waiting"
                for record in Path(folder).glob(".orchestrator/runs/*/files/sweep/trials/0.json")
            ):
                if sweep.poll() is not None:
                    sys.exit(f"The sweep ended with status {sweep.returncode}.")
                time.sleep(0.1)
            seconds = time.monotonic() - started
            sweep.send_signal(signal.SIGTERM)
    return seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = [list(map(seconds_to_first_trial, GRIDS.values())) for _ in range(parser.parse_args().rounds)]
    for name, seconds in zip(GRIDS, zip(*rounds, strict=True), strict=True):
        print(f"{name}: {statistics.median(seconds):.1f} s ({min(seconds):.1f} to {max(seconds):.1f})")
