"""Predict any number of labels for each row."""

from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from orchestrator.data.fields import TARGET
from orchestrator.errors import UserError
from orchestrator.tasks.base import TaskSetup, has_sample_weights
from orchestrator.tasks.losses import (
    family_of,
    make_loss,
    make_metrics,
    metric_value,
    refusal,
    row_losses,
    settings_of,
)
from orchestrator.tasks.metric_totals import batch_totals, is_scored_by_batch, value_from_totals
from orchestrator.tasks.model_graph import ending_of, logits_of
from orchestrator.tasks.one_model import OneModel
from orchestrator.tasks.sums import Measures, Sum, Tensors
from orchestrator.tasks.thresholds import (
    USUAL,
    best_threshold,
    decision_counts,
    f1_scores,
    follows_threshold,
    make_threshold,
)


class MultiLabel(OneModel):
    """A task in which each label has a probability of its own.

    The model gives their logits, or ends in a sigmoid.
    """

    target_kind = "labels"
    main_metric = "micro_f1"
    higher_is_better = applies_weights = True

    def __init__(
        self, loss: Any = None, metrics: Any = None, threshold: float | str | None = None, **common: Any
    ) -> None:
        super().__init__(**common)
        self.loss = make_loss(loss) if loss else None
        self.metrics = make_metrics(metrics)
        self.threshold = threshold or USUAL
        for function in filter(None, [self.loss, *self.metrics.values()]):
            if family_of(function) not in ("binary", "overlap", "f_score", "scale_free", "own"):
                raise refusal(function, "it does not take a probability for each label")
        for metric in self.metrics.values():
            # Without a threshold Keras's F-scores choose one label a row.
            if family_of(metric) == "f_score" and metric.threshold is None:  # type: ignore[attr-defined]
                metric.threshold = USUAL  # type: ignore[attr-defined]

    def build(self, setup: TaskSetup) -> None:
        self.require_shape(self.build_model(setup), (self.target.outputs,), "a number for each label")
        ending = ending_of(self.model, self.inputs(setup.example))
        if ending.low >= 0 and ending.operation != "Sigmoid":
            raise UserError(
                "The model's last activation does not give each label a probability of its own.\n"
                "End it in a sigmoid, or in no activation."
            )
        self._threshold = make_threshold(self.threshold, setup)

    def measure(self, batch: Tensors, seed: tf.Tensor, training: bool) -> Measures:
        output = self._model_output(batch, training)
        logits = logits_of(output, is_distribution=False)
        true = tf.cast(batch[TARGET], tf.float32)
        if self.loss:
            losses = row_losses(
                self.loss, true, _form_for(self.loss, logits, output), has_sample_weights(self)
            )
        else:
            losses = tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(true, logits), axis=1)
        probabilities = tf.sigmoid(logits)
        predicted = probabilities >= self._threshold
        measures = {
            "loss": Sum.of(self.weighted(losses, batch)),
            "probabilities": probabilities,
            "predicted": predicted,
            "true": true > 0.5,
        }
        for name, metric in self.metrics.items():
            if not self._is_scored_by_batch(metric):
                measures |= {"logits": logits, "output": output}
            elif not training:
                given = predicted
                if not follows_threshold(metric):
                    given = _form_for(metric, logits, output)
                measures |= batch_totals(name, metric, true, tf.cast(given, tf.float32))
        return measures

    def calibrate(self, rows: Mapping[str, np.ndarray]) -> None:
        if self.threshold == "auto":
            self._threshold.assign(best_threshold(rows["probabilities"], rows["true"]))

    def scores(self, means: Tensors, rows: Tensors) -> Tensors:
        # Decided again here, as `calibrate` may have moved the threshold since `measure`.
        predicted = rows["probabilities"] >= self._threshold
        true = rows["true"]
        counts = decision_counts(predicted, true)
        scores = {f"micro_{name}": value for name, value in f1_scores(*map(tf.reduce_sum, counts)).items()}
        scores["macro_f1"] = tf.reduce_mean(f1_scores(*counts)["f1"])
        scores["exact_match"] = tf.reduce_mean(tf.cast(tf.reduce_all(predicted == true, axis=1), tf.float32))
        scores["threshold"] = tf.convert_to_tensor(self._threshold)
        for name, metric in self.metrics.items():
            if self._is_scored_by_batch(metric):
                scores[name] = value_from_totals(name, metric, rows)
                continue
            given = predicted
            if not follows_threshold(metric):
                given = _form_for(metric, rows["logits"], rows["output"])
            scores[name] = metric_value(metric, tf.cast(true, tf.float32), tf.cast(given, tf.float32))
        return means | scores

    def predict(self, batch: Tensors) -> Tensors:
        logits = logits_of(self._model_output(batch), is_distribution=False)
        threshold = tf.ones_like(logits[:, 0]) * self._threshold
        return {"probabilities": tf.sigmoid(logits), "decision_threshold": threshold}

    def _is_scored_by_batch(self, metric: Callable) -> bool:
        needs_all_rows = self.threshold == "auto" and follows_threshold(metric)
        return is_scored_by_batch(metric, self.target.outputs) and not needs_all_rows


def _form_for(function: Callable, logits: tf.Tensor, output: tf.Tensor) -> tf.Tensor:
    """Return what a loss or metric takes. The user's own gets the model's output, as from `fit`."""
    if family_of(function) == "own":
        return output
    if settings_of(function).get("from_logits"):
        return logits
    return keras.ops.sigmoid(logits)
