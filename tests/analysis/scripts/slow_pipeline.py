import tensorflow as tf
from common import MENDED, features, labels, steps, train_step


def rescale(x, y):
    return x / tf.linalg.svd(tf.random.uniform((400, 400)))[0][0], y


data = tf.data.Dataset.from_tensors((features, labels)).map(rescale)
batches = iter((data.cache() if MENDED else data).repeat())
for _ in steps():
    x, y = next(batches)  # slow
    train_step(x, y)
