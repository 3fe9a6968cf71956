"""Fix the order of TensorFlow's sums of several tensors.

`AddN` starts from whichever input no other operation still needs. When operations run at the same time, that
depends on timing. With two inputs the order cannot matter.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from orchestrator.compat import features
from orchestrator.compat.patches import Patches
from orchestrator.compat.tensorflow_devices import grappler_options

_MERGES_SUMS = "arithmetic_optimization"
_patches: Patches | None = None  # while the sums are ordered


def order_sums(is_ordered: bool) -> None:
    """Turn the fixed order on or off for `tf.add_n` and for gradients, in the whole process."""
    global _patches
    if _patches and not is_ordered:
        _patches.close()
        _patches = None
    if not (features.ORDERED_SUMS.is_usable() and is_ordered):
        return
    from tensorflow.python.ops import gen_math_ops

    set_options = tf.config.optimizer.set_experimental_options
    merges = grappler_options().get(_MERGES_SUMS, True)
    if not _patches:
        _patches = Patches()
        _patches.intercept(gen_math_ops, "add_n", _add_in_pairs)
        _patches.callback(set_options, {_MERGES_SUMS: merges})
    if merges:  # Grappler would make one AddN of the pairs again
        set_options({_MERGES_SUMS: False})


def _add_in_pairs(add_n: Callable, inputs: Sequence[Any], name: str | None = None) -> Any:
    if len(inputs) <= 2 or tf.executing_eagerly():
        return add_n(inputs, name)
    return functools.reduce(lambda total, term: add_n([total, term], name), inputs)
