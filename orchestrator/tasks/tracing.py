"""Trace a function that may call the user's code."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf


def traced(function: Callable, *specs: Any) -> Any:
    """A concrete function. AutoGraph takes seconds to rewrite all that a step calls, so it is used only when
    the code turns out to branch or loop on a tensor."""
    try:
        return tf.function(function, autograph=False).get_concrete_function(*specs)
    except (tf.errors.OperatorNotAllowedInGraphError, TypeError):
        pass
    return tf.function(function).get_concrete_function(*specs)
