"""A config's own model may branch and loop under XLA."""

from pathlib import Path

import pytest

import orchestrator
from tests.runs import SMALL, curve, run_info

MODEL = """
import keras
import tensorflow as tf


class Winding(keras.Model):
    def __init__(self, outputs):
        super().__init__()
        self.rows = keras.layers.SimpleRNN(4)
        self.head = keras.layers.Dense(outputs)

    def call(self, inputs):
        x = self.rows(tf.reshape(inputs, [-1, 8, 8]))
        x = tf.cond(tf.reduce_sum(x) > 0, lambda: tf.sin(x) * x, lambda: x)
        return self.head(x)
"""


@pytest.mark.slow
def test_a_model_with_a_loop_and_a_branch_gives_the_same_loss_with_and_without_xla(workdir):
    Path("winding.py").write_text(MODEL)
    config = [*SMALL, "model._target_=winding.Winding", "trainer.epochs=1"]

    plain = orchestrator.train([*config, "trainer.jit=false"])
    compiled = orchestrator.train([*config, "trainer.jit=true", "resume=never"])

    assert run_info(compiled.id).tags["jit"] == "true"
    assert dict(curve(compiled.id, "val/loss")) == pytest.approx(dict(curve(plain.id, "val/loss")), rel=1e-4)
