import tensorflow as tf
from common import MENDED, features, labels, model, optimizer, steps


def train_step(x, y):
    with tf.GradientTape() as tape:
        loss = tf.nn.sparse_softmax_cross_entropy_with_logits(y, model(x))
    optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)  # slow


step = tf.function(train_step) if MENDED else train_step
for _ in steps():
    step(features[:8], labels[:8])
