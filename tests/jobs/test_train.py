import json
import subprocess

import numpy as np
import pytest
import yaml

import orchestrator
from orchestrator.cli.closing import point_to_table_model
from orchestrator.config.compose import compose
from orchestrator.errors import RunFailed, UserError
from orchestrator.store.checkpoints.file import read_checkpoint
from tests.runs import SMALL, curve, run_ids, run_info

TINY = [*SMALL, "model.hidden=[8]"]


def artifacts(folder, run_id):
    return next(folder.glob(f"mlruns/*/{run_id}/artifacts"))


def last_weights(folder, result):
    return read_checkpoint(artifacts(folder, result.id) / f"checkpoints/step-{result.steps:09d}.npz").arrays[
        "model/model"
    ]


def test_digits_learns_quietly_and_records_what_it_did(workdir, cli_process):
    git = ["git", "-c", "user.name=a", "-c", "user.email=a@example.org"]
    subprocess.run([*git, "init", "-q"], check=True)
    subprocess.run([*git, "commit", "-q", "--allow-empty", "-m", "start"], check=True)
    done = cli_process("+experiment=digits")
    assert done.returncode == 0, done.stderr
    assert all(line.startswith(("Rows", "  ", "Training", "epoch")) for line in done.stderr.splitlines()), (
        done.stderr
    )
    assert "digits-1" in done.stdout
    assert f"Open it: python -m orchestrator ui {run_ids()[0][:12]}" in done.stdout
    assert {path.name for path in workdir.iterdir()} == {".git", ".orchestrator", "mlflow.db", "mlruns"}
    run = run_info(*run_ids())
    assert min(run.metrics["val/accuracy"], run.metrics["test/accuracy"]) >= 0.96
    assert run.params["optimizer.learning_rate"] == "0.003"
    assert {
        "train/loss",
        "train/learning_rate",
        "val/loss",
        "throughput/examples_per_s",
    } <= run.metrics.keys()
    assert {
        "mlflow.source.git.commit",
        "version.tensorflow",
        "data_fingerprint",
        "weights_sha256",
    } <= run.tags.keys()
    assert (run.tags["git_dirty"], run.tags["device"][:3]) in [("false", "CPU"), ("false", "GPU")]
    parts = [value for key, value in run.metrics.items() if key.startswith("time/") and key != "time/total_s"]
    assert sum(parts) == pytest.approx(run.metrics["time/total_s"])
    assert (
        yaml.safe_load((artifacts(workdir, run.id) / "config.yaml").read_bytes())["trainer"]["epochs"] == 30
    )


def test_the_intervals_are_kept_and_only_the_latest_and_best_checkpoints_stay(workdir):
    intervals = [
        "trainer.log_every=5",
        "trainer.eval_every=4",
        "checkpoint.every_steps=2",
        "checkpoint.keep=2",
    ]
    result = orchestrator.train([*TINY, *intervals, "trainer.max_steps=14", "optimizer.learning_rate=0"])
    assert [step for step, _ in curve(result.id, "train/loss")] == [5, 10, 14]
    assert [step for step, _ in curve(result.id, "val/loss")] == [4, 8, 12, 14]
    kept = sorted(file.name for file in (artifacts(workdir, result.id) / "checkpoints").glob("*.npz"))
    assert kept == [f"step-{step:09d}.npz" for step in (4, 12, 14)]


def test_checkpoints_are_also_saved_by_time(workdir):
    result = orchestrator.train([*TINY, "checkpoint.every_seconds=0", "checkpoint.keep=99"])
    index = json.loads((artifacts(workdir, result.id) / "checkpoints/index.json").read_bytes())
    assert index["kept"][0]["step"] == 1


def test_patience_stops_a_run_and_the_test_split_is_scored_with_the_best_weights(workdir):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(203, 20)).astype(np.float32)
    y = (x[:, 0] + rng.normal(size=203) > 0).astype(int)
    np.savez(
        "train.npz", x_train=x[:64], y_train=y[:64], x_val=x[64:], y_val=y[64:], x_test=x[64:], y_test=y[64:]
    )
    result = orchestrator.train(
        [
            "+experiment=mnist",
            "model=mlp",
            "data.path=train.npz",
            "trainer.epochs=99",
            "trainer.patience=3",
            "optimizer.learning_rate=0.03",
            "task.metrics=[AUC,f1_score]",
        ]
    )
    assert (result.stopped_by, result.steps) == ("patience", result.best_step + 3)
    for name in ("loss", "accuracy", "auc", "f1_score"):
        assert curve(result.id, f"test/{name}") == [
            (result.steps, dict(curve(result.id, f"val/{name}"))[result.best_step])
        ]
    assert result.metrics["test/loss"] != result.metrics["val/loss"]


def test_every_validation_row_counts(project):
    result = orchestrator.train(
        [*SMALL, "task._target_=mine.CountsRows", "trainer.batch_size=7", "trainer.max_steps=1"]
    )
    assert result.metrics["val/rows"] == 60


def test_the_seed_decides_the_run(workdir):
    hashes = [
        orchestrator.train([*TINY, f"seed={seed}", "trainer.max_steps=2"]).weights_sha256
        for seed in (0, 1, 0)
    ]
    assert hashes[0] == hashes[2] != hashes[1]


def test_a_model_that_ends_in_softmax_or_sigmoid_trains_the_same(project):
    results = [
        orchestrator.train([*SMALL, "model._target_=mine.Net", f"model.last={last}"])
        for last in ("null", "softmax", "sigmoid")
    ]
    assert len({result.weights_sha256 for result in results}) == 1


def test_keras_losses_get_the_targets_that_they_expect(project):
    def loss(name):
        return orchestrator.train(
            [*TINY, "trainer.max_steps=1", "optimizer.learning_rate=0", f"task.loss={name}"]
        ).metrics["val/loss"]

    default = loss("null")
    assert loss("categorical_crossentropy") == pytest.approx(default)
    assert loss("{_target_:keras.losses.SparseCategoricalCrossentropy,from_logits:true}") == pytest.approx(
        default
    )
    assert loss("{_target_:keras.losses.categorical_crossentropy,from_logits:true}") == pytest.approx(default)
    assert loss("mine.squared_error") != pytest.approx(default)


def test_a_diverged_run_fails_at_its_step_keeps_a_good_checkpoint_and_offers_fork(workdir, cli):
    overrides = [
        *TINY,
        "optimizer=sgd",
        "optimizer.learning_rate=1e6",
        "model.l2=1",
        "checkpoint.every_steps=1",
    ]
    done = cli(*overrides, "search=asha")
    assert "Add -m" in done.stderr
    run = run_info(*run_ids())
    assert (done.returncode, run.status) == (1, "FAILED")
    assert f"at step {run.tags['diverged_at_step']}" in done.stderr
    assert f"fork {run.id[:12]} optimizer.learning_rate=1e+05" in done.stderr
    newest = max((artifacts(workdir, run.id) / "checkpoints").glob("*.npz"))
    assert all(np.isfinite(array).all() for array in read_checkpoint(newest).arrays["model/model"])
    assert cli("resume", "last").returncode == 2
    with pytest.raises(RunFailed):
        orchestrator.train(overrides)
    assert len(run_ids()) == 2


def test_init_from_lists_what_did_not_fit_and_frozen_layers_stay(project, capsys):
    source = orchestrator.train([*SMALL, "model.hidden=[8,6]", "trainer.epochs=1"])
    tuned = orchestrator.train([*SMALL, "model.hidden=[8,5]", "init_from=last", "trainer.freeze=[hidden_0]"])
    assert "hidden_1/kernel is (8, 5), and was (8, 6)" in capsys.readouterr().err
    np.testing.assert_array_equal(last_weights(project, tuned)[0], last_weights(project, source)[0])
    with pytest.raises(UserError, match="Did you mean head"):
        orchestrator.train([*SMALL, "model._target_=mine.Net", "trainer.freeze=[haed]"])


def test_a_task_may_branch_on_a_tensor(project):
    assert orchestrator.train([*SMALL, "task._target_=mine.Branching", "trainer.max_steps=2"]).steps == 2


def test_a_model_that_xla_rejects_trains_without_it(project, capsys):
    result = orchestrator.train(
        [*SMALL, "model._target_=mine.CallsPython", "trainer.max_steps=2", "trainer.jit=true"]
    )
    assert "XLA cannot compile" in capsys.readouterr().err
    assert run_info(result.id).tags["jit"] == "false"


def test_mixed_precision_changes_the_arithmetic_and_still_learns(workdir):
    full, half = (
        orchestrator.train([*TINY, f"trainer.precision={name}"]) for name in ("float32", "mixed_float16")
    )
    assert full.weights_sha256 != half.weights_sha256
    assert half.metrics["val/loss"] == pytest.approx(full.metrics["val/loss"], rel=0.02)


def test_a_profiler_trace_of_chosen_steps_is_stored(workdir):
    result = orchestrator.train([*TINY, "trainer.profile_steps=[2,5]"])
    assert list((artifacts(workdir, result.id) / "profile").rglob("*.xplane.pb"))


@pytest.mark.slow
def test_two_replicas_match_one_device_and_resume_on_one(workdir, cli_process):
    # 241 rows: the short batch has one row, fewer than there are replicas.
    plain = [
        *TINY,
        "data.limit=301",
        "trainer.batch_size=16",
        "model.dropout=0",
        "model.l2=0.01",
        "schedule=constant",
        "device=cpu",
    ]
    done = cli_process(*plain, "device.cpu_replicas=2")
    assert done.returncode == 0, done.stderr
    (mirrored,) = run_ids()
    assert "2 replicas" in run_info(mirrored).tags["device"]
    single = orchestrator.train(plain)
    newest = max((artifacts(workdir, mirrored) / "checkpoints").glob("*.npz"))
    for one, two in zip(
        last_weights(workdir, single), read_checkpoint(newest).arrays["model/model"], strict=True
    ):
        np.testing.assert_allclose(one, two, atol=1e-5, rtol=0)
    assert run_info(mirrored).metrics["train/loss"] == pytest.approx(single.metrics["train/loss"], abs=1e-5)
    done = cli_process("resume", mirrored, "trainer.epochs=3", "device.cpu_replicas=1")
    assert "replicas was 2 and is 1" in done.stderr
    assert done.returncode == 0


def two_classes():
    x = np.random.default_rng(0).normal(5, 3, (200, 2)).astype(np.float32)
    y = (x[:, 0] > 5).astype(int)
    np.savez("two.npz", x_train=x, y_train=y, x_val=x, y_val=y)
    return x, y, ["+experiment=mnist", "data.path=two.npz", "data.input_kind=array", "trainer.max_steps=3"]


def test_one_sigmoid_unit_trains_alike_in_any_shape_and_under_an_own_loss(project):
    overrides = [*two_classes()[2], "model._target_=mine.OneUnit"]
    variants = [
        "model.ending=plain",
        "model.ending=squeezed",
        "model.ending=sliced",
        "task.loss=mine.binary_loss",
    ]
    losses = [orchestrator.train([*overrides, variant]).metrics["val/loss"] for variant in variants]
    assert losses == pytest.approx([losses[0]] * 4, rel=1e-3)


def test_a_normalisation_layers_statistics_come_with_its_weights_and_stay_on_resume(project, cli):
    import keras

    from orchestrator.config.user_code import import_object

    x, y, overrides = two_classes()
    model = import_object("mine.normalising")(2)
    model.layers[0].adapt(x)
    model.save("adapted.keras")
    expected = float(keras.losses.SparseCategoricalCrossentropy(from_logits=True)(y, model(x)))
    result = orchestrator.train(
        [
            *overrides,
            "model._target_=mine.normalising",
            "init_from=adapted.keras",
            "optimizer.learning_rate=0",
        ]
    )
    assert cli("resume", "last", "trainer.max_steps=4").returncode == 0
    assert [loss for _, loss in curve(result.id, "val/loss")] == pytest.approx([expected] * 2, rel=1e-5)


@pytest.mark.slow
def test_an_error_in_the_users_code_is_traced_from_their_own_line(project, cli_process):
    done = cli_process("+experiment=digits", "model._target_=mine.Mistaken")
    last = done.stderr.rpartition("Traceback (most recent call last):\n")[2]
    assert done.returncode == 1
    assert "mine.py" in last.splitlines()[0] and "no_such_attribute" in last
    assert "\x1b" not in done.stderr


def test_only_a_tables_default_model_points_to_the_table_model(capsys):
    for overrides in (
        ["+experiment=digits"],
        ["+experiment=table", "model=table_ensemble"],
        ["+experiment=table"],
    ):
        assert not capsys.readouterr().err
        point_to_table_model(compose([*overrides, "data.path=rows.csv", "data.target=label"]))
    assert "model=table_ensemble" in capsys.readouterr().err
