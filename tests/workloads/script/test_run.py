"""The command `run`: a script's own behaviour, its record, and what happens when it is not the same again."""

import json
import signal

import numpy as np
import pytest

from orchestrator.store.tracking.connection import open_store
from orchestrator.store.tracking.lookup import find_run
from tests.runs import curve, run_ids, run_info
from tests.workloads.script.launch import command

TRAIN = """
import argparse, os, sys
import keras, numpy as np
import orchestrator

UNITS = 4
SHAPE = (3,)
parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.1)
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--api-key")
options = parser.parse_args()

x = np.load("x.npy")
model = keras.Sequential([keras.Input(SHAPE), keras.layers.Dense(UNITS), keras.layers.Dense(1)])
model.compile(keras.optimizers.SGD(options.lr), "mse")
model.fit(x, x.sum(axis=1), batch_size=8, epochs=options.epochs, validation_split=0.2, verbose=0)
orchestrator.log(first=model(x[:1]).numpy().item())
model.save_weights("results/model.weights.h5")
open("note.txt", "a").write(f"{UNITS}\\n")
print(__name__, sys.argv, UNITS)
"""


@pytest.fixture
def project(workdir):
    (workdir / "train.py").write_text(TRAIN)
    (workdir / "results").mkdir()
    np.save("x.npy", np.random.default_rng(0).normal(size=(50, 3)))
    return workdir


def test_a_script_is_one_run_that_the_other_commands_work_on(project, cli):
    arguments = ["script.set.UNITS=6", "script.args.lr=0.05", "train.py", "--api-key", "hunter2hunter2"]
    done = command(project, "run", *arguments)
    assert done.stdout == "__main__ ['train.py', '--api-key', 'hunter2hunter2', '--lr', '0.05'] 6\n", (
        done.stderr
    )
    run = find_run(open_store(), "train-1")
    wanted = {
        "script.set.UNITS": "6",
        "script.set.SHAPE": "(3,)",
        "script.args.lr": "0.05",
        "script.args.epochs": "3",
    }
    assert wanted.items() <= run.params.items()
    assert "trainer.epochs" not in run.params
    assert [step for step, _ in curve(run.id, "val/loss")] == [5, 10, 15]
    assert {"train/loss", "throughput/examples_per_s", "time/total_s"} <= run.metrics.keys()
    files = project / ".orchestrator/runs" / run.id / "files"
    assert (files / "code/train.py").read_text() == TRAIN
    assert not [file for file in project.rglob("*") if file.is_file() and b"hunter2" in file.read_bytes()]

    assert "train-1" in cli("runs").stdout
    assert "train-1" in cli("compare", "last").stdout
    assert json.loads(cli("diagnose", "last", "--json").stdout)["seconds"]["compile"] > 0
    assert "no config to change" in cli("fork", "last").stderr
    assert cli("clean", "--yes").returncode == 0
    assert [file.name for file in (files / "fits").rglob("*.*")] == ["fit.json"]
    assert cli("export", "last", "exported").returncode == 0
    for source in ("last", "exported"):
        rows = json.loads(cli("predict", source, "x.npy", "--json").stdout)
        assert rows[0]["prediction"] == pytest.approx([run.metrics["first"]], abs=1e-6)


def test_a_script_without_fit_is_tracked_and_ends_with_its_own_status(workdir):
    (workdir / "loop.py").write_text(
        "import orchestrator, sys\nfor n in (3, 2):\n    orchestrator.log(loss=n)\nsys.exit(int(sys.argv[1]))"
    )
    assert "did not call fit" in command(workdir, "run", "loop.py", "0").stderr
    assert curve(run_ids()[0], "loss") == [(0, 3), (1, 2)]
    assert command(workdir, "run", "loop.py", "7").returncode == 7
    assert run_info(run_ids()[0]).status == "FAILED"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("script.set.UNIT=3", "no top-level UNIT = ... Did you mean UNITS?"),
        ("script.args.rate=3", "takes no --rate"),
        ("trainer.epochs=3", "does not apply to a script"),
        ("+experiment=digits", "does not apply to a script"),
    ],
)
def test_a_name_that_the_script_lacks_is_refused_before_a_sweep_starts(project, cli, override, message):
    refused = cli("run", "-m", "seed=0,1", override, "train.py")
    assert refused.returncode == 2
    assert message in refused.stderr
    assert not run_ids()


@pytest.mark.slow
def test_the_script_configures_tensorflow_itself_and_its_sets_keep_their_order(workdir, cli_process):
    (workdir / "early.py").write_text(
        "import sys\nassert 'tensorflow' not in sys.modules\nprint(list({'가', '나', 'c', 'd', 'e', 'f'}))\n"
        "import tensorflow as tf\ntf.config.threading.set_intra_op_parallelism_threads(1)\n"
    )
    first, second = (cli_process("run", "early.py") for _ in range(2))
    assert first.returncode == 0, first.stderr
    assert first.stdout == second.stdout


@pytest.mark.slow
def test_other_data_starts_a_new_run_and_resume_goes_on_without_claiming_exactness(project):
    stopped = command(project, "run", "train.py", kill_at=7, by=signal.SIGTERM)
    assert (stopped.returncode, "run the same command again" in stopped.stderr) == (143, True)
    rows = np.load("x.npy")
    rows[17, 1] += 1
    np.save("x.npy", rows)
    again = command(project, "run", "train.py")
    assert "Starting anew: x.npy changed since the unfinished run train-1" in again.stderr
    assert "Finished train-2" in again.stderr
    resumed = command(project, "resume", "train-1")
    assert "no longer bit-exact: the training data" in resumed.stderr
    assert "not_bit_exact" in find_run(open_store(), "train-1").tags


@pytest.mark.slow
def test_a_script_that_fails_after_its_fit_is_mended_and_resumed_without_training(project):
    (project / "train.py").write_text(f"{TRAIN}\nmisspelt")
    failed = command(project, "run", "train.py")
    assert (failed.returncode, 'train.py", line 23' in failed.stderr) == (1, True)
    (project / "train.py").write_text(TRAIN)
    resumed = command(project, "resume", "last", kill_at=0)  # a step would be its end
    assert resumed.returncode == 0, resumed.stderr
    assert "Restored call 1 of fit" in resumed.stderr
    assert "bit-exact" not in resumed.stderr


@pytest.mark.slow
def test_parallel_trials_read_relative_paths_and_keep_their_files_apart(project, cli_process):
    (project / "results/model.weights.h5").write_text("from an earlier day")
    (project / "note.txt").write_text("units\n")
    done = cli_process("run", "-m", "script.set.UNITS=2,5", "search.parallel=2", "train.py", "--epochs", "2")
    assert "2 finished" in done.stdout, done.stderr
    assert "best  val/loss" in done.stdout
    assert (project / "results/model.weights.h5").read_text() == "from an earlier day"
    assert (project / "note.txt").read_text() == "units\n"
    outputs = list(project.glob(".orchestrator/runs/*/files/outputs"))
    assert sorted((each / "note.txt").read_text() for each in outputs) == ["units\n2\n", "units\n5\n"]
    assert all((each / "results/model.weights.h5").stat().st_size > 1000 for each in outputs)


@pytest.mark.slow
def test_a_sweep_from_python_prunes_a_scripts_poor_trials_by_its_own_log(workdir):
    import orchestrator

    (workdir / "loop.py").write_text(
        "import orchestrator\nGAP = 0.5\nfor n in range(9):\n    orchestrator.log(error=GAP + 1 / (n + 1))"
    )
    search = [
        "search=asha",
        "search.trials=5",
        "search.reduction=2",
        "search.parallel=1",
        "search.metric=error",
    ]
    result = orchestrator.sweep([*search, "script.set.GAP=interval(0.0,1.0)", "loop.py"])
    assert {trial.state for trial in result.trials} == {"finished", "pruned"}
    least = min(float(trial.choices["script.set.GAP"]) for trial in result.trials)
    assert result.best.score == pytest.approx(least + 1 / 9)


@pytest.mark.slow
def test_python_functions_and_vectorized_maps_run_and_an_unclosed_file_is_written(workdir, cli_process):
    (workdir / "odd.py").write_text("""
import keras, tensorflow as tf
inner = tf.function(lambda p: tf.reduce_mean(tf.matmul(p, p, transpose_b=True)) + tf.reduce_mean(tf.sin(p)))
def metric(_, p): return tf.reshape(tf.py_function(lambda p: inner(p), [p], tf.float32), [])
noisy = lambda x: (tf.vectorized_map(lambda row: row + tf.random.uniform([]), x), x[:, 0])
model = keras.Sequential([keras.Input([3]), keras.layers.Dense(1)])
model.compile("sgd", "mse", metrics=[metric])
history = model.fit(tf.data.Dataset.from_tensors(tf.ones([4, 3])).map(noisy))
out = open("out.txt", "w")
out.write(" ".join(history.history))
""")
    done = cli_process("run", "odd.py")
    assert done.returncode == 0, done.stderr
    assert (workdir / "out.txt").read_text() == "loss metric"


@pytest.mark.slow
def test_a_rerun_uses_the_stored_script_overwrites_nothing_and_names_changed_data(project, cli_process):
    (project / "train.py").write_text(TRAIN.replace('"x.npy"', 'os.path.dirname(__file__) + "/x.npy"'))
    # A rerun's script has a new process, where importing Keras draws random numbers. So must the original.
    assert cli_process("run", "script.set.UNITS=6", "train.py", "--lr", "0.05").returncode == 0
    (project / "train.py").write_text("raise SystemExit(7)")
    done = command(project, "rerun", "last", "--json")
    assert json.loads(done.stdout)["identical"] and done.returncode == 0, done.stderr
    assert (project / "note.txt").read_text() == "6\n"
    np.save("x.npy", np.load("x.npy") + np.eye(50, 3))
    done = command(project, "rerun", "train-1")
    assert done.returncode == 3, done.stderr
    assert "first at step 5" in done.stdout and "the training data of call 1 of fit changed" in done.stdout
