"""What the scripts share: a small model, its data, and a loop that lasts a given time on any machine.

Each script is slow in one way, and takes `mended` as its first argument to be healthy. The line that a
diagnosis should name ends in `# slow`.
"""

import sys
import time

import keras
import numpy as np
import tensorflow as tf

MENDED = sys.argv[1:2] == ["mended"]
SECONDS = 3.0
FEWEST_STEPS = 10
CLASSES = 500

random = np.random.default_rng(0)
features = random.random((64, 256), dtype="float32")
labels = random.integers(CLASSES, size=64)
model = keras.Sequential(
    [keras.Input((256,)), keras.layers.Dense(128, activation="relu"), keras.layers.Dense(CLASSES)]
)
optimizer = keras.optimizers.Adam()
optimizer.build(model.trainable_variables)


def steps():
    """Step numbers, for SECONDS after the first step, which compiles."""
    yield 0
    end, step = time.monotonic() + SECONDS, 1
    while time.monotonic() < end or step < FEWEST_STEPS:
        yield step
        step += 1


def update(x, y):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, model(x)))
    optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
    return loss


train_step = tf.function(update)


class StopInTime(keras.callbacks.Callback):
    def on_train_begin(self, logs=None):
        self.steps = steps()

    def on_train_batch_begin(self, batch, logs=None):
        self.model.stop_training = next(self.steps, None) is None


def fit(data, **options):
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer, loss, jit_compile=False, **options)
    model.fit(data, callbacks=[StopInTime()], shuffle=False, verbose=0)  # slow
