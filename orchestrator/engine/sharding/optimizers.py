"""Make an optimizer update mirrored variables as it would on one device."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from orchestrator.compat.keras import expect_summed_gradients, expects_summed_gradients


def for_replicas(optimizer: keras.Optimizer) -> keras.Optimizer:
    """Make `optimizer` sum the replicas' gradients before it does anything else with them.

    Keras sums last. By then each replica has clipped its own share of the gradient, and loss scaling has
    looked for an overflow on the first replica alone.

    Args:
        optimizer: Made in the scope of a strategy with several replicas. It may be a `LossScaleOptimizer`,
            also around an optimizer that this function has already changed.

    Returns:
        The same optimizer, changed in place. Its class and its variables stay as they were.
    """
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        inner = optimizer.inner_optimizer
        if expects_summed_gradients(inner):
            vars(inner).pop("apply", None)  # only the outermost optimizer may sum
        expect_summed_gradients(inner)
    expect_summed_gradients(optimizer)

    def apply(grads: Sequence[Any], trainable_variables: Any = None) -> None:
        type(optimizer).apply(optimizer, _summed(grads), trainable_variables)

    optimizer.apply = apply
    return optimizer


def _summed(gradients: Sequence[Any]) -> list[Any]:
    """Sum over the replicas. A variable that has no gradient keeps its None."""
    present = [gradient for gradient in gradients if gradient is not None]
    if not present:
        return list(gradients)
    sums = iter(tf.distribute.get_replica_context().all_reduce("SUM", present))
    return [None if gradient is None else next(sums) for gradient in gradients]
