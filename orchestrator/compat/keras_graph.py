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
    """The input of the Keras softmax or sigmoid that gave `output`. None if none did."""
    return getattr(output, "_keras_logits", None) if features.ATTACHED_LOGITS.is_usable() else None


def compile_arguments(model: keras.Layer) -> dict[str, Any]:
    """The objects that Keras's `compile` was given, by argument. Empty if it was not called."""
    if not getattr(model, "compiled", False):
        return {}
    features.COMPILED_MODELS.require()
    return dict(model._compile_config.config)


def forget_compiled_metrics(model: keras.Model) -> None:
    """A second `compile` without metrics would keep those of the first."""
    features.COMPILED_MODELS.require()
    model._compile_metrics = None
