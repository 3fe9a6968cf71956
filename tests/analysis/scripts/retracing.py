import tensorflow as tf
from common import MENDED, features, labels, steps, update


@tf.function
def train_step(x, y, noise):
    return update(x + noise, y)


for step in steps():
    noise = 1 / (step + 1)
    train_step(features, labels, tf.constant(noise) if MENDED else noise)  # slow
