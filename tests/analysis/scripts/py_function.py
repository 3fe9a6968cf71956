import numpy as np
import tensorflow as tf
from common import MENDED, features, labels, steps, update


def rescale(x):
    rows = x.numpy().tolist() * 32
    rows = [[value**0.5 * value**0.5 / 2 for value in row] for row in rows]  # slow
    return np.array(rows[: len(x)], "float32")


@tf.function
def train_step(x, y):
    x = x / 2 if MENDED else tf.ensure_shape(tf.py_function(rescale, [x], tf.float32), x.shape)
    return update(x, y)


for _ in steps():
    train_step(features, labels)
