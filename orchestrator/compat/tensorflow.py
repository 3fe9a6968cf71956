"""TensorFlow's private names. `tests/compat/` fails if their meaning changes."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.distribute.distribute_utils import value_container


def mirrored_variable_of(variable: Any) -> Any:
    """The mirrored variable that a replica's copy belongs to. Any other variable comes back as it is."""
    return value_container(variable)


def call_with_captures(function: Any, arguments: Any, captures: Sequence[tf.Tensor]) -> Any:
    """Call a concrete function on other variables than those that it was traced with."""
    return function._call_flat(tf.nest.flatten(arguments), captures)
