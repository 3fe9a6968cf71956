"""Time a sweep of 16 trials as a whole command, against Hydra's own launchers around `model.fit`.

    python -m benchmarks sweep_speed --peer-python PEER/bin/python [--data FOLDER]

Every trial trains the MLP 784-128-64-10 on Fashion-MNIST for 3 epochs at batch 32, validates after each
epoch, and is scored on the test set. Each command starts in an empty folder, so ours also prepares its data.
PEER is an environment that holds this package and hydra-ray-launcher, which must not be installed beside
orchestrator in daily use: every Hydra program in an environment imports its plugins.
"""

import argparse
import gzip
import os
import statistics
import sys
from pathlib import Path

import numpy as np

from benchmarks.arguments import FASHION_MNIST, resolved_path
from benchmarks.processes import ORCHESTRATOR, run_command, scratch_folder
from benchmarks.stores import query

RATES = "3e-4,1e-3,2e-3,3e-3"
SEEDS = "0,1,2,3"
TRIALS = 16
PEER = Path(__file__).with_name("sweep_peer.py").resolve()
RAY = ["hydra/launcher=ray", "+hydra.launcher.ray.remote.num_cpus=1", "threads=1"]
PEERS = {"basic": [], "ray": RAY, "ray-tuned": [*RAY, "steps=100"]}


def ours(data: Path) -> list[str]:
    model = ["model=mlp", "model.hidden=[128,64]", "model.dropout=0", "schedule=constant"]
    training = ["trainer.epochs=3", "trainer.batch_size=32", "device=cpu", f"data.path={data}"]
    grid = [f"optimizer.learning_rate={RATES}", f"seed={SEEDS}"]
    return [*ORCHESTRATOR, "-m", "+experiment=fashion_mnist", *model, *training, *grid]


def peer(name: str, python: str, data: Path, folder: Path) -> list[str]:
    """Make a peer's images and its store, which parallel jobs cannot both create, and return its command."""

    def idx(name: str, header: int) -> np.ndarray:
        content = gzip.decompress((data / f"{name}-ubyte.gz").read_bytes())
        return np.frombuffer(content, np.uint8, offset=header)

    arrays = {}
    for split, prefix in (("train", "train"), ("test", "t10k")):
        arrays[f"x_{split}"] = idx(f"{prefix}-images-idx3", 16)
        arrays[f"y_{split}"] = idx(f"{prefix}-labels-idx1", 8)
    np.savez(folder / "images.npz", **arrays)
    store = f"sqlite:///{folder / 'mlflow.db'}"
    run_command([python, "-c", f"import mlflow; mlflow.MlflowClient({store!r})"], folder)
    settings = [f"images={folder / 'images.npz'}", f"store='{store}'", f"rate={RATES}", f"seed={SEEDS}"]
    return [python, str(PEER), "-m", *settings, *PEERS[name]]


def measure(name: str, data: Path, peer_python: str) -> tuple[float, float]:
    """Return the command's seconds, and its trials' mean test accuracy."""
    with scratch_folder() as folder:
        command = ours(data) if name == "ours" else peer(name, peer_python, data, folder)
        seconds = run_command(command).seconds
        sql = "SELECT value FROM latest_metrics WHERE key IN ('test/accuracy', 'test_accuracy')"
        scores = query(folder, sql)
    if len(scores) != TRIALS:
        sys.exit(f"{name} scored {len(scores)} trials, not {TRIALS}.")
    return seconds, statistics.mean(score for (score,) in scores)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", type=resolved_path, default=FASHION_MNIST)
    parser.add_argument("--peer-python", default=sys.executable, type=os.path.abspath)
    parser.add_argument("--only", nargs="+", choices=["ours", *PEERS], default=["ours", "ray", "basic"])


def main(options: argparse.Namespace) -> None:
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    seconds = {}
    for name in options.only:
        seconds[name], accuracy = measure(name, options.data, options.peer_python)
        print(f"{name:<10} {seconds[name]:6.1f} s   mean test accuracy {accuracy:.4f}", flush=True)
    if our_seconds := seconds.pop("ours", None):
        for name, theirs in seconds.items():
            print(f"{theirs / our_seconds:.2f}x sooner than {name}")
