"""The cases of `same_bits` and their files. A change to one makes every record of it useless."""

import csv
import itertools
import shutil
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.processes import ROOT

EXAMPLES = ROOT / "examples"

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
SCRIPT = "run device=cpu resume=never seed=0"
TABLE = f"{COMMON} {TASKS['table']}"
# Each of these is a whole command, in a process of its own.
COMMANDS = {
    "script_arrays": f"{SCRIPT} trainer.jit=false script.py arrays",
    "script_dataset": f"{SCRIPT} trainer.jit=false script.py dataset",
    "script_dataset+xla": f"{SCRIPT} trainer.jit=true script.py dataset",
    "script_generator": f"{SCRIPT} trainer.jit=false script.py generator",
    "script_own_step": f"{SCRIPT} trainer.jit=false script.py own_step",
    # Without the fast paths, the model's own `jit_compile` decides, and no timing.
    "script_jit_compile": f"{SCRIPT} trainer.fast_paths=false script.py jit_compile",
    "shards": f"{TABLE} trainer.shards=2",
    "sweep": f"-m {TABLE} optimizer.learning_rate=0.01,0.1 search.parallel=1 device.threads=1",
}
# Each of these is one call of `orchestrator.train` that makes several runs.
GROUPS = {
    "folds": f"{COMMON} +experiment=table data.path=train.csv data.inputs=[size,shop] data.target=grade "
    "model.hidden=[8] data.folds=2",
}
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
    shutil.copy(Path(__file__).with_name("same_bits_script.py"), folder / "script.py")
    (folder / "pinned.py").write_text(USER_CODE)
    rng = np.random.default_rng(0)
    _write_tables(folder, rng)
    _write_images(folder, rng)


def _write_tables(folder: Path, rng: np.random.Generator) -> None:
    colours = {"빨간": "red", "파란": "blue", "노란": "yellow", "검은": "black", "아주 하얀": "very white"}
    things = {"사과": "apple", "바다": "sea", "구름": "cloud", "나무": "tree", "고양이": "cat"}
    places = {"여기": "here", "저기": "there", "집 앞에": "in front of the house"}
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
    splits = np.split(rng.permutation(75), [45, 60])
    for split, numbers in zip(("train", "validation", "test"), splits, strict=True):
        with (folder / f"{split}.csv").open("w", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, rows[0])
            writer.writeheader()
            writer.writerows(rows[number] for number in numbers)


def _write_images(folder: Path, rng: np.random.Generator) -> None:
    for split, (label, low) in itertools.product(("train", "validation"), (("dark", 0), ("light", 60))):
        (folder / split / label).mkdir(parents=True)
        for number in range(10):
            pixels = rng.integers(low, low + 190, (8, 8, 3), np.uint8)
            Image.fromarray(pixels).save(folder / split / label / f"{number}.png")


def overrides_of(case: str) -> list[str]:
    task, *variants = case.split("+")
    words = " ".join([COMMON, TASKS[task], *(VARIANTS[variant] for variant in variants)]).split()
    return list({word.partition("=")[0]: word for word in words}.values())
