"""Plain Keras scripts under `run` against the same scripts under Python, per epoch in steady state.

    python benchmarks/run_speed.py --data DIR [--rounds 7] [dense small ...]

`--data` holds cifar10-sample.tar.gz. The two processes take turns, an epoch each.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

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


def epoch(process: subprocess.Popen) -> tuple[float, float]:
    """Its seconds and its training loss."""
    print(file=process.stdin, flush=True)
    _, seconds, loss = next(line for line in process.stdout if line.startswith("TURN")).split()
    return float(seconds), float(loss)


def compare(name: str, data: Path, rounds: int) -> None:
    script = [str(Path(__file__).with_name("script_workloads.py").resolve()), name, str(data.resolve())]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    with tempfile.TemporaryDirectory() as folder:
        contenders = [
            subprocess.Popen([sys.executable, *before, *script], cwd=folder, **pipes)
            for before in ([], ["-m", "orchestrator", "run"])
        ]
        turns = [[epoch(process) for process in contenders] for _ in range(WARM_UP_EPOCHS + rounds)]
        for process in contenders:
            process.kill()
            process.wait()
    ratios = [python[0] / ours[0] for python, ours in turns[WARM_UP_EPOCHS:]]
    (python_s, python_loss), (our_s, our_loss) = turns[-1]
    print(
        f"{name:<12} {statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f}); last epoch: "
        f"{python_s:.2f} s and loss {python_loss:.3f} under Python, {our_s:.2f} s and {our_loss:.3f}",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=WORKLOADS)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    for workload in options.names:
        compare(workload, options.data, options.rounds)
