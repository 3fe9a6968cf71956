"""The private names of Keras that the tasks use. `tests/compat/` fails if their meaning changes."""

import re
from typing import Any

import keras
import tensorflow as tf

from orchestrator.compat import features

_WORD_BOUNDARY = re.compile("(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])")


def snake_case(name: str) -> str:
    """Return the name that Keras gives to an object of this class."""
    return _WORD_BOUNDARY.sub("_", re.sub(r"\W", "", name)).lower()


def attached_logits(output: tf.Tensor) -> tf.Tensor | None:
    """Return the input of the Keras softmax or sigmoid that gave `output`, or None if none did."""
    if not features.ATTACHED_LOGITS.is_usable():
        return None
    return getattr(output, "_keras_logits", None)


def compile_arguments(model: keras.Layer) -> dict[str, Any]:
    """Return the objects that Keras's `compile` was given, by argument, if it was called."""
    if not getattr(model, "compiled", False):
        return {}
    features.COMPILED_MODELS.require()
    return dict(model._compile_config.config)


def forget_compiled_metrics(model: keras.Model) -> None:
    """Drop the metrics of the first `compile`, which a second one without metrics would keep."""
    features.COMPILED_MODELS.require()
    model._compile_metrics = None
