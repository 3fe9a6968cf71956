"""Measure the peak memory of a large dense model: a whole run of ours, against a plain `fit` script.

    python -m benchmarks memory [--millions 10 100]

Memory is read from outside every few milliseconds, and counted apart while a checkpoint is in memory.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

INPUTS = 784
ROWS = 320
STEPS = 16
PLAIN = """
import keras, numpy as np
data = np.load("rows.npz")
model = keras.Sequential([*(keras.layers.Dense({width}, "relu") for _ in range(5)), keras.layers.Dense(10)])
model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"])
model.fit(data["x_train"], data["y_train"], 32, epochs=2, verbose=0)
"""
# A file is there from the copy of the variables until the last of its arrays has been freed.
OURS = """
import pathlib, uuid, weakref, orchestrator
from orchestrator.runtime.devices.quiet import import_tensorflow
import_tensorflow()
from orchestrator.engine.state import Saver
snapshot = Saver.snapshot
def marked(saver, progress):
    mark = pathlib.Path("saving", uuid.uuid4().hex)
    mark.touch()
    checkpoint = snapshot(saver, progress)
    arrays = [array for own in checkpoint.arrays.values() for array in own]
    for number, array in enumerate(arrays):
        (own := mark.with_suffix(f".{{number}}")).touch()
        weakref.finalize(array, own.unlink)
    mark.unlink()
    return checkpoint
Saver.snapshot = marked
orchestrator.train(["+experiment=digits", "data.path=rows.npz", "model.hidden=[{widths}]", "model.dropout=0",
    "trainer.epochs=null", "trainer.max_steps={steps}", "trainer.batch_size=32"])
"""


def peaks(script: str, folder: Path) -> tuple[float, float, float]:
    """Run a script, and return its most bytes outside saving, its most while saving, and its seconds."""
    started = time.perf_counter()
    most = {False: 0, True: 0}  # by whether it was saving
    with (folder / "log").open("w") as log:
        process = psutil.Popen(
            [sys.executable, "-c", script], cwd=folder, stdout=log, stderr=subprocess.STDOUT
        )
        while process.poll() is None:
            was_saving = any((folder / "saving").iterdir())
            size = process.memory_info().rss
            is_saving = was_saving or any((folder / "saving").iterdir())
            most[is_saving] = max(most[is_saving], size)
            time.sleep(0.005)
    if process.returncode:
        sys.exit((folder / "log").read_text())
    return most[False], most[True], time.perf_counter() - started


def compare(millions: float) -> None:
    width = round(max(np.roots([4, INPUTS + 15, -millions * 1e6])))
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        folder = Path(scratch)
        random = np.random.default_rng(0)
        (folder / "saving").mkdir()
        inputs = random.random((ROWS, INPUTS), np.float32)
        np.savez(folder / "rows.npz", x_train=inputs, y_train=random.integers(0, 10, ROWS))
        plain, _, plain_s = peaks(PLAIN.format(width=width), folder)
        ours, saving, seconds = peaks(OURS.format(widths=",".join([str(width)] * 5), steps=STEPS), folder)
    copy = 3 * 4 * millions * 1e6  # the weights, and Adam's two moments
    print(
        f"{millions:g}M weights: fit {plain / 1e9:.2f} GB in {plain_s:.0f} s; ours {ours / 1e9:.2f} GB "
        f"({ours / plain:.2f}x) in {seconds:.0f} s; while saving {saving / 1e9:.2f} GB, which is "
        f"{(saving - copy) / plain:.2f}x and one copy of {copy / 1e9:.2f} GB"
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--millions", type=float, nargs="+", default=[10, 100])


def main(options: argparse.Namespace) -> None:
    for millions in options.millions:
        compare(millions)
