"""The engine on live objects: a Keras model and arrays, with no config, store or file of data."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

from orchestrator.config.placement import DeviceSettings
from orchestrator.data.batches import Batches
from orchestrator.data.cache.arrays import ArrayRows
from orchestrator.engine import state as state_module
from orchestrator.engine.cadence import Cadence
from orchestrator.engine.callbacks.base import Callback, Periodic
from orchestrator.engine.evaluation import batch_signature
from orchestrator.engine.learning_rates import LearningRates
from orchestrator.engine.loop import Loop
from orchestrator.engine.progress import Progress
from orchestrator.engine.state import Saver
from orchestrator.engine.stepper import Stepper
from orchestrator.engine.steps.task_step import TaskStep
from orchestrator.runtime.devices.device import use_device
from orchestrator.store.checkpoints.folder import Checkpoints
from orchestrator.tasks.base import Task


class Squares(Task):
    def measure(self, batch, seed, training):
        return {"loss": tf.square(self.model(batch["x"], training=training) - batch["y"])}


class KeepsLosses(Periodic):
    def on_due(self, progress, logs):
        earlier = progress.callback_states.get("losses", np.zeros(0, np.float32))
        progress.callback_states["losses"] = np.append(earlier, np.float32(progress.means["loss"]))


def train(folder, *callbacks):
    keras.utils.set_random_seed(0)
    x = np.random.normal(size=(50, 3)).astype("float32")
    arrays = {"x": x, "y": x.sum(axis=1, keepdims=True)}
    task = Squares()
    layers = [keras.Input([3]), keras.layers.Dense(8), keras.layers.Dropout(0.3), keras.layers.Dense(1)]
    task.models, task.optimizers = {"model": keras.Sequential(layers)}, {"adam": keras.optimizers.Adam()}
    step = TaskStep(task, batch_signature(arrays, {}), LearningRates(task.optimizers.values()), 8, 50)
    stepper = Stepper(step)
    saver = Saver(step.variables(stepper.traced_step()), Checkpoints(folder, keep=2))
    progress = saver.restore() or Progress(total_steps=25)
    first_step, batches = progress.step, Batches(ArrayRows(arrays), {}, size=8, seed=0)
    Loop(stepper, batches, Cadence(save_every=6), saver, [KeepsLosses(4), *callbacks]).run(progress)
    return first_step, saver.state.weights_sha256(), progress.callback_states["losses"].tolist()


def test_a_call_ends_wherever_anything_is_due(tmp_path):
    steps = set()

    class Watches(Callback):
        def after_steps(self, progress, block):
            steps.add(progress.step)

    train(tmp_path, Watches())
    assert steps >= {4, 6, 7, 8, 12, 14, 16, 18, 20, 21, 24, 25}
    assert len(steps) < 25


@pytest.mark.slow
def test_a_model_and_arrays_are_trained_killed_and_resumed_with_a_callbacks_state(tmp_path):
    assert subprocess.run([sys.executable, __file__, tmp_path], check=False).returncode == -signal.SIGKILL
    first_step, *resumed = train(tmp_path)
    assert first_step in (6, 12)
    assert resumed == list(train(tmp_path / "uninterrupted")[1:])
    assert len(resumed[1]) == 7


if __name__ == "__main__":

    class Kills(Periodic):
        def on_due(self, progress, logs):
            os.kill(os.getpid(), signal.SIGKILL)

    with use_device(DeviceSettings()):
        train(Path(sys.argv[1]), Kills(17))


def test_a_large_model_keeps_no_best_in_memory(tmp_path, monkeypatch):
    class Improves(Periodic):
        def on_due(self, progress, logs):
            progress.best_step = progress.step

    monkeypatch.setattr(state_module, "LARGE_BYTES", 0)
    monkeypatch.setattr(Checkpoints, "hold_best", None)
    train(tmp_path, Improves(10))
    assert Checkpoints(tmp_path, keep=2).path(20).exists()
