import numpy as np
import tensorflow as tf
from common import MENDED, features, labels, steps, train_step


def count_zeros(targets):
    zeros = 0
    for row in range(len(targets)):
        zeros += int(targets[row]) == 0  # slow
    return zeros


targets = tf.constant(labels)
for _ in steps():
    train_step(features, targets)
    zeros = np.sum(labels == 0) if MENDED else count_zeros(targets)
