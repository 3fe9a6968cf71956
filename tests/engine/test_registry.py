"""A callback that is written once and registered once serves configs and scripts alike."""

import keras
import numpy as np
import pytest

import orchestrator
from orchestrator.engine.callbacks.base import StatefulCallback
from orchestrator.workloads import training
from tests.runs import SMALL, curve


class TotalLoss(StatefulCallback):
    """Logs the sum of all validation losses so far."""

    follows_evaluation = True
    state_name = "total_loss"
    leaves_at = None

    def __init__(self, record):
        self._record = record
        self._total = 0.0

    def before_steps(self, progress):
        if progress.step == self.leaves_at:
            raise KeyboardInterrupt

    def on_due(self, progress, logs):
        self._total += logs["val/loss"]
        self._record.log_metrics(progress.step, {"total_loss": self._total})

    def state(self):
        return self._total

    def restore(self, state):
        self._total = state


def train_a_config():
    return orchestrator.train([*SMALL, "model.hidden=[4]", "checkpoint.every_steps=8"])


def call_fit():
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    x = np.linspace(0, 1, 16)[:, None]
    options = {"batch_size": 2, "epochs": 2, "validation_data": (x, x), "verbose": 0}
    return orchestrator.fit(model, x, x, **options, overrides=["checkpoint.every_steps=8"]).run


@pytest.mark.parametrize("train", [train_a_config, call_fit])
def test_a_registered_callback_gets_the_scores_and_keeps_its_state_over_a_resume(workdir, monkeypatch, train):
    monkeypatch.setattr(
        training, "CALLBACKS", [lambda made: TotalLoss(made.run.recorder), *training.CALLBACKS]
    )
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TotalLoss, "leaves_at", 8)
        train()

    run = train()

    (_, first), (_, second) = curve(run.id, "val/loss")
    assert curve(run.id, "total_loss") == [(8, first), (16, first + second)]
