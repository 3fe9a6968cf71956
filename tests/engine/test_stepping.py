"""The loop against Keras's own `train_on_batch`, and against itself."""

import contextlib
import functools

import keras
import numpy as np
import pytest
import tensorflow as tf

from orchestrator.config.compose import compose
from orchestrator.data.batches import Batches
from orchestrator.data.prepare import prepare
from orchestrator.engine.build import build_task, fresh_keras
from orchestrator.engine.cadence import Cadence
from orchestrator.engine.evaluation import as_tensors, batch_signature
from orchestrator.engine.learning_rates import LearningRates
from orchestrator.engine.progress import Progress
from orchestrator.engine.state import TrainingState
from orchestrator.engine.stepper import Stepper, StepPlan
from orchestrator.engine.steps.task_step import TaskStep
from orchestrator.engine.tuning import Tuner, choice_file
from orchestrator.errors import RunFailed
from orchestrator.runtime.clock import TimeLedger
from tests.runs import SMALL

STEPS = 10  # past the short batch


@contextlib.contextmanager
def assembled(*overrides):
    config = compose([*SMALL, "model.hidden=[16]", "model.dropout=0", *overrides])
    dataset = prepare(config.data)
    fields, strategy = dataset.preprocessor.fields, tf.distribute.get_strategy()
    example = dataset.splits["train"].take(np.arange(2))
    with fresh_keras(config):
        task = build_task(config, dataset.preprocessor, dataset.splits, as_tensors(example), strategy)
        step = TaskStep(
            task, batch_signature(example, fields), LearningRates(task.optimizers.values()), 32, 8
        )
        yield task, Stepper(step), Batches(dataset.splits["train"], fields, 32, 0)


def trained(*overrides, most=8, micro_batches=1, xla=False):
    with assembled(*overrides) as (task, stepper, batches):
        stepper, progress = stepper.with_plan(StepPlan(xla, micro_batches)), Progress()
        while progress.step < STEPS:
            stepper.run(stepper.load(batches.take(progress.step, min(most, STEPS - progress.step))), progress)
        return np.concatenate([weight.ravel() for weight in task.model.get_weights()]), progress.sums


@pytest.mark.parametrize(
    ("overrides", "optimizer", "class_weight"),
    [
        (
            ["model.l2=0.01", "optimizer.global_clipnorm=0.1"],
            lambda: keras.optimizers.Adam(3e-3, global_clipnorm=0.1),
            None,
        ),
        (
            ["optimizer=adamw", "task.class_weights={3:5}"],
            lambda: keras.optimizers.AdamW(3e-3, 0.01),
            {3: 5.0},
        ),
        (
            ["optimizer._target_=keras.optimizers.Adagrad", "optimizer.clipvalue=0.01"],
            lambda: keras.optimizers.Adagrad(3e-3, clipvalue=0.01),
            None,
        ),
    ],
)
def test_the_loop_learns_what_keras_learns(workdir, overrides, optimizer, class_weight):
    weights, sums = trained(*overrides)
    with assembled(*overrides) as (task, _, batches):
        task.model.compile(optimizer(), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        total_loss = 0
        for step in range(STEPS):
            batch = batches.take(step, 1).arrays
            logs = task.model.train_on_batch(
                batch["image"][0] / np.float32(255),
                batch["target"][0],
                class_weight=class_weight,
                return_dict=True,
            )
            total_loss += logs["loss"] * len(batch["target"][0])
        expected = np.concatenate([weight.ravel() for weight in task.model.get_weights()])
    np.testing.assert_allclose(weights, expected, atol=2e-5)
    assert sums["loss"][1] == 240 + 2 * 32
    assert sums["loss"][0] == pytest.approx(total_loss, rel=1e-4)


@pytest.mark.parametrize("xla", [False, True])
def test_the_number_of_steps_in_a_call_changes_no_bit(workdir, xla):
    one, many = (trained("model.dropout=0.3", most=most, xla=xla) for most in (1, 8))
    assert one[0].tobytes() == many[0].tobytes()
    assert one[1] == many[1]


def test_micro_batches_add_up_to_the_whole_batch(workdir):
    whole, parts = (
        trained("optimizer=sgd", "model.l2=0.01"),
        trained("optimizer=sgd", "model.l2=0.01", micro_batches=3),
    )
    np.testing.assert_allclose(whole[0], parts[0], atol=1e-6)
    np.testing.assert_allclose(whole[1]["loss"], parts[1]["loss"], rtol=1e-5)


def test_tuning_touches_no_variable_and_repeats_its_choice(workdir, monkeypatch):
    with assembled("model.dropout=0.3", "model.batch_norm=true") as (task, stepper, batches):
        step = stepper.traced_step()
        state = TrainingState.of_task(task, step)
        before = [variable.numpy().tobytes() for variable in state.all_variables()]
        tuner = Tuner(
            stepper, functools.partial(state.restore, state.snapshot(Progress())), batches, Cadence()
        )
        here, elsewhere = (choice_file(workdir, step, state, device) for device in ("this", "another"))
        chosen = tuner.quickest_plan(StepPlan(), here).xla
        assert [variable.numpy().tobytes() for variable in state.all_variables()] == before
        assert stepper.plan == StepPlan()
        monkeypatch.setattr(Cadence, "prefers_xla", lambda *_: not chosen)
        assert tuner.quickest_plan(StepPlan(), here).xla == chosen
        assert tuner.quickest_plan(StepPlan(), elsewhere).xla != chosen


@pytest.mark.parametrize(("step_s", "rounds"), [(0.001, 9), (1.5, 2), (60, 1)])
def test_a_close_race_for_xla_has_fewer_rounds_where_steps_are_long(step_s, rounds):
    rehearsals = []

    def step_seconds(xla, count):
        rehearsals.append((xla, count * step_s))
        return step_s * (0.9 if xla else 1)

    ledger = TimeLedger(lambda: sum(seconds for _, seconds in rehearsals))
    assert Cadence(ledger=ledger).prefers_xla(step_seconds)
    assert sum(xla for xla, _ in rehearsals) == rounds


def test_one_disturbed_round_does_not_decide_the_race_for_xla():
    with_xla = iter([0.02, 0.0003, 0.0003])
    cadence = Cadence(ledger=TimeLedger(lambda: 0.0))
    assert cadence.prefers_xla(lambda xla, _count: next(with_xla) if xla else 0.001)


def test_running_out_of_memory_at_the_first_step_falls_back_to_micro_batches(workdir, monkeypatch, capsys):
    run = Stepper.run

    errors = {
        1: tf.errors.InternalError(
            None, None, "Graph execution error:\nDst tensor is not initialized.\n[[a]]"
        ),
        2: tf.errors.NotFoundError(None, None, "No algorithm worked!  Error messages:"),
        4: tf.errors.ResourceExhaustedError(None, None, "failed to allocate memory"),
        16: tf.errors.InternalError(None, None, "libdevice not found"),
    }

    def on_a_small_device(self, *arguments):
        if self.plan.micro_batches in errors:
            raise errors[self.plan.micro_batches]
        return run(self, *arguments)

    monkeypatch.setattr(Stepper, "run", on_a_small_device)
    with assembled() as (_, stepper, batches):

        def tuner(most_micro_batches):
            stepper.step.most_micro_batches = most_micro_batches
            return Tuner(stepper, lambda: None, batches, Cadence())

        with pytest.raises(RunFailed, match=r"Dst tensor is not initialized.\nLower the batch size"):
            tuner(1).working_plan(StepPlan())
        assert tuner(32).working_plan(StepPlan()).micro_batches == 8
        with pytest.raises(tf.errors.InternalError, match="libdevice"):
            tuner(32).working_plan(StepPlan(micro_batches=16))
    assert "trainer.accumulate=8" in capsys.readouterr().err
