"""Logits from a model's output, also when the model ends in softmax or sigmoid."""

import numpy as np
import tensorflow as tf

KEEP_VALUES = ("Identity", "Cast", "Reshape", "Squeeze", "StridedSlice")


def sums_to_one(output: tf.Tensor) -> bool:
    """Whether an eager output is a distribution over its last axis."""
    values = np.asarray(output, dtype=np.float32)
    return bool(values.shape[-1] > 1 and values.min() >= 0 and np.allclose(values.sum(-1), 1, atol=1e-2))


def logits_of(output: tf.Tensor, is_distribution: bool) -> tf.Tensor:
    """Undo a last activation: exactly where the graph shows it, else by the logarithm of a distribution."""
    before, passed = getattr(output, "_keras_logits", None), set()
    if before is None and tf.is_symbolic_tensor(output):
        op = output.op
        while op.type in KEEP_VALUES:
            passed.add(op.type)
            op = op.inputs[0].op
        if op.type in ("Softmax", "Sigmoid"):
            before = op.inputs[0]
    output = tf.cast(output, tf.float32)
    if before is not None and "StridedSlice" not in passed:
        before = tf.cast(before, tf.float32)
        is_reshaped = passed & {"Reshape", "Squeeze"}
        return tf.ensure_shape(tf.reshape(before, tf.shape(output)), output.shape) if is_reshaped else before
    if is_distribution:
        return _log(output)
    return output if before is None else log_odds(output)  # one class's probability


def two_columns(logits: tf.Tensor, classes: int) -> tf.Tensor:
    """A logit for each class, also where one unit stands for two classes."""
    if logits.shape[1:] == (classes,):
        return logits
    return tf.pad(tf.reshape(logits, [-1, 1]), [[0, 0], [1, 0]])


def log_odds(probabilities: tf.Tensor) -> tf.Tensor:
    """The inverse of the sigmoid, kept finite."""
    return _log(probabilities) - _log(1 - probabilities)


def _log(probabilities: tf.Tensor) -> tf.Tensor:
    return tf.math.log(tf.maximum(probabilities, 1e-30))
