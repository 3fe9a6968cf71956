"""The project in `project-0312c54.tar.xz`: a run, a script and a sweep that this release left unfinished.

    PYTHONPATH=RELEASE_CHECKOUT python tests/release/unfinished.py

wrote it. Each has a twin that was never interrupted. It replaces no file.
"""

import sys
from pathlib import Path

import numpy as np

from tests.release import record
from tests.release.project import SWEEP, output_of
from tests.workloads.script import launch

ARCHIVE = "project-0312c54"
HOOKS = """import random

import numpy as np


def draw(evaluation):
    evaluation.log("val/drawn", np.random.rand() + random.random())
"""
SCRIPT = """import keras
import numpy as np

x = np.random.normal(size=(48, 3)).astype("float32")


def batches():
    while True:
        rows = np.random.randint(len(x), size=8)
        yield x[rows], x[rows].sum(axis=1)


layers = [keras.layers.Dense(4, "relu"), keras.layers.Dropout(0.2), keras.layers.Dense(1)]
model = keras.Sequential([keras.Input((3,)), *layers])
model.compile("adam", "mse", jit_compile=False)
saving = keras.callbacks.ModelCheckpoint("last.weights.h5", save_weights_only=True)
model.fit(batches(), steps_per_epoch=5, epochs=3, callbacks=[saving], verbose=0)
"""
TABLE = (
    "+experiment=table device=cpu trainer.jit=false data.path=days data.target=grade model.hidden=[4] "
    "trainer.batch_size=8 trainer.log_every=3 trainer.epochs=3 checkpoint.every_steps=4 hooks=[hooks.draw]"
)
# Both are killed at step 9, and have a checkpoint of step 8.
COMMANDS = {"table": TABLE, "script": "run seed=3 checkpoint.every_steps=4 train.py"}


def named(name, command):
    first, *rest = command.split()
    return [first, f"run_name={name}", *rest]


def _write_days():
    generator = np.random.default_rng(0)
    Path("days").mkdir()
    for name, count in {"train.csv": 44, "valid.csv": 12}.items():
        sizes = generator.integers(1, 29, count)
        rows = [f"{size / 4},2024-03-{size:02},{'ab'[size // 15]}\n" for size in sizes]
        Path("days", name).write_text("size,day,grade\n" + "".join(rows))


def _write_project():
    def cli(*arguments):
        return launch.command(Path.cwd(), *arguments)

    record.write_rows()
    _write_days()
    Path("shop.py").write_text(record.USER_CODE)
    Path("hooks.py").write_text(HOOKS)
    Path("train.py").write_text(SCRIPT)
    for name, command in COMMANDS.items():
        output_of(cli, *named(f"{name}-whole", command))
    one_trial = SWEEP.removeprefix("-m ").replace("0.01,0.02,0.03", "0.02").replace("search.parallel=1", "")
    output_of(cli, *named("trial-whole", one_trial), "name=whole")
    record.kill_when_held(SWEEP)
    for name, command in COMMANDS.items():
        assert launch.command(Path.cwd(), *named(name, command), kill_at=9).returncode < 0


if __name__ == "__main__":
    archive = Path(__file__).resolve().with_name(f"{ARCHIVE}.tar.xz")
    if archive.exists():
        sys.exit(f"{archive.name} exists already.")
    with record.empty_folder():
        _write_project()
        record.pack(archive)
