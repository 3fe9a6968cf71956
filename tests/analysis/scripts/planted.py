"""Slow pieces of user code for real runs of 20 steps and 2 evaluations. Each wastes about two seconds."""

import time

import keras
import numpy as np
import tensorflow as tf


def for_a_while(seconds):
    end = time.monotonic() + seconds
    return iter(lambda: time.monotonic() > end, True)


def one_hot_batch(batch, generator):
    targets = batch["target"].tolist()
    for _ in for_a_while(0.1):
        rows = [[1 if target == k else 0 for k in range(5000)] for target in targets]  # slow
    return batch | {"target": np.array([row.index(1) for row in rows], "int32")}


def mended_batch(batch, generator):
    return batch | {"image": np.roll(batch["image"], generator.integers(-1, 2), axis=2)}


class SlowDisk:
    def __len__(self):
        return 320

    def __getitem__(self, index):
        time.sleep(0.004)  # slow
        return np.full(4, index % 2, "float32"), index % 2


def slow_hook(evaluation):
    for _ in for_a_while(1):
        evaluation.log("sum", sum([number * number for number in range(100_000)]))  # slow


def eager_hook(evaluation):
    for _ in for_a_while(1.5):
        evaluation.task.model(tf.zeros((1, 8, 8, 1), tf.uint8))  # slow


def wait_and_return(x):
    time.sleep(0.1)  # slow
    return x


class CallsPython(keras.Model):
    def __init__(self, outputs):
        super().__init__()
        self.dense = keras.layers.Dense(outputs)

    def call(self, image):
        x = tf.reshape(tf.cast(image, tf.float32) / 255, (-1, 64))
        return self.dense(tf.ensure_shape(tf.numpy_function(wait_and_return, [x], tf.float32), x.shape))
