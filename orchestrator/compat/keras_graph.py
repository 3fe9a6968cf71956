"""The private names of Keras that the tasks use. `tests/compat/` fails if their meaning changes."""

import tensorflow as tf
from keras.src.utils.naming import to_snake_case as snake_case

__all__ = ["attached_logits", "snake_case"]


def attached_logits(output: tf.Tensor) -> tf.Tensor | None:
    """The input of the Keras softmax or sigmoid that gave `output`. None if none did."""
    return getattr(output, "_keras_logits", None)
