"""What a hook does to a model or an optimizer takes effect, or is refused."""

import pytest

import orchestrator
from orchestrator.errors import UserError
from tests.runs import SMALL, assert_same_run, curve, run_ids

TINY = [*SMALL, "schedule=constant", "trainer.epochs=3", "model.hidden=[4]", "trainer.log_every=8"]
HOOKS = """
import keras, os

def halve(evaluation):
    optimizer = evaluation.task.optimizers["optimizer"]
    optimizer.learning_rate = optimizer.learning_rate / 2
    if evaluation.step == int(os.environ.get("LEAVE_AT", 0)):
        raise KeyboardInterrupt

def freeze(evaluation):
    evaluation.task.model.trainable = False

def decay(evaluation):
    evaluation.task.optimizers["optimizer"].weight_decay = 0.1

def halt(evaluation):
    evaluation.task.model.stop_training = True

class Mine(keras.callbacks.Callback):
    pass
"""


@pytest.fixture(autouse=True)
def _hooks(workdir):
    (workdir / "hooks.py").write_text(HOOKS)


def test_a_hooks_learning_rate_is_used_and_survives_a_resume(monkeypatch):
    overrides = [*TINY, "hooks=[hooks.halve]", "optimizer.learning_rate=0.5", "checkpoint.every_steps=4"]
    whole = orchestrator.train(overrides)
    assert curve(whole.id, "train/learning_rate") == [(8, 0.5), (16, 0.25), (24, 0.125)]
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setenv("LEAVE_AT", "16")
        orchestrator.train(overrides)
    assert_same_run(orchestrator.train(overrides), whole)


@pytest.mark.parametrize(("hook", "named"), [("freeze", "trainable"), ("decay", "optimizer.weight_decay")])
def test_a_change_that_the_compiled_step_cannot_see_is_refused(hook, named):
    with pytest.raises(UserError, match=f"A hook changed .*{named}"):
        orchestrator.train([*TINY, f"hooks=[hooks.{hook}]"])


def test_stop_training_on_the_model_ends_the_run():
    result = orchestrator.train([*TINY, "hooks=[hooks.halt]"])
    assert (result.steps, result.stopped_by) == (8, "hook")


@pytest.mark.parametrize("callback", ["hooks.Mine", "keras.callbacks.EarlyStopping"])
def test_a_keras_callback_is_refused_before_training_with_the_way_to_use_it(callback):
    with pytest.raises(UserError, match=r"is a Keras callback(.|\n)*orchestrator run"):
        orchestrator.train([*TINY, f"hooks=[{callback}]"])
    assert not run_ids()
