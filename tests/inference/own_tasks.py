import keras
import numpy as np
import tensorflow as tf

import orchestrator


def sequences():
    steps = np.random.default_rng(0).choice([10, 20, 30], (40, 5))
    return steps, (steps[:, 0] == 10).astype(int)


class Unusual(keras.Model):
    """A look-up table, a captured tensor, a loop and normalisation."""

    def __init__(self, outputs):
        super().__init__()
        self.lookup = keras.layers.IntegerLookup(vocabulary=[10, 20, 30])
        self.scale = tf.constant(np.linspace(1, 2, 200, dtype=np.float32).reshape(5, 40))
        self.embedding = keras.layers.Embedding(4, 40)
        self.recurrent = keras.layers.LSTM(4)
        self.norm = keras.layers.BatchNormalization(momentum=0.5)
        self.head = keras.layers.Dense(outputs)

    def call(self, steps):
        return self.head(self.norm(self.recurrent(self.embedding(self.lookup(steps)) * self.scale)))


class Fitting(orchestrator.Task):
    def measure(self, batch, seed, training):
        logits = self.model(self.inputs(batch), training=training)
        return {"loss": tf.nn.sparse_softmax_cross_entropy_with_logits(batch["target"], logits)}


class AbsoluteError(orchestrator.Task):
    def measure(self, batch, seed, training):
        return {"loss": tf.abs(self.model(self.inputs(batch), training=training)[:, 0] - batch["target"])}


class Counting(Fitting):
    predict_options = {"factor": 2.0}  # noqa: RUF012

    def build(self, setup):
        super().build(setup)
        self.steps = tf.Variable(0.0)

    def train_step(self, batch, seed):
        self.steps.assign_add(1)
        return super().train_step(batch, seed)

    def predict(self, batch, factor):
        ones = tf.ones_like(batch["image"][:, 0, 0, 0], tf.float32)
        if factor < 0:
            ones = ones * 0
        return {"steps": ones * self.steps * factor, "more": {"word": tf.fill(tf.shape(ones), "안녕")}}


class ScoresInPython(Fitting):
    def scores(self, means, rows):
        return {"loss": tf.numpy_function(lambda loss: loss, [means["loss"]], tf.float32)}


class CannotPredict(Fitting):
    def predict(self, batch):
        return {"output": batch["no such key"]}


class Unconvertible(Fitting):
    def predict(self, batch):
        return {"output": tf.linalg.svd(self.model(self.inputs(batch))[..., None], compute_uv=False)}


class Sampling(Fitting):
    def predict(self, batch):
        logits = self.model(self.inputs(batch))
        return {"output": logits + tf.random.normal(tf.shape(logits))}
