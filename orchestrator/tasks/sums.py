"""Losses and metrics as a sum and a weight, so that rows, tokens, replicas and micro-batches add up."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from orchestrator.errors import UserError

Tensors = dict[str, tf.Tensor]
Measures = dict[str, Any]  # each a Sum, a scalar mean, or a tensor with one entry for each row
# A tensor under such a name has one entry for its whole batch. Those of a split are added up as they come.
TOTAL_PREFIX = "batch_total/"


class Sum(NamedTuple):
    """A total and its weight, whose mean is `total / weight`."""

    total: tf.Tensor
    weight: tf.Tensor

    @classmethod
    def of(cls, values: tf.Tensor, weights: tf.Tensor | None = None) -> "Sum":
        values = tf.cast(values, tf.float32)
        if weights is None:
            return cls(tf.reduce_sum(values), tf.cast(tf.size(values), tf.float32))
        weights = tf.cast(weights, tf.float32)
        return cls(tf.reduce_sum(values * weights), tf.reduce_sum(weights))


class WholeLoss(Sum):
    """A loss that includes the models' regularisation losses already."""


def row_count(batch: Tensors) -> tf.Tensor:
    return tf.shape(next(iter(batch.values())))[0]


def split_measures(measures: Measures, batch: Tensors) -> tuple[dict[str, Sum], Tensors]:
    """Split a task's results into float32 sums and per-row tensors."""
    if not isinstance(measures, dict) or "loss" not in measures:
        raise UserError(
            'A task\'s measure and train_step must return a dict with a "loss", as in {"loss": loss}.'
        )
    sums = {}
    per_row = {}
    for name, value in measures.items():
        if isinstance(value, Sum):
            sums[name] = type(value)(tf.cast(value.total, tf.float32), tf.cast(value.weight, tf.float32))
        elif name == "loss" or tf.convert_to_tensor(value).shape.rank in (0, None):
            rows = tf.cast(row_count(batch), tf.float32)
            sums[name] = Sum(tf.reduce_mean(tf.cast(value, tf.float32)) * rows, rows)
        else:
            per_row[name] = value
    return sums, per_row


def with_model_losses(sums: dict[str, Sum], models: Iterable[keras.Model]) -> dict[str, Sum]:
    """Add the regularisation losses of the models' last call to the mean loss, as `fit` does."""
    penalties = [tf.reduce_sum(tf.cast(penalty, tf.float32)) for model in models for penalty in model.losses]
    if not penalties or isinstance(sums["loss"], WholeLoss):
        return sums
    total, weight = sums["loss"]
    return sums | {"loss": Sum(total + sum(penalties) * weight, weight)}
