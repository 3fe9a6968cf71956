"""A user's own code, which the tests copy into their working folder."""

import keras
import numpy as np
import tensorflow as tf

import orchestrator


class Net(keras.Model):
    """Subclassed, with no build and no get_config."""

    def __init__(self, outputs, width=16, last=None):
        super().__init__()
        self.body = keras.layers.Dense(width, "relu")
        self.norm = keras.layers.BatchNormalization(momentum=0.8)
        self.dropout = keras.layers.Dropout(0.2)
        self.head = keras.layers.Dense(outputs, last)

    def call(self, images, training=False):
        values = self.norm(self.body(keras.ops.reshape(images, (-1, 64))), training=training)
        return self.head(self.dropout(values, training=training))


class Branching(orchestrator.Task):
    def measure(self, batch, seed, training):
        loss = tf.reduce_mean(self.model(self.inputs(batch)) ** 2)
        if loss > 0:
            loss = tf.sqrt(loss)
        return {"loss": loss}


class CallsPython(Net):
    def call(self, images, training=False):
        return super().call(
            tf.ensure_shape(tf.numpy_function(np.copy, [images], tf.float32), images.shape), training
        )


class TwoPlayers(orchestrator.Task):
    """Two optimizers, models that are built only by the step, and state outside any model."""

    def build(self, setup):
        self.models = {"forger": Net(64), "judge": Net(1)}
        self.optimizers = {
            "forger": setup.make_optimizer(),
            "judge": setup.make_optimizer(learning_rate=1e-4),
        }
        self.trust = tf.Variable(0.0)

    def train_step(self, batch, seed):
        real = self.inputs(batch)
        forger, judge = self.models.values()
        with tf.GradientTape(persistent=True) as tape:
            noise = tf.random.stateless_normal(tf.shape(real), seed) + self.trust
            fooled = tf.reduce_mean(tf.nn.softplus(judge(forger(noise, training=True), training=True)))
            losses = {
                "forger": -fooled,
                "judge": fooled + tf.reduce_mean(tf.nn.softplus(-judge(real, training=True))),
            }
        for name, model in self.models.items():
            self.optimizers[name].apply(
                tape.gradient(losses[name], model.trainable_variables), model.trainable_variables
            )
        self.trust.assign(0.9 * self.trust + 0.1 * fooled)
        return {"loss": losses["judge"], "forger_loss": losses["forger"]}


class CountsRows(orchestrator.Task):
    def measure(self, batch, seed, training):
        return {"loss": tf.reduce_mean(self.model(self.inputs(batch)) ** 2), "label": batch["target"]}

    def scores(self, means, rows):
        return means | {"rows": tf.size(rows["label"])}


def shake(batch, generator):
    return batch | {"image": batch["image"] + generator.normal(0, 20, batch["image"].shape)}


def count_and_stop(evaluation):
    evaluation.state["calls"] = evaluation.state.get("calls", 0) + 1
    evaluation.log("hook/calls@", evaluation.state["calls"])
    evaluation.log_image("pictures", np.eye(8))
    if evaluation.state["calls"] == 5:
        evaluation.stop()


def squared_error(true, output):
    return tf.reduce_sum((tf.one_hot(true, 10) - output) ** 2, axis=1)


class OneUnit(keras.Model):
    def __init__(self, ending="plain"):
        super().__init__()
        self.ending, self.unit = ending, keras.layers.Dense(1, "sigmoid")

    def call(self, values):
        chance = self.unit(values)
        return {"plain": chance, "squeezed": keras.ops.squeeze(chance, -1), "sliced": chance[:, 0]}[
            self.ending
        ]


def binary_loss(true, chance):
    return -true * tf.math.log(chance) - (1 - true) * tf.math.log(1 - chance)


class Sampling(Net):
    def call(self, images, training=False):
        return super().call(self.dropout(images, training=True), training)


def normalising(outputs):
    return keras.Sequential([keras.Input([2]), keras.layers.Normalization(), keras.layers.Dense(outputs)])


class Mistaken(Net):
    def call(self, inputs):
        return inputs.no_such_attribute
