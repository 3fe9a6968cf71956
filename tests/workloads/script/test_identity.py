"""When the same command continues a script's run, and when it starts a new one."""

import contextlib
import json
import os
import sqlite3
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf

from orchestrator.workloads.script.file_watch import FileWatch
from tests.runs import curve, run_ids, run_info
from tests.workloads.script.launch import command

MODEL = """
import json, os, sys, time
import keras, numpy as np, tensorflow as tf
keras.utils.set_random_seed(0)
x = np.random.rand(32, 3).astype("float32")
y = x.sum(axis=1)
model = keras.Sequential([keras.Input([3]), keras.layers.Dense(1)])
model.compile("adam", "mse")
"""
OFTEN = "checkpoint.every_steps=2"


def started(folder):
    """Return the watch of a new start of the run whose files lie in `folder`."""
    (folder / "store").mkdir(exist_ok=True)
    return FileWatch(folder / "store", folder / "store")


def test_a_file_that_was_read_counts_by_its_content(workdir):
    settings = workdir / "설정.json"
    settings.write_text('{"rate": 1}')
    with started(workdir).watching():
        settings.read_text()
    os.utime(settings, (0, 0))
    assert started(workdir).difference_at_start() is None
    settings.write_text('{"rate": 2}')
    assert started(workdir).difference_at_start() == "설정.json changed"
    settings.unlink()
    assert started(workdir).difference_before_fit() == "설정.json disappeared"


def test_a_file_that_the_run_wrote_is_no_change_until_someone_else_edits_it(workdir):
    state = workdir / "state.json"
    state.write_text("0")
    with started(workdir).watching():
        state.write_text(state.read_text() + "1")
        with open("shared.log", "a+") as log:
            log.write("mine")
        (workdir / "shared.log").read_text()
    (workdir / "shared.log").write_text("another run's")
    again = started(workdir)
    assert again.difference_at_start() is None
    with again.watching():
        state.read_text()
    assert again.has_read_own_file
    state.write_text("99")
    assert started(workdir).difference_at_start() == "state.json changed"


def test_files_that_native_code_reads_count_too_but_not_a_database_that_the_run_writes(workdir):
    def write_all(value):
        pq.write_table(pa.table({"rate": [value]}), "rates.parquet")
        (workdir / "factor.txt").write_text(str(value))
        for name in ("settings.db", "log.db"):
            add_row(name)

    def add_row(name):
        with contextlib.closing(sqlite3.connect(name, isolation_level=None)) as database:
            database.executescript("create table if not exists rows (n); insert into rows values (1)")

    write_all(1)
    with started(workdir).watching():
        pq.read_table("rates.parquet")
        tf.io.read_file("factor.txt")
        sqlite3.connect("settings.db").close()
        add_row("log.db")
        assert len(list(tf.data.Dataset.from_tensors("factor.txt").map(tf.io.read_file))) == 1
    add_row("log.db")
    assert started(workdir).difference_at_start() is None
    write_all(2)
    assert started(workdir).difference_at_start() == "rates.parquet, factor.txt, settings.db changed"


def test_a_file_that_was_not_there_at_the_first_start_is_a_change(workdir):
    with started(workdir).watching():
        assert not (workdir / "overrides.json").exists()
    (workdir / "overrides.json").write_text("{}")
    again = started(workdir)
    with again.watching():
        (workdir / "overrides.json").read_text()
    assert again.difference_before_fit() == "the script reads another overrides.json"


@pytest.mark.slow
def test_labels_that_are_mended_past_the_point_of_the_kill_start_a_new_run(workdir):
    def write_labels(last):
        (workdir / "labels").mkdir(exist_ok=True)  # which files of a folder pyarrow opens is not seen
        pq.write_table(pa.table({"y": np.float32([1] * 31 + [last])}), "labels/0.parquet")

    (workdir / "train.py").write_text(f"""{MODEL}
import pyarrow.parquet as pq
labels = pq.read_table("labels")["y"].to_numpy()
model.fit(tf.data.Dataset.from_tensor_slices((x, labels)).batch(4), epochs=4, verbose=0)
""")
    write_labels(0)
    command(workdir, "run", OFTEN, "train.py", kill_at=18)
    write_labels(1)
    again = command(workdir, "run", OFTEN, "train.py")
    assert "Starting anew: the training data of call 1 of fit changed" in again.stderr
    assert "Finished train-2" in again.stderr


OWN_CHECKPOINTS = {
    "weights": """
if os.path.exists("last.weights.h5"):
    model.load_weights("last.weights.h5")
callbacks = [keras.callbacks.ModelCheckpoint("last.weights.h5", save_weights_only=True)]
first = 0
""",
    "a whole model and its epoch": """
first = 0
if os.path.exists("last.keras"):
    model = keras.models.load_model("last.keras")
    first = int(model.optimizer.iterations) // 4
callbacks = [
    keras.callbacks.LearningRateScheduler(lambda _, rate: rate / 2),
    keras.callbacks.ModelCheckpoint("last.keras"),
]
""",
    "a backup": """
callbacks = [keras.callbacks.BackupAndRestore("backup")]
first = 0
""",
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", OWN_CHECKPOINTS)
def test_a_script_that_loads_its_own_checkpoint_continues_as_if_never_killed(kind, workdir):
    source = f"""{MODEL}{OWN_CHECKPOINTS[kind]}
class Timer(keras.callbacks.Callback):
    def __init__(self):
        self.started = time.time()
callbacks.append(Timer())
history = model.fit(x, y, batch_size=8, epochs=5, initial_epoch=first, verbose=0, callbacks=callbacks)
print(history.history, model.get_weights(), int(model.optimizer.iterations))
"""
    for folder in ("whole", "killed"):
        (workdir / folder).mkdir()
        (workdir / folder / "train.py").write_text(source)
    store = f"tracking.uri={workdir / 'mlflow.db'}"
    whole = command(workdir / "whole", "run", store, "train.py")
    command(workdir / "killed", "run", store, "train.py", kill_at=12)
    resumed = command(workdir / "killed", "run", store, "train.py")
    assert "Finished train-2" in resumed.stderr
    assert "bit-exact" not in resumed.stderr
    assert resumed.stdout == whole.stdout


def test_a_mended_script_replaces_the_value_that_it_logged_before_it_failed(workdir):
    (workdir / "score.py").write_text("import orchestrator\norchestrator.log(score=1)\nmisspelt")
    command(workdir, "run", "score.py")
    (workdir / "score.py").write_text("import orchestrator\norchestrator.log(score=2)")
    assert command(workdir, "resume", "last").returncode == 0
    assert run_info(run_ids()[0]).metrics["score"] == 2
    assert curve(run_ids()[0], "score") == [(0, 1), (1, 2)]


@pytest.mark.slow
def test_a_script_that_starts_anew_gets_its_whole_input_again(workdir):
    (workdir / "train.py").write_text(f"""{MODEL}
rows = [float(line) for line in (open(0) if os.path.isdir("directly") else sys.stdin)]
model.fit(np.tile(rows, (3, 1)).T / 1e5, np.zeros(len(rows)), batch_size=9999, verbose=0)
print(json.dumps(len(rows)))
sys.exit(5)
""")

    def run(rows):
        arguments = [sys.executable, "-m", "orchestrator", "run", "train.py"]
        piped = "".join(f"{row}\n" for row in range(rows))
        return subprocess.run(arguments, input=piped, capture_output=True, text=True, check=False)

    run(10)
    again = run(30_000)  # more than a pipe holds
    assert "Starting anew" in again.stderr
    assert json.loads(again.stdout) == 30_000
    (workdir / "directly").mkdir()
    refused = run(20)
    assert (refused.returncode, refused.stdout) == (2, "")
    assert "used up its piped input" in refused.stderr
