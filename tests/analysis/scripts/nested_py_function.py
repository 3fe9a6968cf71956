import time

import tensorflow as tf
from common import MENDED, features, labels, steps, update


@tf.function
def train_step(x, y):
    def look_up(values):
        time.sleep(0.15)  # slow
        return values

    return update(x if MENDED else tf.ensure_shape(tf.py_function(look_up, [x], tf.float32), x.shape), y)


for _ in steps():
    train_step(features, labels)
