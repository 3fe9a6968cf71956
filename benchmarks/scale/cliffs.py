"""Measure a whole job at a usual size and at ten times that, to find what grows faster than the job.

    python -m benchmarks cliffs                      # every dimension
    python -m benchmarks cliffs classes --scales 1 10 30

Each command's CPU time and peak private memory are over all its processes. They include what any job pays,
such as importing TensorFlow, so a growth of less than the scale is the least to expect.
"""

import argparse
import io
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
from PIL import Image

from benchmarks.arguments import add_names
from benchmarks.processes import scratch_folder
from benchmarks.usage import Usage, run_sampled

Commands = dict[str, list[str]]  # the arguments of each command, in order, by a name to show
STEPS = 50


def columns(size: int, folder: Path, *overrides: str) -> Commands:
    """Write 5,000 rows. One column in five is a category of 30 values, and the others are numbers."""
    random = np.random.default_rng(0)
    rows = 5000
    words = np.array([f"kind {index}" for index in range(30)])
    table = {}
    for index in range(size):
        if index % 5:
            table[f"column_{index}"] = random.normal(size=rows).round(3)
        else:
            table[f"column_{index}"] = random.choice(words, rows)
    table["label"] = np.where(table["column_1"] + random.normal(size=rows) > 0, "yes", "no")
    pa.csv.write_csv(pa.table(table), folder / "rows.csv")
    return _job("rows.csv", "+experiment=table", "data.target=label", *overrides)


def classes(size: int, folder: Path) -> Commands:
    """Write 100,000 rows of 8 numbers, and choose a metric that needs each row's score for every class."""
    random = np.random.default_rng(0)
    rows = 100_000
    labels = np.arange(rows) % size
    numbers = random.normal(size=(size, 8))[labels] + random.normal(0, 0.1, (rows, 8))
    table = {f"x{index}": column.round(3) for index, column in enumerate(numbers.T)}
    pa.csv.write_csv(pa.table(table | {"label": np.char.add("c", labels.astype(str))}), folder / "rows.csv")
    metrics = "task.metrics=[SparseTopKCategoricalAccuracy]"
    return _job("rows.csv", "+experiment=table", "data.target=label", "task.class_weights=balanced", metrics)


def image_files(size: int, folder: Path) -> Commands:
    """Write PNG files of 8 by 8 pixels, in 10 class folders."""
    random = np.random.default_rng(0)
    for label in range(10):
        (folder / "images" / f"class {label}").mkdir(parents=True)
    for index in range(size):
        content = io.BytesIO()
        Image.fromarray(random.integers(0, 256, (8, 8, 3), np.uint8)).save(content, "png", compress_level=0)
        (folder / "images" / f"class {index % 10}" / f"{index}.png").write_bytes(content.getvalue())
    return _job("images", "+experiment=images")


def variables(size: int, folder: Path) -> Commands:
    """Train dense layers of 16 units, with two variables each, on 5,000 rows of 5 columns."""
    return columns(5, folder, f"model.hidden={[16] * (size // 2)}", "model.dropout=0")


def steps(size: int, folder: Path) -> Commands:
    """Train a small model on 5,000 rows of 5 columns, and score it after each epoch of 125 steps."""
    keys = ["model.hidden=[16]", "trainer.batch_size=32", "trainer.epochs=null", "trainer.patience=null"]
    *train, _length = columns(5, folder, *keys)["train"]
    return {"train": [*train, f"trainer.max_steps={size}"]}


# Each dimension's usual size, and a function that writes a job of a given size into an empty folder.
DIMENSIONS: dict[str, tuple[int, Callable[[int, Path], Commands]]] = {
    "variables": (100, variables),
    "steps": (10_000, steps),
    "columns": (200, columns),
    "classes": (1000, classes),
    "image_files": (3000, image_files),
}


def _job(path: str, *overrides: str) -> Commands:
    return {
        "prepare": ["prepare", *overrides, f"data.path={path}"],
        "train": [*overrides, f"data.path={path}", "device=cpu", f"trainer.max_steps={STEPS}"],
        "predict": ["predict", "last", path, "--output", "predictions.csv"],
    }


def measure(write_job: Callable[[int, Path], Commands], size: int) -> dict[str, Usage]:
    with scratch_folder() as folder, tempfile.TemporaryFile("w+", encoding="utf-8") as errors:
        commands = write_job(size, folder)
        try:
            return {step: run_sampled(words, folder, errors)[0] for step, words in commands.items()}
        except SystemExit:
            errors.seek(0)
            sys.stderr.write(errors.read())
            raise


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_names(parser, "dimensions", DIMENSIONS)
    parser.add_argument("--scales", nargs="+", type=float, default=[1, 10], help="times the usual size")


def main(options: argparse.Namespace) -> None:
    print("| Dimension | Size | Command | CPU time | Growth | Peak memory | Growth |\n" + "|---" * 7 + "|")
    for dimension in options.dimensions:
        usual, write_job = DIMENSIONS[dimension]
        first: dict[str, Usage] = {}
        for size in (round(usual * scale) for scale in options.scales):
            for step, usage in measure(write_job, size).items():
                base = first.setdefault(step, usage)
                time = f"{usage.cpu:.1f} s | {usage.cpu / base.cpu:.1f}x"
                growth = usage.private_bytes / base.private_bytes
                memory = f"{usage.private_bytes / 1e9:.2f} GB | {growth:.1f}x"
                print(f"| {dimension} | {size:,} | {step} | {time} | {memory} |", flush=True)
