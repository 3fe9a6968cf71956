"""`trainer.monitor`, `trainer.max_minutes` and `trainer.profile_steps` for a script."""

from types import SimpleNamespace

import keras
import numpy as np
import pytest

import orchestrator
from orchestrator.config.training import TrainerSettings
from orchestrator.errors import UserError
from orchestrator.workloads.script.scores import ScriptScores
from tests.runs import curve, curves, run_ids, run_info
from tests.workloads.script.launch import command

X = np.linspace(-1, 1, 16)[:, None]
Y = X > 0
TWO_STAGES = """
import keras, numpy as np, orchestrator

x = np.random.normal(size=(20, 3))
model = keras.Sequential([keras.layers.Dropout(0.2), keras.layers.Dense(1)])
for optimizer in ("adam", "sgd"):
    model.compile(optimizer, "mse")
    history = model.fit(x, x.sum(axis=1), batch_size=4, epochs=2, validation_split=0.2, verbose=0).history
    print(optimizer, history["val_loss"])
print("the end")
"""
SINGLE_EPOCHS = """
import keras, numpy as np

x = np.random.normal(size=(8, 3))
model = keras.Sequential([keras.layers.Dense(1)])
model.compile("sgd", "mse")
for _ in range(3):
    model.fit(x, x.sum(axis=1), batch_size=4, verbose=0)
"""


def fit(*overrides, callbacks=(), **compiled):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1, "sigmoid")])
    model.compile(keras.optimizers.SGD(2.0), "binary_crossentropy", metrics=["mae"], **compiled)
    options = {"batch_size": 8, "epochs": 3, "validation_data": (X, Y), "verbose": 0, "callbacks": callbacks}
    return orchestrator.fit(model, X, Y, **options, overrides=list(overrides))


def test_a_name_of_keras_is_followed_in_the_direction_that_is_given(workdir):
    history = fit("trainer.monitor=val_mae", "trainer.direction=max")

    errors = history.history["val_mae"]
    assert errors[0] > errors[-1]
    assert (history.run.main_metric, history.run.best_step) == ("val/mae", 2)
    assert history.run.best_score == errors[0]


@pytest.mark.slow
def test_a_name_that_the_script_logs_itself_is_followed(workdir):
    logs_f1 = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, _: orchestrator.log(f1=epoch % 2))

    run = fit("trainer.monitor=f1", callbacks=[logs_f1]).run

    assert (run.main_metric, run.best_step, run.best_score) == ("f1", 4, 1)


@pytest.mark.slow
def test_a_name_that_is_never_logged_is_doubted_at_once_and_fails_the_run(workdir, capsys):
    with pytest.raises(UserError, match=r"val_mse was never logged.*val/mae"):
        fit("trainer.monitor=val_mse")

    assert "val_mse has not been logged" in capsys.readouterr().err
    assert run_info(*run_ids()).status == "FAILED"


def test_a_name_without_a_direction_is_refused_before_training(workdir):
    with pytest.raises(UserError, match=r"trainer\.direction=max"):
        fit("trainer.monitor=kappa")

    assert not run_ids()


@pytest.mark.slow
@pytest.mark.parametrize("run_eagerly", [False, True])
def test_the_profiler_and_the_time_budget_serve_our_loop_and_that_of_keras(workdir, run_eagerly):
    history = fit("trainer.profile_steps=[0,1]", "trainer.max_minutes=1e-9", run_eagerly=run_eagerly)

    assert len(history.history["loss"]) == 1
    assert (history.run.steps, history.run.stopped_by) == (2, "time")
    assert list(workdir.rglob("profile/**/*.xplane.pb"))


@pytest.mark.slow
def test_a_script_that_ran_out_of_time_goes_on_to_the_bits_of_an_uninterrupted_run(workdir):
    (workdir / "train.py").write_text(TWO_STAGES)
    cut = command(workdir, "run", "seed=1", "trainer.max_minutes=1e-9", "train.py")
    (run_id,) = run_ids()
    assert cut.returncode == 0, cut.stderr
    assert [line.split()[0] for line in cut.stdout.splitlines()] == ["adam"]
    assert "the script ends here, before call 2 of fit" in cut.stderr
    assert run_info(run_id).tags["stopped_early"] == "time"
    assert [step for step, _ in curve(run_id, "val/loss")] == [4]

    resumed = command(workdir, "resume", run_id, "trainer.max_minutes=60")

    whole = command(workdir, "run", "seed=1", "resume=never", "train.py")
    assert resumed.stdout.partition("the end")[0] == whole.stdout.partition("the end")[0], resumed.stderr
    whole_id, _ = run_ids()
    assert curves(run_id) == curves(whole_id)
    for tag in ("weights_sha256", "best_score", "stopped_early", "not_bit_exact"):
        assert run_info(run_id).tags.get(tag) == run_info(whole_id).tags.get(tag)


@pytest.mark.slow
def test_the_time_budget_ends_a_loop_of_single_epochs_and_a_resume_completes_it(workdir):
    (workdir / "train.py").write_text(SINGLE_EPOCHS)
    cut = command(workdir, "run", "seed=1", "trainer.max_minutes=1e-9", "train.py")
    (run_id,) = run_ids()
    assert run_info(run_id).tags.get("stopped_early") == "time", cut.stderr
    assert [step for step, _ in curve(run_id, "train/loss")] == [2]

    resumed = command(workdir, "resume", run_id, "trainer.max_minutes=60")

    assert [step for step, _ in curve(run_id, "train/loss")] == [2, 4, 6], resumed.stderr
    assert not {"stopped_early", "not_bit_exact"} & run_info(run_id).tags.keys()


def test_a_pruned_script_can_still_log_what_does_not_rank_it():
    config = SimpleNamespace(trainer=TrainerSettings(), search=SimpleNamespace(metric="f1"))
    scores = ScriptScores(SimpleNamespace(config=config), prune=lambda report: True)

    scores.take(1, {"f1": 0.1}, is_epoch=False)
    assert scores.progress.stopped_by == "pruning"

    scores.take(1, {"seconds": 3.0}, is_epoch=False)
    assert scores.progress.stopped_by is None
