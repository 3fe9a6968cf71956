"""Predict a number, or several, for each row."""

import math
from typing import Any

import numpy as np
import tensorflow as tf

from orchestrator.data.fields import TARGET
from orchestrator.errors import UserError
from orchestrator.tasks.base import Task, TaskSetup
from orchestrator.tasks.keras_objects import make_loss, make_metrics, metric_value, row_losses
from orchestrator.tasks.sums import Measures, Sum, Tensors
from orchestrator.terminal import count

# These losses have no meaning on a standardised target.
_RELATIVE_LOSSES = ("percentage", "logarithmic", "poisson")


class Regression(Task):
    """The model learns the standardised target. Metrics and predictions are in the user's own units."""

    main_metric = "rmse"

    def __init__(self, loss: Any = None, metrics: Any = None) -> None:
        self.loss = make_loss(loss or "mse")
        self.metrics = make_metrics(metrics)

    def build(self, setup: TaskSetup) -> None:
        if TARGET not in setup.fields or setup.fields[TARGET].kind != "number":
            raise UserError(
                "Regression needs a target of numbers.\nSet data.target, with data.target_kind=number."
            )
        super().build(setup)
        self.mean = np.asarray(setup.preprocessor.target_mean, np.float32)
        self.scale = np.asarray(setup.preprocessor.target_scale, np.float32)
        self.width = math.prod(setup.example[TARGET].shape[1:])
        output = self.model(self.inputs(setup.example), training=False)
        if not hasattr(output, "shape") or math.prod(output.shape[1:]) != self.width:
            raise UserError(
                f"The model must give {count(self.width, 'number')} for each row.\n"
                "An argument named outputs receives that count."
            )

    def measure(self, batch: Tensors, seed: tf.Tensor, training: bool) -> Measures:
        output = self._columns(self.model(self.inputs(batch), training=training))
        target = self._columns(batch[TARGET])
        predicted, true = self._in_units(output), self._in_units(target)
        if any(word in type(self.loss).__name__.lower() for word in _RELATIVE_LOSSES):
            target, output = self._columns(true), self._columns(predicted)
        losses = row_losses(self.loss, target, output)
        return {
            "loss": Sum.of(losses),
            "mae": Sum.of(tf.abs(predicted - true)),
            "predicted": predicted,
            "true": true,
        }

    def scores(self, means: Tensors, rows: Tensors) -> Tensors:
        true, predicted = self._columns(rows["true"]), self._columns(rows["predicted"])
        extra = {name: metric_value(metric, true, predicted) for name, metric in self.metrics.items()}
        return means | {"rmse": tf.sqrt(tf.reduce_mean(tf.square(predicted - true)))} | extra

    def predict(self, batch: Tensors) -> Tensors:
        return {"value": self._in_units(self._columns(self.model(self.inputs(batch), training=False)))}

    def _columns(self, values: tf.Tensor) -> tf.Tensor:
        return tf.reshape(tf.cast(values, tf.float32), [-1, self.width])

    def _in_units(self, standardised: tf.Tensor) -> tf.Tensor:
        values = standardised * self.scale + self.mean
        return values[:, 0] if self.width == 1 else values
