"""Models whose steps branch, loop, or have sizes that depend on the batch."""

import json

import keras
import numpy as np
import tensorflow as tf
from keras import layers

X = np.random.default_rng(3).normal(size=(21, 4, 3)).astype("float32")
X[::2, 3] = 0  # masked
Y = X.sum(axis=(1, 2))[:, None]


class WithKernel(layers.Layer):
    def build(self, shape):
        self.kernel = self.add_weight((shape[-1], shape[-1]))

    def compute_output_shape(self, shape):
        return shape


class Branches(WithKernel):
    def call(self, x):
        x = self.either(x)
        choice = tf.cast(tf.reduce_sum(x) > 0, tf.int32)
        x = tf.switch_case(choice, [lambda: tf.sin(x @ self.kernel), lambda: x * x])
        return x + tf.reduce_mean(tf.slice(x, [0, choice, 0], [-1, 1, -1]))

    @tf.function
    def either(self, x):
        if x[0, 0, 0] > 0:
            x = tf.tanh(x @ self.kernel)
        return x


class Loops(WithKernel):
    def call(self, x):
        _, x = tf.while_loop(
            lambda turn, _: turn < 2,
            lambda turn, x: (turn + 1, tf.tanh(x @ self.kernel)),
            (0, x),
            maximum_iterations=2,
        )
        return tf.map_fn(lambda row: tf.sin(row @ self.kernel), x)


class SizeFromBatch(layers.Layer):
    """XLA compiles this again for each count, and cannot compile a loop over such steps."""

    def call(self, x):
        count = 1 + tf.cast(x[0, 0, 0] > 0, tf.int32)
        return x * tf.reduce_sum(tf.eye(count))


class RowLogs(keras.Sequential):
    def train_step(self, data):
        with tf.GradientTape() as tape:
            errors = self(data[0]) - data[1]
            loss = tf.square(errors[:, 0])
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"loss": loss, "errors": {"each": errors, "largest": tf.reduce_max(errors)}}


def recurrent():
    both_ways = layers.Bidirectional(layers.GRU(2, use_cudnn=False, return_sequences=True))
    return [layers.Masking(), both_ways, layers.LSTM(2, use_cudnn=False)]


MODELS = {
    "logs": list,
    "branches": lambda: [Branches()],
    "loops": lambda: [Loops(), layers.SimpleRNN(2)],
    "sizes": lambda: [SizeFromBatch()],
    "recurrent": recurrent,
}


def build(name):
    keras.utils.set_random_seed(5)
    kind = RowLogs if name == "logs" else keras.Sequential
    model = kind([keras.Input(X.shape[1:]), *MODELS[name](), layers.Flatten(), layers.Dense(1)])
    steps_per_execution = 2 if name == "loops" else 1
    model.compile(
        keras.optimizers.SGD(0.01), "mse", jit_compile=True, steps_per_execution=steps_per_execution
    )
    return model


if __name__ == "__main__":
    keras.utils.set_random_seed(5)
    body = [Branches(), layers.Dropout(0.2), layers.SimpleRNN(2), layers.Dense(1)]
    model = keras.Sequential([keras.Input(X.shape[1:]), *body])
    model.compile("adam", "mse", jit_compile=True)
    model.fit(X, Y, batch_size=7, epochs=3, shuffle=False, verbose=0)
    print("RESULT", json.dumps([weights.tolist() for weights in model.get_weights()]))
