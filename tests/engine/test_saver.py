"""Checkpoints of a training that has no loop of ours."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from orchestrator.engine.progress import Progress
from orchestrator.engine.state import Saver, TrainingState
from orchestrator.store.checkpoints.folder import Checkpoints


class Draws:
    def __init__(self):
        self.generator = np.random.RandomState(1)

    def state(self):
        return list(self.generator.get_state())

    def restore(self, state):
        self.generator.set_state(tuple(state))


def train_by_hand(folder, until):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input([3]), keras.layers.Dropout(0.3), keras.layers.Dense(1)])
    optimizer = keras.optimizers.Adam(0.1)
    optimizer.build(model.trainable_variables)
    draws = Draws()
    state = TrainingState({"model": model}, {"adam": optimizer})
    saver = Saver(state, Checkpoints(folder, keep=1), parts={"draws": draws})
    progress = saver.restore() or Progress()
    first_step = progress.step
    while progress.step < until:
        with tf.GradientTape() as tape:
            loss = tf.square(model(draws.generator.normal(size=(4, 3)), training=True) - 1)
        optimizer.apply(tape.gradient(loss, model.trainable_variables))
        progress.step += 1
    saver.save(progress)
    saver.checkpoints.wait()
    return first_step, state.weights_sha256()


def test_a_loop_of_ones_own_resumes_with_its_variables_and_its_named_parts(tmp_path):
    _, whole = train_by_hand(tmp_path / "whole", until=4)
    train_by_hand(tmp_path / "halves", until=2)

    assert train_by_hand(tmp_path / "halves", until=4) == (2, whole)


def test_two_parts_cannot_share_a_name(tmp_path):
    saver = Saver(TrainingState({}, {}), Checkpoints(tmp_path, keep=1), parts={"draws": Draws()})

    with pytest.raises(ValueError, match="named draws"):
        saver.add("draws", Draws(), Progress())
