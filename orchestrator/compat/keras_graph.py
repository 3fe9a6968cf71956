"""The private names of Keras that the tasks use. `tests/compat/` fails if their meaning changes."""

from typing import Any

import keras
import tensorflow as tf
from keras.src.utils.naming import to_snake_case as snake_case

__all__ = ["attached_logits", "compile_arguments", "forget_compiled_metrics", "snake_case"]


def attached_logits(output: tf.Tensor) -> tf.Tensor | None:
    """The input of the Keras softmax or sigmoid that gave `output`. None if none did."""
    return getattr(output, "_keras_logits", None)


def compile_arguments(model: keras.Layer) -> dict[str, Any]:
    """The objects that Keras's `compile` was given, by argument. Empty if it was not called."""
    return dict(model._compile_config.config) if getattr(model, "compiled", False) else {}


def forget_compiled_metrics(model: keras.Model) -> None:
    """A second `compile` without metrics would keep those of the first."""
    model._compile_metrics = None
