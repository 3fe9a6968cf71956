import numpy as np
import tensorflow as tf
from common import CLASSES, MENDED, features, labels, model, optimizer, steps


def encode(targets):
    rows = [[1 if target == k else 0 for k in range(CLASSES)] for target in targets]  # slow
    return np.array(rows[: len(labels)], "float32")


def train_step(x, y):
    with tf.GradientTape() as tape:
        targets = tf.one_hot(y, CLASSES) if MENDED else encode(y.tolist() * 128)
        loss = tf.nn.softmax_cross_entropy_with_logits(targets, model(x))
    optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)


step = tf.function(train_step) if MENDED else train_step
for _ in steps():
    step(features, labels)
