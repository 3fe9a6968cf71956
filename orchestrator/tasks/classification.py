"""Predict one class for each row."""

from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from orchestrator.data.fields import TARGET, Rows
from orchestrator.errors import UserError, did_you_mean
from orchestrator.tasks.base import Supervised, TaskSetup, has_sample_weights, kind_of_target
from orchestrator.tasks.class_outputs import ClassOutputs
from orchestrator.tasks.inputs import Choice
from orchestrator.tasks.integers import widened
from orchestrator.tasks.losses import (
    family_of,
    make_loss,
    make_metrics,
    metric_value,
    row_losses,
    settings_of,
)
from orchestrator.tasks.metric_totals import batch_totals, is_scored_by_batch, value_from_totals
from orchestrator.tasks.model_graph import ending_of, sums_to_one
from orchestrator.tasks.one_model import describe_output
from orchestrator.tasks.sums import Measures, Sum, Tensors
from orchestrator.tasks.thresholds import (
    best_threshold,
    decision_counts,
    f1_scores,
    follows_threshold,
    make_threshold,
)

_COUNTED_ROWS = 1_000_000
_CERTAIN_LOGIT = 30.0


class Classification(Supervised):
    main_metric = "accuracy"
    higher_is_better = applies_weights = True
    always_logged = ("accuracy", "acc", "SparseCategoricalAccuracy", "CategoricalAccuracy")
    threshold: float | str | None = None

    def __init__(
        self,
        loss: Any = None,
        metrics: Any = None,
        class_weights: Any = None,
        scale_images: Choice = "auto",
        scale_numbers: Choice = "auto",
        ignore_methods: list[str] | None = None,
        threshold: float | str | None = None,
    ) -> None:
        if threshold is not None:
            self.threshold = threshold
        self.ignore_methods = ignore_methods or self.ignore_methods
        self.scale_images = scale_images
        self.scale_numbers = scale_numbers
        self.loss = make_loss(loss) if loss else None
        self.metrics = make_metrics([name for name in metrics or [] if name not in ("accuracy", "acc")])
        self.class_weights = class_weights

    def build(self, setup: TaskSetup) -> None:
        if kind_of_target(setup.fields) != "class":
            raise UserError(
                "Classification needs a target of classes.\nSet data.target, with data.target_kind=class."
            )
        super().build(setup)
        self.classes = setup.fields[TARGET].sizes[0]
        if self.threshold is not None:
            if self.classes != 2:
                raise UserError(
                    f"task.threshold decides between two classes, and the data has {self.classes}.\n"
                    "Leave it out, or use task.class_weights to favour a class."
                )
            self._threshold = make_threshold(self.threshold, setup)
        self.weights = _weights(self.class_weights, setup.preprocessor.classes, setup.splits["train"])
        output = self._model_output(setup.example)
        shape = tuple(getattr(output, "shape", ()))
        is_one_unit = self.classes == 2 and bool(shape) and shape[1:] in ((1,), ())
        if shape[1:] != (self.classes,) and not is_one_unit:
            raise UserError(
                f"The model gives {describe_output(output)}, and the data has {self.classes} classes.\n"
                f"End it in {self.classes} units; an argument named outputs receives that number."
            )
        self._is_one_unit = is_one_unit
        self.choose_scaling(setup)
        is_distribution = len(shape) == 2 and sums_to_one(output)
        ending = ending_of(self.model, self.inputs(setup.example))
        self._outputs = ClassOutputs(
            self.classes, is_one_unit, is_distribution, ending, self.loss, self.metrics.values()
        )

    def measure(self, batch: Tensors, seed: tf.Tensor, training: bool) -> Measures:
        output = self._model_output(batch, training)
        logits = self._outputs.logits(output)
        true = batch[TARGET]
        soft = None
        if true.shape.rank == 2:  # an augmentation such as mixup has turned the classes into distributions
            soft = true
            true = tf.argmax(soft, axis=1, output_type=tf.int32)
        losses = self.weighted(self._losses(true, logits, output, soft), batch)
        if training and self.weights is not None:
            losses *= tf.gather(self.weights, true)
        predicted = self._predicted(logits, true.dtype)
        measures = {
            "loss": Sum.of(losses, self._counted(true)),
            "accuracy": Sum.of(widened(predicted) == widened(true)),
            "predicted": predicted,
            "true": true,
        }
        if self.threshold is not None:
            measures["second_probability"] = self._outputs.probabilities(logits)[:, 1]
        for name, metric in self.metrics.items():
            if not is_scored_by_batch(metric, self.classes):
                measures |= {"logits": logits, "output": output}
            elif not training:
                measures |= batch_totals(name, metric, *self._outputs.arguments(metric, true, logits, output))
        return measures

    def scores(self, means: Tensors, rows: Tensors) -> Tensors:
        if self.threshold is not None:
            # Decided again here, as `calibrate` may have moved the threshold since `measure`.
            predicted = rows["second_probability"] >= self._threshold
            true = rows["true"] == 1
            means = means | f1_scores(*decision_counts(predicted, true))
            means["accuracy"] = tf.reduce_mean(tf.cast(predicted == true, tf.float32))
            means["threshold"] = tf.convert_to_tensor(self._threshold)
        return means | {name: self._metric_value(name, metric, rows) for name, metric in self.metrics.items()}

    def calibrate(self, rows: Mapping[str, np.ndarray]) -> None:
        if self.threshold == "auto":
            self._threshold.assign(best_threshold(rows["second_probability"], rows["true"] == 1))

    def predict(self, batch: Tensors) -> Tensors:
        logits = self._outputs.logits(self._model_output(batch))
        outputs = {"probabilities": self._outputs.probabilities(logits)}
        if self.threshold is not None:
            outputs["decision_threshold"] = tf.ones_like(logits[:, 0]) * self._threshold
        return outputs

    def fit_targets(self, batch: Tensors) -> tuple[tf.Tensor, tf.Tensor | None]:
        y = true = batch[TARGET]
        takes_labels = not self.loss or family_of(self.loss) in ("sparse", "sparse_focal", "own")
        if y.shape.rank != 1:
            true = tf.argmax(y, axis=1)
        elif self._is_one_unit or not takes_labels:
            y = tf.one_hot(y, self.classes)
        weights = self.sample_weights(batch)
        if self.weights is not None:
            weights = self.weighted(tf.gather(self.weights, true), batch)
        if self._is_one_unit:
            y = y[:, 1:]
        return y, weights

    def fit_losses(self, y: tf.Tensor, output: tf.Tensor) -> tf.Tensor:
        if self._is_one_unit:
            y = tf.reshape(y, [-1, 1])
            y = tf.concat([1 - y, y], axis=1)
        soft = None
        if y.shape[1:] == (self.classes,):
            soft = y
            true = tf.argmax(y, axis=1)
        else:
            true = tf.reshape(y, [-1])
        true = tf.cast(true, tf.int32)
        losses = self._losses(true, self._outputs.logits(output), output, soft)
        counted = self._counted(true)
        if counted is None:
            return losses
        counted = tf.cast(counted, tf.float32)
        return tf.math.divide_no_nan(losses * counted, tf.reduce_mean(counted))

    def default_losses(self) -> list[keras.Loss]:
        if self._is_one_unit:
            return [keras.losses.BinaryCrossentropy()]
        return [keras.losses.SparseCategoricalCrossentropy(), keras.losses.CategoricalCrossentropy()]

    def _counted(self, true: tf.Tensor) -> tf.Tensor | None:
        """Mark the rows that count for the loss, or return None if it ignores no class."""
        if self.loss and (ignored := settings_of(self.loss).get("ignore_class")) is not None:
            return true != ignored
        return None

    def _predicted(self, logits: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
        if self.threshold is None:
            return tf.argmax(logits, axis=1, output_type=dtype)
        return tf.cast(self._outputs.probabilities(logits)[:, 1] >= self._threshold, dtype)

    def _metric_value(self, name: str, metric: Callable, rows: Tensors) -> tf.Tensor:
        if is_scored_by_batch(metric, self.classes):
            return value_from_totals(name, metric, rows)
        logits = rows["logits"]
        if self.threshold is not None and follows_threshold(metric):
            logits = tf.one_hot(self._predicted(logits, tf.int32), 2, _CERTAIN_LOGIT, -_CERTAIN_LOGIT)
        return metric_value(metric, *self._outputs.arguments(metric, rows["true"], logits, rows["output"]))

    def _losses(
        self, true: tf.Tensor, logits: tf.Tensor, output: tf.Tensor, soft: tf.Tensor | None
    ) -> tf.Tensor:
        if self.loss:
            targets, predicted = self._outputs.arguments(self.loss, true, logits, output, soft)
            has_weights = self.weights is not None or has_sample_weights(self)
            return row_losses(self.loss, targets, predicted, has_weights)
        if soft is None:
            return tf.nn.sparse_softmax_cross_entropy_with_logits(true, logits)
        return tf.nn.softmax_cross_entropy_with_logits(tf.cast(soft, tf.float32), logits)


def _weights(choice: Any, classes: list[str], train: Rows) -> np.ndarray | None:
    if choice is None:
        return None
    if choice == "balanced":
        counts = np.zeros(len(classes))
        sample = np.arange(len(train))
        if len(sample) > _COUNTED_ROWS:
            sample = np.sort(np.random.RandomState(0).randint(len(train), size=_COUNTED_ROWS))
        for rows in np.array_split(sample, -(-len(sample) // 1024)):
            counts += np.bincount(train.take(rows)[TARGET], minlength=len(classes))
        choice = counts.sum() / (len(classes) * np.maximum(counts, 1))
    elif isinstance(choice, dict):
        by_label = {str(label): weight for label, weight in choice.items()}
        for label in by_label.keys() - set(classes):
            raise UserError(
                f"task.class_weights names {label}, which is not a class. {did_you_mean(label, classes)}"
            )
        choice = [by_label.get(label, 1.0) for label in classes]
    if len(choice) != len(classes):
        raise UserError(
            f"task.class_weights has {len(choice)} weights for {len(classes)} classes: {', '.join(classes)}."
        )
    return np.asarray(choice, np.float32)
