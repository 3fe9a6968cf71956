import keras
import numpy as np
import pytest
import tensorflow as tf

import orchestrator
from orchestrator.engine.steps.own_methods import use_model_methods
from orchestrator.errors import UserError
from orchestrator.tasks.base import overrides
from orchestrator.tasks.classification import Classification
from orchestrator.tasks.regression import Regression
from orchestrator.tasks.sums import split_measures, with_model_losses
from tests.runs import SMALL, assert_resumes_exactly, run_ids, run_info
from tests.tasks import own_models
from tests.tasks.own_models import OwnCompile, OwnLoss, OwnPrediction, OwnStep, OwnTest, compiled
from tests.tasks.small_tasks import ROWS, X, build, scores
from tests.workloads.script import launch

LABELS, SEED = np.arange(ROWS) % 3, tf.zeros([2], tf.int32)
NUMBERS = np.linspace(5, 9, ROWS)


def prepared(task, model, y=LABELS, micro_batches=1, ignore=(), **options):
    task.ignore_methods = ignore
    batch = build(task, model, y, **options)
    task.optimizers = {"optimizer": keras.optimizers.SGD(0.5)}
    use_model_methods(task, micro_batches)
    return task, batch


@pytest.mark.parametrize(
    ("kind", "task", "y", "units", "loss"),
    [
        (OwnStep, Classification, LABELS, 3, keras.losses.SparseCategoricalCrossentropy(from_logits=True)),
        (OwnLoss, Classification, LABELS % 2, 1, keras.losses.BinaryCrossentropy(from_logits=True)),
        (OwnLoss, Regression, NUMBERS, 1, "mse"),
    ],
)
def test_an_own_step_or_loss_trains_and_validates_as_in_keras(kind, task, y, units, loss):
    task, batch = prepared(task(), kind(units), y)
    twin = kind(units)
    twin(X)
    twin.set_weights(task.model.get_weights())
    twin.compile(keras.optimizers.SGD(0.5), loss)
    assert overrides(task, "train_step")
    logs = task.train_step(batch, SEED)
    history = twin.fit(X, y, batch_size=ROWS, shuffle=False, verbose=0).history
    expected = {name: values[0] for name, values in history.items()}
    assert {name: float(value) for name, value in logs.items()} == pytest.approx(expected, rel=1e-4)
    for ours, theirs in zip(task.model.get_weights(), twin.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)
    sums = with_model_losses(split_measures(task.measure(batch, SEED, False), batch)[0], [task.model])
    for name, value in twin.test_on_batch(X, y, return_dict=True).items():
        assert float(sums[name].total / sums[name].weight) == pytest.approx(value, rel=1e-4)


def test_an_own_test_step_gives_the_validation_scores():
    found = scores(*prepared(Classification(), OwnTest(3)))
    assert (found["loss"], found["three"]) == (7, 3)


class OwnMeasure(Classification):
    def measure(self, batch, seed, training):
        return super().measure(batch, seed, training)


@pytest.mark.parametrize(
    ("task", "model", "options", "cause", "ignore"),
    [
        (OwnMeasure, OwnStep, {}, "is not known", ["train_step"]),
        (Classification, OwnStep, {"micro_batches": 2}, "accumulate", ["train_step"]),
        (Classification, OwnCompile, {}, "arguments of its own", ["train_step", "compile"]),
        (Classification, OwnPrediction, {}, "without calling", ["predict_step"]),
        (Classification, lambda n: compiled(n, rate=0.1), {}, "config's optimizer", ["compile"]),
        (Classification, lambda n: compiled(n, loss="hinge"), {}, "task.loss", ["compile"]),
        (Classification, lambda n: compiled(n, metric="AUC"), {}, "task.metrics", ["compile"]),
    ],
)
def test_what_cannot_be_used_is_refused_with_a_key_that_settles_it(task, model, options, cause, ignore):
    with pytest.raises(UserError, match=cause) as refusal:
        prepared(task(), model(3), **options)
    assert f"task.ignore_methods=[{','.join(ignore)}]" in str(refusal.value)
    assert not overrides(prepared(task(), model(3), ignore=ignore, **options)[0], "train_step")


def test_a_task_whose_constructor_lacks_the_key_is_told_of_the_key():
    class Mine(OwnMeasure):
        def __init__(self):
            super().__init__()

    with pytest.raises(UserError, match=r"task\.ignore_methods=\[train_step\]"):
        prepared(Mine(), OwnStep(3))


def test_a_compile_that_agrees_with_the_config_is_accepted():
    assert not overrides(
        prepared(Classification(metrics=["AUC"]), compiled(3, metric="AUC"))[0], "train_step"
    )


@pytest.mark.slow
def test_a_run_with_an_own_loss_resumes_exactly_and_can_be_evaluated(cli):
    model = f"model._target_={own_models.__name__}.OwnLoss"
    result = assert_resumes_exactly([*SMALL, model, "schedule=cosine"], kill_at_step=9)
    assert result.metrics["train/size"] > 0
    assert result.metrics["val/size"] > 0
    done = cli("evaluate", result.id)
    assert done.returncode == 0, done.stderr
    assert "size" in done.stdout


@pytest.mark.slow
def test_the_command_calls_an_own_step_and_names_the_key_when_it_cannot(cli):
    command = [*SMALL, f"model._target_={own_models.__name__}.OwnStep"]
    metrics = orchestrator.train(command).metrics
    assert metrics["train/doubled"] == pytest.approx(2 * metrics["train/loss"])
    with pytest.raises(UserError, match="orchestrator run SCRIPT"):
        orchestrator.train([*command, "trainer.accumulate=2"])
    plain = orchestrator.train([*command, "trainer.accumulate=2", "task.ignore_methods=[train_step]"])
    assert "train/doubled" not in plain.metrics
    done = cli("resume", plain.id, "trainer.epochs=3")
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_an_own_loss_is_divided_into_micro_batches_and_shards(workdir):
    command = [*SMALL, f"model._target_={own_models.__name__}.OwnLoss", "optimizer=sgd"]
    command.append("trainer.fast_paths=false")  # shards need a process that runs one operation at a time
    whole = orchestrator.train(command).metrics

    for division in ("trainer.accumulate=3", "trainer.shards=2"):
        done = launch.command(workdir, *command, division)
        assert done.returncode == 0, done.stderr
        divided = run_info(run_ids()[0]).metrics
        for name in ("train/loss", "train/size", "val/loss"):
            assert divided[name] == pytest.approx(whole[name], rel=1e-4)


@pytest.mark.slow
def test_an_own_step_trains_on_replicas_as_on_one_device(workdir):
    command = [*SMALL, f"model._target_={own_models.__name__}.OwnStep", "optimizer=sgd"]
    whole = orchestrator.train(command).metrics

    done = launch.command(workdir, *command, "device=cpu", "device.cpu_replicas=2")

    assert done.returncode == 0, done.stderr
    mirrored = run_info(run_ids()[0])
    assert "2 replicas" in mirrored.tags["device"]
    for name in ("train/loss", "train/doubled", "val/loss"):
        assert mirrored.metrics[name] == pytest.approx(whole[name], rel=1e-4)
    assert orchestrator.load("last", "last").evaluate()["val/loss"] == pytest.approx(
        whole["val/loss"], rel=1e-4
    )
