"""Predict an array for each row, as autoencoders and forecasts do."""

import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from orchestrator.data.fields import TARGET
from orchestrator.tasks.base import TaskSetup, has_sample_weights
from orchestrator.tasks.inputs import evenly_spread
from orchestrator.tasks.losses import make_loss, make_metrics, metric_value, row_losses
from orchestrator.tasks.model_graph import ending_of, is_plain
from orchestrator.tasks.one_model import OneModel
from orchestrator.tasks.sums import Measures, Sum, Tensors

_SAMPLE_VALUES = 4_000_000
_SAMPLE_ROWS = 1000
_PICTURED_VALUES = 8  # of each row


class ArrayRegression(OneModel):
    """A task whose loss and metrics compare the model's output with the target as it is, as `fit` does."""

    target_kind = "array"
    main_metric = "loss"
    applies_weights = True

    def __init__(self, loss: Any = None, metrics: Any = None, **common: Any) -> None:
        super().__init__(**common)
        self.loss = make_loss(loss or "mse")
        self.metrics = make_metrics(metrics)

    def build(self, setup: TaskSetup) -> None:
        self.shape = tuple(setup.example[TARGET].shape[1:]) if TARGET in setup.example else ()
        size = math.prod(self.shape)
        output = self.build_model(setup, output_shape=self.shape)
        if not tf.is_tensor(output) or _sides(output.shape[1:]) not in (_sides(self.shape), _sides([size])):
            self.require_shape(output, self.shape, "the target's shape, or as many numbers in a row")
        train = setup.splits["train"]
        rows = evenly_spread(len(train), min(_SAMPLE_ROWS, 1 + _SAMPLE_VALUES // size))
        sample = train.take(rows)[TARGET].astype(np.float64)
        ending = ending_of(self.model, self.inputs(setup.example))
        ending.require_reach(sample.min(), sample.max(), "scale the target in data.source")
        # A built-in model starts near 0, and would take long to reach a target in the thousands.
        self._start: list[keras.Variable] = []
        if is_plain(self.model):
            mean = sample.mean(axis=0)
            scale = (sample - mean).std() or 1
            self._start = [_constant(mean, "target_mean"), _constant(scale, "target_scale")]

    def measure(self, batch: Tensors, seed: tf.Tensor, training: bool) -> Measures:
        predicted = self._predicted(batch, training)
        true = tf.cast(batch[TARGET], tf.float32)
        if not self.shape:  # a loss averages over the last axis, which must not be the rows
            predicted = predicted[:, None]
            true = true[:, None]
        size = math.prod(self.shape)
        pictured = np.unique(np.linspace(0, size - 1, _PICTURED_VALUES).astype(np.int32))
        losses = row_losses(self.loss, true, predicted, has_sample_weights(self))
        measures = {
            "loss": Sum.of(self.weighted(losses, batch)),
            "mae": Sum.of(tf.abs(predicted - true)),
            "mse": Sum.of(tf.square(predicted - true)),
            "predicted": tf.gather(tf.reshape(predicted, [-1, size]), pictured, axis=1),
            "true": tf.gather(tf.reshape(true, [-1, size]), pictured, axis=1),
        }
        if self.metrics:
            measures |= {"outputs": predicted, "targets": true}
        return measures

    def scores(self, means: Tensors, rows: Tensors) -> Tensors:
        extra = {
            name: metric_value(metric, rows["targets"], rows["outputs"])
            for name, metric in self.metrics.items()
        }
        return means | {"rmse": tf.sqrt(means["mse"])} | extra

    def predict(self, batch: Tensors) -> Tensors:
        return {"value": self._predicted(batch, training=False)}

    def _predicted(self, batch: Tensors, training: bool) -> tf.Tensor:
        output = self._model_output(batch, training)
        # Left alone where it can be: Keras's cross-entropies read the logits that it carries.
        if output.shape[1:] != self.shape or output.dtype != tf.float32:
            output = tf.reshape(tf.cast(output, tf.float32), [-1, *self.shape])
        if not self._start:
            return output
        mean, scale = self._start
        return output * scale + mean


def _constant(value: Any, name: str) -> keras.Variable:
    return keras.Variable(np.float32(value), dtype="float32", trainable=False, autocast=False, name=name)


def _sides(shape: Any) -> list[int]:
    return [side for side in shape if side != 1]
