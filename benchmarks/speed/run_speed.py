"""Time plain Keras scripts under `run` against the same scripts under Python, per epoch in steady state.

    python -m benchmarks run_speed --data DIR [--rounds 7] [dense small ...]

`--data` holds cifar10-sample.tar.gz. The two processes take turns, an epoch each.
"""

import argparse
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from benchmarks.arguments import add_names, resolved_path
from benchmarks.figures import spread
from benchmarks.processes import ORCHESTRATOR, scratch_folder

SCRIPT = Path(__file__).resolve().with_name("script_workloads.py")
WORKLOADS = (
    "dense",
    "small",
    "batch_hooks",
    "cnn",
    "random_map",
    "py_dataset",
    "lstm",
    "embedding",
    "full_embedding",
)
WARM_UP_EPOCHS = 2


class Epoch(NamedTuple):
    seconds: float
    loss: float


def next_epoch(process: subprocess.Popen) -> Epoch:
    print(file=process.stdin, flush=True)
    _, seconds, loss = next(line for line in process.stdout if line.startswith("TURN")).split()
    return Epoch(float(seconds), float(loss))


def compare(name: str, data: Path, rounds: int) -> None:
    script = [str(SCRIPT), name, str(data)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    with scratch_folder():
        contenders = [
            subprocess.Popen([sys.executable, *script], **pipes),
            subprocess.Popen([*ORCHESTRATOR, "run", *script], **pipes),
        ]
        turns = [[next_epoch(process) for process in contenders] for _ in range(WARM_UP_EPOCHS + rounds)]
        for process in contenders:
            process.kill()
            process.wait()
    ratios = [python.seconds / ours.seconds for python, ours in turns[WARM_UP_EPOCHS:]]
    python, ours = turns[-1]
    print(
        f"{name:<12} quicker by {spread(ratios, '.2f')}; last epoch: {python.seconds:.2f} s and loss "
        f"{python.loss:.3f} under Python, {ours.seconds:.2f} s and {ours.loss:.3f}",
        flush=True,
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_names(parser, "workloads", WORKLOADS)
    parser.add_argument("--data", type=resolved_path, required=True)
    parser.add_argument("--rounds", type=int, default=7)


def main(options: argparse.Namespace) -> None:
    for name in options.workloads:
        compare(name, options.data, options.rounds)
