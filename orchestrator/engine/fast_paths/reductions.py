"""The gradients of a sum and a mean, for tensors whose shape is only partly known.

TensorFlow's own work out a sum's shape on the GPU and fetch it back, and send it each mean's divisor.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf


def sum_gradient(original: Callable, operation: Any, upstream: Any) -> Any:
    axes = _known_axes(operation)
    if axes is None:
        return original(operation, upstream)
    return _spread(operation, upstream, axes), None


def mean_gradient(original: Callable, operation: Any, upstream: Any) -> Any:
    axes = _known_axes(operation)
    if axes is None:
        return original(operation, upstream)
    values = operation.inputs[0]
    sizes = [values.shape[axis] or tf.shape(values)[axis] for axis in axes]
    return _spread(operation, upstream, axes) / tf.cast(math.prod(sizes), values.dtype), None


def _known_axes(operation: Any) -> list[int] | None:
    """Return the reduced axes in rising order, or None where TensorFlow's gradient is to be used."""
    values, axes = operation.inputs
    known = tf.get_static_value(axes)
    if known is None or not values.shape.rank or values.shape.is_fully_defined():
        return None
    return sorted({int(axis) % values.shape.rank for axis in np.ravel(known)})


def _spread(operation: Any, upstream: Any, axes: list[int]) -> tf.Tensor:
    values = operation.inputs[0]
    spread = tf.convert_to_tensor(upstream)
    if not operation.get_attr("keep_dims"):
        for axis in axes:
            spread = tf.expand_dims(spread, axis)
    return tf.broadcast_to(spread, tf.shape(values))
