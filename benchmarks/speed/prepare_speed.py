"""Time the whole `prepare` command against an `iterrows` loop, and measure its memory.

    python -m benchmarks prepare_speed FOLDER                       # 10 million rows
    python -m benchmarks prepare_speed FOLDER --rows 50000000 --train --baseline-rows 0

FOLDER keeps the generated Parquet files between runs. The baselines run on a slice, and are scaled.
"""

import argparse
import json
import math
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import sentencepiece

from benchmarks.arguments import resolved_path
from benchmarks.speed.prepare_data import ROWS_PER_FILE, ROWS_PER_GROUP, generate
from benchmarks.usage import run_sampled
from orchestrator.data.dataset import open_store
from orchestrator.runtime.devices.budget import usable_cores

OVERRIDES = [
    "+experiment=text",
    "data.path=data",
    "data.inputs=[question,answer]",
    "data.target=label",
    "data.validation_fraction=0.001",
    "data.vocabulary_size=32000",
]


@dataclass
class Pair:
    question: str
    answer: str
    label: int


def wrap_rows(path: Path, group: int) -> int:
    frame = pq.ParquetFile(path).read_row_group(group).to_pandas()
    return len([Pair(row["question"], row["answer"], row["label"]) for _, row in frame.iterrows()])


def baseline_seconds(path: Path, slice_rows: int, rows: int) -> tuple[float, float]:
    """Time the loop alone and in a pool, scaled to `rows`. The pool starts untimed, and returns no rows."""
    cores = usable_cores()
    groups_in_a_file = ROWS_PER_FILE // ROWS_PER_GROUP
    groups = [index % groups_in_a_file for index in range(math.ceil(slice_rows / ROWS_PER_GROUP))]
    import pandas  # noqa: F401  (its import is not the loop's work)

    started = time.perf_counter()
    done = sum(wrap_rows(path, group) for group in groups)
    alone = (time.perf_counter() - started) * rows / done
    with ProcessPoolExecutor(cores) as pool:
        list(pool.map(abs, range(cores)))
        started = time.perf_counter()
        done = sum(pool.map(wrap_rows, [path] * len(groups) * cores, groups * cores))
        return alone, (time.perf_counter() - started) * rows / done


def check_ids(store: Path, paths: list[Path]) -> int:
    """Compare rows of the first, a middle and the last file with plain SentencePiece."""
    dataset = open_store(store, cached=True)
    stored = dataset.splits["train"].arrays
    checked = 0
    plain = sentencepiece.SentencePieceProcessor(model_file=str(store / "tokenizer.model"))
    for index in sorted({0, len(paths) // 2, len(paths) - 1}):
        table = pq.read_table(paths[index])
        rows = np.random.default_rng(index).integers(len(table), size=2000)
        for key, column in (("text_0", "question"), ("text_1", "answer")):
            padded = stored[key].padded(index * ROWS_PER_FILE + rows, None)
            expected = plain.encode(table[column].take(rows).to_pylist())
            if [ids[ids > 0].tolist() for ids in padded] != expected:
                raise SystemExit(f"The ids of {column} in {paths[index]} differ from SentencePiece's.")
            checked += len(rows)
    return checked


def measure(work: Path, paths: list[Path], options: argparse.Namespace) -> None:
    cold, output = run_sampled(["prepare", "--json", *OVERRIDES], work)
    summary = json.loads(output)
    assert sum(summary["rows"].values()) == options.rows and not summary["cached"]
    print(f"prepare, cold cache: {cold}")
    again, output = run_sampled(["prepare", "--json", *OVERRIDES], work)
    assert json.loads(output)["cached"]
    print(f"prepare again: {again.seconds:.1f} s")
    print(f"{check_ids(Path(summary['store']), paths):,} sampled sentences have SentencePiece's own ids")
    if options.baseline_rows:
        alone, pooled = baseline_seconds(paths[0], options.baseline_rows, options.rows)
        print(f"iterrows, scaled: {alone:.0f} s, {alone / cold.seconds:.1f}x")
        print(f"iterrows on {usable_cores()} cores, scaled: {pooled:.0f} s, {pooled / cold.seconds:.1f}x")
    if options.train:
        training, _ = run_sampled([*OVERRIDES, "trainer.max_steps=200"], work)
        print(f"training for 200 steps: {training}")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=resolved_path)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--baseline-rows", type=int, default=300_000)
    parser.add_argument("--train", action="store_true", help="then train for 200 steps")


def main(options: argparse.Namespace) -> None:
    paths = generate(options.folder, options.rows)
    with tempfile.TemporaryDirectory(dir=options.folder) as work:
        Path(work, "data").mkdir()
        for path in paths:
            Path(work, "data", path.name).hardlink_to(path)
        measure(Path(work), paths, options)
