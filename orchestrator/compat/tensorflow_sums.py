"""Fix the order of TensorFlow's sums of several tensors.

`AddN` starts from whichever input no other operation still needs. When operations run at the same time, that
depends on timing. With two inputs the order cannot matter.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from orchestrator.compat import features
from orchestrator.compat.tensorflow_devices import grappler_options

_MERGES_SUMS = "arithmetic_optimization"
_users_options: dict[str, bool] = {}


def order_sums(is_ordered: bool) -> None:
    """Applies to `tf.add_n` and to gradients, in the whole process."""
    if not features.ORDERED_SUMS.is_usable():
        return
    from tensorflow.python.ops import gen_math_ops

    stock_add_n = _stock_add_n()
    was_ordered = gen_math_ops.add_n is _add_in_pairs
    merges = grappler_options().get(_MERGES_SUMS, True)
    gen_math_ops.add_n = _add_in_pairs if is_ordered else stock_add_n
    if is_ordered and not was_ordered:
        _users_options[_MERGES_SUMS] = merges
    if is_ordered and merges:  # Grappler would make one AddN of the pairs again
        tf.config.optimizer.set_experimental_options({_MERGES_SUMS: False})
    elif was_ordered and not is_ordered:
        tf.config.optimizer.set_experimental_options(_users_options)


@functools.cache
def _stock_add_n() -> Callable:
    """Return TensorFlow's own function. The first call comes before it is replaced."""
    from tensorflow.python.ops import gen_math_ops

    return gen_math_ops.add_n


def _add_in_pairs(inputs: Sequence[Any], name: str | None = None) -> Any:
    add_n = _stock_add_n()
    if len(inputs) <= 2 or tf.executing_eagerly():
        return add_n(inputs, name)
    return functools.reduce(lambda total, term: add_n([total, term], name), inputs)
