"""A subclass of a built-in model is judged by its graph, since it may compute something else."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from orchestrator.models.mlp import Chain
from orchestrator.models.table_ensemble import TableEnsemble
from orchestrator.tasks.model_graph import ending_of, is_plain

ROWS = tf.constant(np.random.default_rng(0).normal(size=(8, 3)), tf.float32)


class SmallEnsemble(TableEnsemble):
    def __init__(self):
        super().__init__(1, (3,), [], members=2, hidden=(4,), bins=2)


class Squashed(SmallEnsemble):
    def call(self, inputs, training=False):
        return keras.ops.sigmoid(super().call(inputs, training))


class OneLayer(Chain):
    def __init__(self, activation):
        super().__init__([keras.layers.Dense(1, activation)], name="one_layer")


def ending(model):
    model(ROWS)
    return ending_of(model, ROWS)


def test_a_subclass_with_its_own_call_is_judged_by_its_graph():
    model = Squashed()
    assert ending(model).is_probability
    assert not is_plain(model)


@pytest.mark.parametrize("activation", ["sigmoid", "elu", "gelu"])
def test_a_subclass_that_brings_an_activation_does_not_pass_for_linear(activation):
    assert not ending(OneLayer(activation)).is_linear
