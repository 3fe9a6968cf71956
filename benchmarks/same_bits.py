"""Show that a change alters no bit: train short runs of every task, and compare them with a record.

    PYTHONPATH=OLD_CHECKOUT python benchmarks/same_bits.py --write before.json
    PYTHONPATH=. python benchmarks/same_bits.py --check before.json [--only PATTERN]

It uses only `orchestrator.train` and MLflow's client, so it runs against any commit. Bits depend on the
processor and the libraries, so a record holds only on the machine that wrote it.
"""

import argparse
import contextlib
import csv
import io
import itertools
import json
import multiprocessing
import os
import re
import shutil
import sys
import tempfile
import traceback
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
Record = dict[str, Any]

# 45 training rows in batches of 8, so that each epoch ends in a short batch.
COMMON = "device=cpu resume=never trainer.jit=false trainer.epochs=2 trainer.batch_size=8 trainer.log_every=2"
ROWS = "data.path=train.csv data.validation_path=validation.csv data.test_path=test.csv"
NUMBERS = f"{ROWS} data.inputs=[size,shop] model.hidden=[8]"
CHATBOT = f"+experiment=chatbot {ROWS} data.inputs=[question] data.target=answer model.width=8 model.units=8"
TWO_TEXTS = f"{ROWS} data.inputs=[question,answer] model.width=8"
TASKS = {
    "table": f"+experiment=table {NUMBERS} data.target=grade",
    "regression": f"+experiment=regression {NUMBERS} data.target=price",
    "images": "+experiment=images data.path=train data.validation_path=validation model.filters=[4] "
    "model.hidden=[8] model.batch_norm=true",
    "text": f"+experiment=text {ROWS} data.inputs=[question] data.target=grade model.width=8",
    "gru": f"{CHATBOT} model=gru",
    "lstm_attention": f"{CHATBOT} model=lstm_attention",
    "transformer": f"{CHATBOT} model=transformer model.depth=1 model.heads=2",
    "pairs": f"+experiment=pairs {TWO_TEXTS} data.negatives=1",
    "similarity": f"+experiment=similarity {TWO_TEXTS} data.target=price",
    "gan": "+experiment=gan data.limit=50 model.units=8 trainer.eval_every=4",
}
VARIANTS = {
    "xla": "trainer.jit=true",
    "accumulate": "trainer.accumulate=2",
    "replicas": "device.cpu_replicas=2",
    "float16": "trainer.precision=mixed_float16",
    "cosine": "schedule=cosine schedule.warmup_steps=3 schedule.floor=0.1",
    # A rate that is too high, so that the scores stop improving.
    "plateau": "schedule=plateau schedule.patience=1 optimizer.learning_rate=0.5 trainer.epochs=8",
    "patience": "trainer.patience=2 optimizer.learning_rate=0.5 trainer.epochs=40",
    "hook": "hooks=[pinned.stop_at_third] trainer.eval_every=4 trainer.epochs=5",
    "augmented": "data.batch_transform=pinned.shift",
    "clipped_sgd": "optimizer=sgd optimizer.global_clipnorm=0.05",
    "adamw": "optimizer=adamw",
}
# Each is a task and its variants.
CASES = [
    *["table", "regression", "images", "text", "gru", "lstm_attention", "similarity", "gan"],
    *["table+xla", "images+xla+augmented", "text+xla", "gan+xla"],
    *["regression+xla+accumulate+cosine", "images+accumulate", "pairs+accumulate", "transformer+accumulate"],
    *["table+float16", "table+plateau", "regression+patience"],
    *["table+hook+cosine+adamw", "table+clipped_sgd"],
    *["table+replicas", "regression+replicas+accumulate", "text+replicas+hook"],
    *["gru+replicas", "pairs+replicas", "similarity+replicas", "gan+replicas", "table+replicas+float16"],
]
USER_CODE = """
import numpy as np


def stop_at_third(evaluation):
    evaluation.state["calls"] = evaluation.state.get("calls", 0) + 1
    evaluation.log("val/calls", evaluation.state["calls"])
    if evaluation.state["calls"] == 3:
        evaluation.stop()


def shift(batch, generator):
    batch["image"] = np.roll(batch["image"], generator.integers(-1, 2), axis=2)
    return batch
"""


def write_project(folder: Path) -> None:
    shutil.copytree(EXAMPLES / "conf", folder / "conf")
    shutil.copy(EXAMPLES / "gan.py", folder)
    (folder / "pinned.py").write_text(USER_CODE)
    colours = {"빨간": "red", "파란": "blue", "노란": "yellow", "검은": "black", "아주 하얀": "very white"}
    things = {"사과": "apple", "바다": "sea", "구름": "cloud", "나무": "tree", "고양이": "cat"}
    places = {"여기": "here", "저기": "there", "집 앞에": "in front of the house"}
    rng = np.random.default_rng(0)
    rows = []
    for place, colour, thing in itertools.product(places, colours, things):
        size = int(rng.integers(1, 100))
        rows.append(
            {
                "question": f"{place} {colour} {thing}",
                "answer": f"a {colours[colour]} {things[thing]} {places[place]}",
                "size": size,
                "shop": ["서울", "부산"][size % 2],
                "grade": ["small", "medium", "large"][size // 34],
                "price": 1000 + 10 * size + int(rng.integers(100)),
            }
        )
    for split, numbers in zip(
        ("train", "validation", "test"), np.split(rng.permutation(75), [45, 60]), strict=True
    ):
        with (folder / f"{split}.csv").open("w", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, rows[0])
            writer.writeheader()
            writer.writerows(rows[number] for number in numbers)
    for split, (label, low) in itertools.product(("train", "validation"), (("dark", 0), ("light", 60))):
        (folder / split / label).mkdir(parents=True)
        for number in range(10):
            pixels = rng.integers(low, low + 190, (8, 8, 3), np.uint8)
            Image.fromarray(pixels).save(folder / split / label / f"{number}.png")


def overrides_of(case: str) -> list[str]:
    task, *variants = case.split("+")
    words = " ".join([COMMON, TASKS[task], *(VARIANTS[variant] for variant in variants)]).split()
    return list({word.partition("=")[0]: word for word in words}.values())


def train(case: str, folder: Path) -> Record:
    """Runs in a worker. A failure is a result too, so that it does not hide the other cases."""
    os.chdir(folder)
    output = io.StringIO()
    try:
        import orchestrator

        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
            result = orchestrator.train(overrides_of(case))
    except Exception:
        return {"error": output.getvalue() + traceback.format_exc()}
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{folder / 'mlflow.db'}")
    run = client.get_run(result.id).data
    curves = {
        name: sorted([point.step, point.value] for point in client.get_metric_history(result.id, name))
        for name in sorted(run.metrics)
        if name.startswith(("train/", "val/", "test/"))
    }
    # The tags show that a case which asks for XLA or micro-batches has had them.
    facts = {name: run.tags[name] for name in ("jit", "micro_batches")}
    facts |= {name: getattr(result, name) for name in ("steps", "best_step", "stopped_by", "weights_sha256")}
    return {"curves": curves, "facts": facts}


def records(cases: list[str]) -> Iterator[tuple[str, Record]]:
    """Replicas get a process of their own, because TensorFlow fixes its devices when it starts."""
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    os.environ.pop("MLFLOW_TRACKING_URI", None)
    with tempfile.TemporaryDirectory() as name:
        write_project(Path(name))
        for has_replicas in (False, True):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
                for case in cases:
                    if ("+replicas" in case) == has_replicas:
                        yield case, worker.submit(train, case, Path(name)).result()


def first_difference(expected: Record | None, found: Record) -> str | None:
    """The earliest point at which a curve differs, or else a fact that does. A new curve is no difference."""
    if expected is None:
        return "the record does not have this case"
    differences = []
    for name, points in expected["curves"].items():
        for old, new in itertools.zip_longest(points, found["curves"].get(name, [])):
            if repr(old) != repr(new):  # as text, so that NaN equals NaN
                differences.append(((old or new)[0], f"{name} had [step, value] {old}, and has {new}"))
    if differences:
        return min(differences)[1]
    for name, old in expected["facts"].items():
        if found["facts"][name] != old:
            return f"{name} was {old}, and is {found['facts'][name]}"
    return None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    action = parser.add_mutually_exclusive_group(required=True)
    action.add_argument("--write", type=Path, metavar="FILE", help="record the runs; its other cases stay")
    action.add_argument("--check", type=Path, metavar="FILE", help="compare the runs with this record")
    parser.add_argument("--only", default="", metavar="PATTERN", help="a regular expression: 'gru|replicas'")
    options = parser.parse_args()
    cases = [case for case in CASES if re.search(options.only, case)]
    if not cases:
        parser.error(f"no case matches {options.only}. There are: {', '.join(CASES)}")
    file = options.check or options.write
    if options.check and not file.is_file():
        parser.error(f"there is no record at {file}. Make one with --write.")
    recorded = json.loads(file.read_text()) if file.exists() else {}

    import orchestrator

    print(f"Training with {Path(orchestrator.__file__).parent}")
    failures = 0
    for case, record in records(cases):
        problem = record.get("error")
        if not problem and options.check:
            problem = first_difference(recorded.get(case), record)
        elif not problem:
            recorded[case] = record
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps(recorded))
        failures += bool(problem)
        print(f"{case:<36}{problem or ('same' if options.check else 'recorded')}", flush=True)
    print(f"{len(cases) - failures} of {len(cases)} cases {'are the same' if options.check else 'recorded'}.")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
