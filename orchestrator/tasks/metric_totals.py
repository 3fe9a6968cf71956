"""Score Keras's metrics batch by batch, where a whole split's outputs would not fit in memory.

The variables of Keras's own metrics are sums over the rows, so those of a split are the sums of its batches'.
"""

from collections.abc import Callable

import keras
import tensorflow as tf

from orchestrator.tasks.losses import is_from_keras, settings_of
from orchestrator.tasks.sums import TOTAL_PREFIX, Sum, Tensors

# Up to this many outputs for each row are gathered, and a metric sees the whole split in one call.
MOST_GATHERED_OUTPUTS = 100


def is_scored_by_batch(metric: Callable, outputs: int) -> bool:
    """Whether a metric over this many outputs for each row is scored from its batches' totals."""
    if outputs <= MOST_GATHERED_OUTPUTS or not is_from_keras(metric):
        return False
    compares_rows = settings_of(metric).get("axis") in (0, -2)
    return not compares_rows


def batch_totals(name: str, metric: Callable, true: tf.Tensor, predicted: tf.Tensor) -> Tensors:
    """Return what one batch adds to the metric, as entries for the result of a task's `measure`."""
    if isinstance(metric, keras.Metric):
        metric.reset_state()
        metric.update_state(true, predicted)
        totals = [tf.convert_to_tensor(variable) for variable in metric.variables]
    else:
        totals = list(Sum.of(metric(true, predicted)))
    return {_key(name, place): total[None] for place, total in enumerate(totals)}


def value_from_totals(name: str, metric: Callable, rows: Tensors) -> tf.Tensor:
    """Return the metric over a whole split. One with a value for each class gives their mean."""

    def total(place: int) -> tf.Tensor:
        return tf.reduce_sum(rows[_key(name, place)], axis=0)

    if not isinstance(metric, keras.Metric):
        return total(0) / total(1)
    for place, variable in enumerate(metric.variables):
        variable.assign(total(place))
    return tf.reduce_mean(tf.cast(metric.result(), tf.float32))


def _key(name: str, place: int) -> str:
    return f"{TOTAL_PREFIX}{name}/{place}"
