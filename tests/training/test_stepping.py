"""The loop against Keras's own `train_on_batch`, and against itself."""

import contextlib

import keras
import numpy as np
import pytest
import tensorflow as tf

from orchestrator.config.compose import compose
from orchestrator.data.batches import Batches
from orchestrator.data.prepare import prepare
from orchestrator.errors import RunFailed
from orchestrator.run.assembly import build_task, fresh_keras
from orchestrator.training.evaluation import as_tensors, batch_signature
from orchestrator.training.state import TrainingState
from orchestrator.training.stepper import Stepper
from orchestrator.training.stop import Stop
from orchestrator.training.tuning import Tuner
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
        yield (
            task,
            Stepper(task, strategy, batch_signature(example, fields), 0, 32, 8),
            Batches(dataset.splits["train"], fields, 32, 0),
        )


def trained(*overrides, most=8, micro_batches=1, xla=False):
    with assembled(*overrides) as (task, stepper, batches):
        stepper.micro_batches, stepper.uses_xla = micro_batches, xla
        step, sums = 0, {}
        while step < STEPS:
            block = batches.take(step, min(most, STEPS - step))
            done, sums = stepper.run(stepper.load(block), np.ones(block.count), sums)
            step += done
        return np.concatenate([weight.ravel() for weight in task.model.get_weights()]), sums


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
        state = TrainingState(task, stepper.step)
        variables = [variable for group in state.variables.values() for variable in group]
        before = [variable.numpy().tobytes() for variable in variables]
        tuner = Tuner(stepper, state, batches, Stop())
        assert tuner.may_repay_xla(1_000_000)
        assert not tuner.may_repay_xla(100)
        tuner.choose_xla(workdir, "this device", can_accumulate=True)
        assert [variable.numpy().tobytes() for variable in variables] == before
        chosen = stepper.uses_xla
        monkeypatch.setattr(Tuner, "_xla_is_quicker", lambda self: not chosen)
        tuner.choose_xla(workdir, "this device", can_accumulate=True)
        assert stepper.uses_xla == chosen
        tuner.choose_xla(workdir, "another device", can_accumulate=True)
        assert stepper.uses_xla != chosen


def test_running_out_of_memory_at_the_first_step_falls_back_to_micro_batches(workdir, monkeypatch, capsys):
    run = Stepper.run

    def on_a_small_device(self, *arguments):
        if self.micro_batches < 4:
            raise tf.errors.ResourceExhaustedError(None, None, "OOM")
        return run(self, *arguments)

    monkeypatch.setattr(Stepper, "run", on_a_small_device)
    with assembled() as (task, stepper, batches):
        tuner = Tuner(stepper, TrainingState(task, stepper.step), batches, Stop())
        with pytest.raises(RunFailed, match=r"trainer\.batch_size"):
            tuner.fit_memory(can_accumulate=False, jit=False)
        tuner.fit_memory(can_accumulate=True, jit=False)
    assert stepper.micro_batches == 4
    assert "trainer.accumulate=4" in capsys.readouterr().err
