"""Predict a number, or several, for each row."""

import math
from typing import Any

import tensorflow as tf

from orchestrator.data.fields import TARGET
from orchestrator.errors import UserError
from orchestrator.tasks.base import Supervised, TaskSetup, has_sample_weights, kind_of_target
from orchestrator.tasks.inputs import Choice, Units
from orchestrator.tasks.losses import make_loss, make_metrics, metric_value, rmse, row_losses
from orchestrator.tasks.model_graph import ending_of
from orchestrator.tasks.model_methods import own_methods
from orchestrator.tasks.number_outputs import TargetValues, choose_number_outputs
from orchestrator.tasks.sums import Measures, Sum, Tensors
from orchestrator.terminal import count, note


class Regression(Supervised):
    """A task whose metrics and predictions are in the user's own units, even where the model learns them
    standardised.
    """

    main_metric = "rmse"
    applies_weights = True
    always_logged = ("mae", "mean_absolute_error", "MeanAbsoluteError", "RootMeanSquaredError")

    def __init__(
        self,
        loss: Any = None,
        metrics: Any = None,
        standardize: Choice = "auto",
        scale_images: Choice = "auto",
        scale_numbers: Choice = "auto",
        ignore_methods: list[str] | None = None,
    ) -> None:
        self.ignore_methods = ignore_methods or self.ignore_methods
        self.standardize = standardize
        self.scale_images = scale_images
        self.scale_numbers = scale_numbers
        self.loss = make_loss(loss or "mse")
        self.metrics = make_metrics(metrics)

    def build(self, setup: TaskSetup) -> None:
        if kind_of_target(setup.fields) != "number":
            raise UserError(
                "Regression needs a target of numbers.\nSet data.target, with data.target_kind=number."
            )
        super().build(setup)
        self.width = math.prod(setup.example[TARGET].shape[1:])
        output = self._model_output(setup.example)
        if not hasattr(output, "shape") or math.prod(output.shape[1:]) != self.width:
            raise UserError(
                f"The model must give {count(self.width, 'number')} for each row.\n"
                "An argument named outputs receives that count."
            )
        self.choose_scaling(setup)
        self._units = Units(setup.preprocessor.target_mean, setup.preprocessor.target_scale)
        ending = ending_of(self.model, self.inputs(setup.example))
        targets = TargetValues(setup.splits, self._units, self.width)
        standardize = self.standardize
        if standardize == "auto" and (own := own_methods(self, self.model)):
            note(f"The target is not standardised, as the model has its own {own[0]} (task.standardize).")
            standardize = False
        self._outputs = choose_number_outputs(self.loss, self.metrics, ending, targets, standardize)
        has_own_measure = type(self).measure is not Regression.measure
        if has_own_measure and self.standardize == "auto" and self._outputs.reading != "standardised":
            raise UserError(
                f"{type(self).__name__} has its own measure, so its output's units are not known.\n"
                "Set task.standardize=true if it is compared with the batch's target, and else false."
            )
        if self._outputs.reading == "score":
            self.main_metric = "loss"  # a score's distance from the target says nothing

    def scaling(self) -> dict[str, Any]:
        return super().scaling() | {TARGET: self._outputs.reading}

    def measure(self, batch: Tensors, seed: tf.Tensor, training: bool) -> Measures:
        given = self._model_output(batch, training)
        output = self._columns(given)
        target = self._columns(batch[TARGET])
        predicted = self._outputs.predictions(output, self._units)
        if self._outputs.exact_targets:
            true = self._units.exactly(target)
        else:
            true = self._units.of(target)
        if self._outputs.loss_in_units:
            target = true
            output = self._outputs.for_loss(self.loss, given, predicted)
        return {
            "loss": Sum.of(self.weighted(self._row_losses(target, output), batch)),
            "mae": Sum.of(tf.abs(predicted - true)),
            "predicted": self._rows(predicted),
            "true": self._rows(true),
        }

    def scores(self, means: Tensors, rows: Tensors) -> Tensors:
        true = self._columns(rows["true"])
        predicted = self._columns(rows["predicted"])
        extra = {
            name: metric_value(metric, *self._outputs.for_metric(metric, true, predicted))
            for name, metric in self.metrics.items()
        }
        return means | {"rmse": rmse(predicted, true)} | extra

    def predict(self, batch: Tensors) -> Tensors:
        output = self._columns(self._model_output(batch))
        return {"value": self._rows(self._outputs.predictions(output, self._units))}

    def fit_targets(self, batch: Tensors) -> tuple[tf.Tensor, tf.Tensor | None]:
        y = self._columns(batch[TARGET])
        if self._outputs.reading != "standardised":
            y = self._units.exactly(y)
        return y, self.sample_weights(batch)

    def fit_losses(self, y: tf.Tensor, output: tf.Tensor) -> tf.Tensor:
        y = self._columns(y)
        columns = self._columns(output)
        if not self._outputs.loss_in_units:
            return self._row_losses(y, columns)
        if self._outputs.reading == "standardised":
            y = self._units.exactly(y)
        predicted = self._outputs.predictions(columns, self._units)
        return self._row_losses(y, self._outputs.for_loss(self.loss, output, predicted))

    def _row_losses(self, true: tf.Tensor, predicted: tf.Tensor) -> tf.Tensor:
        return row_losses(self.loss, true, predicted, has_sample_weights(self))

    def _columns(self, values: tf.Tensor) -> tf.Tensor:
        return tf.reshape(tf.cast(values, tf.float32), [-1, self.width])

    def _rows(self, columns: tf.Tensor) -> tf.Tensor:
        if self.width == 1:
            return columns[:, 0]
        return columns
