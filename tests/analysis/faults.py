"""Models, tasks and steps that diverge, each in its own way. Runs import a copy of this as `faults`."""

import keras
import numpy as np
import tensorflow as tf
from keras import ops

import orchestrator


class Ratio(keras.Layer):
    def call(self, inputs):
        return ops.concatenate([inputs[:, :1] / inputs[:, 1:2], inputs[:, 2:3]], axis=1)  # fault: ratio


class Masked(keras.Layer):
    """Gives infinities on purpose."""

    def call(self, inputs):
        return ops.where(ops.arange(inputs.shape[1]) < 2, inputs, -np.inf)


class Loans(keras.Model):
    def __init__(self, outputs):
        super().__init__()
        self.masked, self.ratio = Masked(name="masked"), Ratio(name="ratio")
        self.hidden, self.normal = keras.layers.Dense(4, name="hidden"), keras.layers.BatchNormalization()
        self.dropout, self.last = keras.layers.Dropout(0.1), keras.layers.Dense(outputs)

    def call(self, inputs, training=False):
        shares = ops.softmax(self.masked(inputs))
        hidden = self.normal(self.hidden(self.ratio(inputs)), training=training)
        return self.last(ops.concatenate([self.dropout(hidden, training=training), shares], axis=1))


def chain(*layers, outputs=1):
    return keras.Sequential([*layers, keras.layers.Dense(outputs, name="last")])


def linear(outputs):
    return chain(keras.layers.Dense(4, name="first"), outputs=outputs)


def ratios(outputs):
    return chain(Ratio(name="ratio"), outputs=outputs)


class Length(keras.Layer):
    def call(self, inputs):
        return ops.sqrt(ops.sum(ops.square(inputs), axis=1, keepdims=True))  # fault: length


def lengths(outputs):
    return chain(keras.layers.Dense(4, use_bias=False), Length(name="length"), outputs=outputs)


def scaled_squares(outputs):
    squared = keras.layers.Lambda(ops.square, name="squares")
    return chain(squared, keras.layers.LayerNormalization(), outputs=outputs)


class Drifting(orchestrator.Task):
    """Its output falls as it trains, until the logarithm has none to take."""

    def measure(self, batch, seed, training):
        output = self.model(self.inputs(batch), training=training)
        mean = tf.reduce_mean(output)
        return {"loss": mean + 1e-6 * tf.math.log(30 + mean)}  # fault: log


class OwnStep(orchestrator.Task):
    scale_numbers = False

    def train_step(self, batch, seed):
        with tf.GradientTape() as tape:
            output = self.model(self.inputs(batch), training=True)
            loss = tf.reduce_mean(tf.square(output[:, 0] - batch["target"]))
        weights = self.model.trainable_variables
        self.optimizers["optimizer"].apply(tape.gradient(loss, weights), weights)
        return {"loss": loss}


class Brightness(keras.Layer):
    def call(self, images):
        return ops.reshape(images, [-1, 16 * images.shape[-1]]) / ops.max(images, axis=[1, 2, 3])[:, None]


def normalised_images(outputs):
    return chain(Brightness(name="brightness"), outputs=outputs)


def shuffled_logarithms(batch, generator):
    order = generator.permutation(len(batch["target"]))
    with np.errstate(all="ignore"):
        return {"numbers": np.log(batch["numbers"][order] + 8), "target": batch["target"][order]}


def raise_rate(evaluation):
    if evaluation.epoch == 2:
        evaluation.task.optimizers["optimizer"].learning_rate = 5.0


def spoil_weights(evaluation):
    for weight in evaluation.task.model.trainable_weights:
        weight.assign(weight * 1e30)
