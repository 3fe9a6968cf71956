"""What a script's run leaves on disk, and what a resume does to files that it shares."""

import re

import keras
import numpy as np
import pytest

import orchestrator
from orchestrator.config.seed import is_fresh
from orchestrator.jobs.sweeps.script_sweep import changed_inputs
from orchestrator.store.tracking.connection import open_store
from orchestrator.store.tracking.lookup import find_run
from orchestrator.workloads.script.fit import checkpoints as fit_checkpoints
from tests.runs import run_ids, run_info
from tests.workloads.script.launch import command
from tests.workloads.script.test_identity import MODEL, OFTEN

X = np.random.default_rng(0).normal(size=(8, 3))


def test_a_resume_keeps_the_header_and_another_runs_rows_in_a_shared_log(workdir):
    def train(name, epochs, ends):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        callbacks = [
            keras.callbacks.CSVLogger("history.csv", append=True),
            keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: next(ends)),
        ]
        overrides = [f"name={name}", OFTEN]
        orchestrator.fit(
            model, X, X[:, 0], epochs=epochs, verbose=0, callbacks=callbacks, overrides=overrides
        )

    with pytest.raises(StopIteration):
        train("first", 5, iter(range(2)))  # it has logged one epoch past its checkpoint
    train("second", 2, iter(range(9)))
    train("first", 5, iter(range(9)))
    epochs = [line.partition(",")[0] for line in (workdir / "history.csv").read_text().splitlines()]
    assert epochs == ["epoch", "0", "1", "2", "0", "1", "3", "4"]


@pytest.mark.slow
def test_a_folder_that_is_named_after_the_time_gets_all_that_was_saved_before_the_kill(workdir):
    (workdir / "train.py").write_text(f"""{MODEL}
folder = f"models/{{time.time_ns()}}"
os.makedirs(folder)
class KeepsFirst(keras.callbacks.Callback):
    path = None
    def on_epoch_end(self, epoch, logs):
        open(f"{{folder}}/note-{{epoch}}.txt", "w").close()
        if epoch == 0:
            self.path = f"{{folder}}/first.keras"
            self.model.save(self.path)
keeps = KeepsFirst()
savers = [
    keras.callbacks.ModelCheckpoint(folder + name, "loss", mode="max", save_best_only=True)
    for name in ("/{{epoch:02d}}.keras", "/best.keras")
]
model.fit(x, y, batch_size=8, epochs=4, verbose=0, callbacks=[keeps, *savers])
assert keeps.path.startswith(folder) and savers[1].filepath.startswith(folder)
print(*sorted(os.listdir(folder)))
""")
    command(workdir, "run", OFTEN, "train.py", kill_at=10)
    resumed = command(workdir, "run", OFTEN, "train.py")
    assert "Continuing train-1 from step 10" in resumed.stderr
    notes = [f"note-{epoch}.txt" for epoch in range(4)]
    assert resumed.stdout.split() == ["01.keras", "best.keras", "first.keras", *notes], resumed.stderr


@pytest.mark.slow
def test_many_short_calls_keep_few_checkpoints_and_still_resume_exactly(workdir):
    (workdir / "train.py").write_text(f"""{MODEL}
from orchestrator.workloads.script.fit import checkpoints as fit_checkpoints
fit_checkpoints._SHORTEST_KEPT_S = 30  # on a busy machine too
for _ in range(20):
    model.fit(x, y, batch_size=16, verbose=0)
    print(model(x[:1]).numpy())
""")
    whole = command(workdir, "run", "train.py")
    calls = {file.parents[1].name for file in workdir.glob(".orchestrator/runs/*/files/fits/*/*/*.npz")}
    assert len(calls) == fit_checkpoints._CALLS_ALWAYS_KEPT
    command(workdir, "run", "checkpoint.every_steps=1", "train.py", kill_at=25)
    resumed = command(workdir, "run", "checkpoint.every_steps=1", "train.py")
    assert "Finished train-2" in resumed.stderr
    assert "bit-exact" not in resumed.stderr
    assert resumed.stdout == whole.stdout


DIVERGING = f"""{MODEL}
PEAK = 0.01
RESTORES = False
baseline = keras.Sequential([keras.layers.Dense(1, kernel_initializer="zeros")])
baseline.compile("sgd", "mse")
baseline.fit(x, 0 * y, verbose=0)  # its loss of 0 is not the script's score
model.compile("sgd", "mse")
callbacks = [keras.callbacks.LearningRateScheduler(lambda epoch: PEAK if epoch else 0.01 + 0.1 * (PEAK > 1))]
if RESTORES:
    callbacks.append(keras.callbacks.EarlyStopping("loss", patience=9, restore_best_weights=True))
model.fit(x, y, batch_size=2, epochs=3, verbose=0, callbacks=callbacks)
"""


@pytest.mark.slow
@pytest.mark.parametrize("restores", [False, True])
def test_a_script_has_no_score_if_it_leaves_a_diverged_model(restores, workdir):
    (workdir / "train.py").write_text(DIVERGING)
    settings = ["trainer.postmortem_seconds=0", "script.set.PEAK=1e6", f"script.set.RESTORES={restores}"]
    assert command(workdir, "run", *settings, "train.py").returncode == 0
    run_tags = run_info(run_ids()[0]).tags
    assert ("best_score" in run_tags, "diverged_at_step" in run_tags) == (restores, not restores)


@pytest.mark.slow
def test_a_sweeps_trials_share_a_fresh_seed_and_a_diverged_one_fails(workdir, cli_process):
    (workdir / "train.py").write_text(f"{DIVERGING}\nopen('settings.txt').read()")
    (workdir / "settings.txt").write_text("first")
    done = cli_process("run", "-m", "trainer.postmortem_seconds=0", "script.set.PEAK=0.01,1e6", "train.py")
    assert done.returncode == 1
    assert "1 of 2 trials failed" in done.stderr
    assert float(re.search(r"best  train/loss (\S+) with PEAK=0.01", done.stdout)[1]) > 0
    (seed,) = {run_info(run).params["seed"] for run in run_ids()}
    assert is_fresh(int(seed))

    store = open_store()
    sweep = find_run(store, "train-sweep-1")
    assert changed_inputs(store, sweep) == []
    (workdir / "settings.txt").write_text("second")
    assert changed_inputs(store, sweep) == ["settings.txt"]
