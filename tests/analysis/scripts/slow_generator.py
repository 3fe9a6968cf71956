import time

import tensorflow as tf
from common import MENDED, features, labels, steps, train_step


def read_batches():
    for _ in steps():
        if not MENDED:
            time.sleep(0.15)  # slow
        yield features, labels


signature = tf.TensorSpec.from_tensor(tf.constant(features)), tf.TensorSpec([None], tf.int64)
for x, y in tf.data.Dataset.from_generator(read_batches, output_signature=signature).prefetch(2):
    train_step(x, y)
