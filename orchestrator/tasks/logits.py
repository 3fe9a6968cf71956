"""Logits from a model's output, also when the model ends in softmax or sigmoid."""

import numpy as np
import tensorflow as tf


def sums_to_one(output: tf.Tensor) -> bool:
    """Whether an eager output is a distribution over its last axis."""
    values = np.asarray(output, dtype=np.float32)
    return bool(values.shape[-1] > 1 and values.min() >= 0 and np.allclose(values.sum(-1), 1, atol=1e-2))


def logits_of(output: tf.Tensor, is_distribution: bool) -> tf.Tensor:
    """Undo a last activation: exactly where the graph shows it, else by the logarithm of a distribution."""
    before = getattr(output, "_keras_logits", None)
    if before is None and tf.is_symbolic_tensor(output):
        op = output.op
        while op.type in ("Identity", "Cast"):
            op = op.inputs[0].op
        if op.type in ("Softmax", "Sigmoid"):
            before = op.inputs[0]
    if before is not None:
        return tf.cast(before, tf.float32)
    output = tf.cast(output, tf.float32)
    return tf.math.log(tf.maximum(output, 1e-30)) if is_distribution else output
