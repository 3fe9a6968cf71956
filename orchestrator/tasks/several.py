"""Predict several classes and numbers for each row, with one model."""

import functools
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from orchestrator.data.columns.several import SeveralTargets
from orchestrator.data.fields import TARGET
from orchestrator.data.read.tables.names import find
from orchestrator.errors import UserError, did_you_mean
from orchestrator.tasks.base import TaskSetup
from orchestrator.tasks.inputs import Units
from orchestrator.tasks.model_graph import ending_of, logits_of, sums_to_one, two_columns
from orchestrator.tasks.one_model import OneModel
from orchestrator.tasks.sums import Measures, Sum, Tensors


class SeveralOutputs(OneModel):
    """A task whose loss is a weighted sum: of the classes' cross-entropies and the numbers' squared errors,
    once standardised.

    A missing cell adds 0, as a sample weight of 0 does in `fit`. The model gives all outputs side by side in
    one tensor, or in a list, or in a dict by the targets' names.
    """

    target_kind = "several"
    how_to_choose = "Name several columns, as in 'data.target=[a,b]'."
    applies_weights = True

    def __init__(self, loss_weights: Any = None, **common: Any) -> None:
        super().__init__(**common)
        self.loss_weights = loss_weights

    def build(self, setup: TaskSetup) -> None:
        self.widths = {}
        self._units = []
        column = setup.preprocessor.target_column
        if isinstance(column, SeveralTargets):  # `build_model` refuses any other
            self.widths = {part.name: part.field().outputs for part in column.parts}
            self._units = list(map(Units, column.mean, column.scale))
        output = self.build_model(setup, output_sizes=self.widths)
        self._weights = _loss_weights(self.loss_weights, list(self.widths))
        self._names = _metric_names(list(self.widths))
        self._check(output, setup)
        self._are_distributions = list(map(sums_to_one, self._parts(output)))

    def measure(self, batch: Tensors, seed: tf.Tensor, training: bool) -> Measures:
        measures = {}
        losses = []
        predicted = []
        true = []
        for index, output in enumerate(self._outputs(batch, training)):
            present = ~tf.math.is_nan(batch[TARGET][:, index])
            target = tf.where(present, batch[TARGET][:, index], 0)
            if self.target.sizes[index]:
                loss = tf.nn.sparse_softmax_cross_entropy_with_logits(tf.cast(target, tf.int32), output)
                output = tf.cast(tf.argmax(output, axis=1), tf.float32)
            else:
                loss = tf.square(output - target)
                output = self._units[index].of(output)
                target = self._units[index].exactly(target)
            loss = self.weighted(tf.where(present, loss, 0), batch)
            measures[f"{self._names[index]}_loss"] = Sum.of(loss)
            losses.append(self._weights[index] * loss)
            predicted.append(output)
            true.append(tf.where(present, target, np.nan))
        rows = {"predicted": tf.stack(predicted, axis=1), "true": tf.stack(true, axis=1)}
        return {"loss": Sum.of(tf.add_n(losses))} | measures | rows

    def scores(self, means: Tensors, rows: Tensors) -> Tensors:
        scores = dict(means)
        for index, name in enumerate(self._names):
            errors = rows["predicted"][:, index] - rows["true"][:, index]
            errors = tf.boolean_mask(errors, ~tf.math.is_nan(rows["true"][:, index]))
            if self.target.sizes[index]:
                scores[f"{name}_accuracy"] = tf.reduce_mean(tf.cast(errors == 0, tf.float32))
            else:
                scores[f"{name}_mae"] = tf.reduce_mean(tf.abs(errors))
                scores[f"{name}_rmse"] = tf.sqrt(tf.reduce_mean(tf.square(errors)))
        return scores

    def predict(self, batch: Tensors) -> Tensors:
        outputs = {}
        for index, output in enumerate(self._outputs(batch, training=False)):
            if self.target.sizes[index]:
                outputs[f"probabilities_{index}"] = tf.nn.softmax(output)
            else:
                outputs[f"value_{index}"] = self._units[index].of(output)
        return outputs

    def _outputs(self, batch: Tensors, training: bool) -> list[tf.Tensor]:
        """Return, for each target, the logits of its classes or its standardised number."""
        outputs = []
        for index, part in enumerate(self._parts(self._model_output(batch, training))):
            if classes := self.target.sizes[index]:
                outputs.append(two_columns(logits_of(part, self._are_distributions[index]), classes))
            else:
                outputs.append(tf.reshape(tf.cast(part, tf.float32), [-1]))
        return outputs

    def _parts(self, output: Any) -> list[tf.Tensor]:
        if isinstance(output, Mapping):
            return [output[name] for name in self.widths]
        if tf.is_tensor(output):
            return tf.split(output, list(self.widths.values()), axis=1)
        return list(output)

    def _last_layer_of(self, index: int, output: Any) -> tf.Tensor:
        if tf.is_tensor(output):
            return output
        return self._parts(output)[index]

    def _check(self, output: Any, setup: TaskSetup) -> None:
        fix = f"It may also give a list or a dict of {self.widths}, which output_sizes receives."
        has_other_names = isinstance(output, Mapping) and set(output) != set(self.widths)
        if tf.is_tensor(output) or has_other_names or len(output) != len(self.widths):
            self.require_shape(output, (self.target.outputs,), "all the outputs side by side", fix)
        for index, (name, part) in enumerate(zip(self.widths, self._parts(output), strict=True)):
            if self.target.sizes[index] > 2 or tuple(part.shape[1:]) not in ((), (1,)):
                self.require_shape(part, (self.widths[name],), f"for {name}", fix)
            if tf.is_tensor(output) or not self.target.sizes[index]:
                pick = functools.partial(self._last_layer_of, index)
                ending = ending_of(self.model, self.inputs(setup.example), pick)
                if ending.is_bounded:
                    raise UserError(
                        f"The model gives only {ending.range_in_words} for {name}, which needs any number.\n"
                        "End that output in a linear layer."
                    )


def _metric_names(columns: list[str]) -> list[str]:
    """Return distinct names without the characters that MLflow refuses in a metric's."""
    names = [re.sub(r"[^\w\-]+", "_", column) for column in columns]
    return [name if names.count(name) == 1 else f"{name}_{index}" for index, name in enumerate(names)]


def _loss_weights(choice: Any, names: list[str]) -> list[float]:
    if choice is None:
        return [1.0] * len(names)
    if isinstance(choice, Mapping):
        given = {str(name): weight for name, weight in choice.items()}
        found = find(list(given), names)
        for name in given.keys() - found.keys():
            raise UserError(
                f"task.loss_weights names {name}, which is no target. {did_you_mean(name, names)}"
            )
        by_name = {found[name]: weight for name, weight in given.items()}
        choice = [by_name.get(name, 1.0) for name in names]
    weights = list(map(float, choice))
    if len(weights) != len(names) or not any(weights):
        raise UserError(f"task.loss_weights needs a weight for each of {', '.join(names)}, and one above 0.")
    return weights
