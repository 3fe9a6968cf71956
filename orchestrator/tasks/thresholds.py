"""The probability from which a class or a label is predicted, and the scores that depend on it."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from orchestrator.config.targets import plain_name
from orchestrator.errors import UserError
from orchestrator.tasks.base import TaskSetup
from orchestrator.tasks.losses import is_from_keras, keras_name, settings_of

USUAL = 0.5
# Keras's metrics that look at decisions alone, and not at how sure they are.
_OF_DECISIONS = (
    "Accuracy BinaryAccuracy CategoricalAccuracy SparseCategoricalAccuracy Precision Recall F1Score "
    "FBetaScore TruePositives TrueNegatives FalsePositives FalseNegatives IoU MeanIoU BinaryIoU OneHotIoU "
    "OneHotMeanIoU"
)


def make_threshold(choice: float | str, setup: TaskSetup) -> Any:
    """Return the number, or for "auto" a variable, so that each checkpoint keeps the one for its weights.

    Raises:
        UserError: It is "auto", and there are no validation rows.
    """
    if choice != "auto":
        return np.float32(choice)
    if "validation" not in setup.splits:
        raise UserError(
            "task.threshold=auto is chosen on the validation rows, and there are none.\n"
            "Set data.validation_fraction above 0, or give a number."
        )
    return keras.Variable(USUAL, dtype="float32", trainable=False, autocast=False, name="threshold")


def best_threshold(probabilities: np.ndarray, true: np.ndarray) -> float:
    """Return the threshold with the best F1 over all entries, which for several labels is the micro F1."""
    from sklearn.metrics import precision_recall_curve

    if not true.any() or not np.isfinite(probabilities).all():
        return USUAL
    precision, recall, thresholds = precision_recall_curve(true.ravel(), probabilities.ravel())
    best = int(np.argmax(precision[:-1] * recall[:-1] / np.maximum(precision + recall, 1e-30)[:-1]))
    # Halfway to the next lower probability, so that rounding in another batch changes no decision.
    lower = thresholds[best - 1] if best else np.float32(0)
    return float(max((lower + thresholds[best]) / 2, np.nextafter(lower, thresholds[best])))


def follows_threshold(metric: Callable) -> bool:
    """Whether a metric scores decisions, and was given no threshold of its own."""
    settings = settings_of(metric)
    has_own = settings.get("thresholds") is not None or settings.get("threshold") not in (None, USUAL)
    is_of_decisions = (
        is_from_keras(metric) and plain_name(keras_name(metric)) in plain_name(_OF_DECISIONS).split()
    )
    return is_of_decisions and not has_own and not settings.get("top_k")


def decision_counts(predicted: tf.Tensor, true: tf.Tensor) -> list[tf.Tensor]:
    """Count the rows that are both predicted and true, those that are predicted, and those that are true."""
    return [
        tf.reduce_sum(tf.cast(marks, tf.float32), axis=0) for marks in (predicted & true, predicted, true)
    ]


def f1_scores(hits: tf.Tensor, predicted: tf.Tensor, true: tf.Tensor) -> dict[str, tf.Tensor]:
    """Return `precision`, `recall` and `f1` from such counts. Each is 0 where it would divide by 0."""
    return {
        "precision": tf.math.divide_no_nan(hits, predicted),
        "recall": tf.math.divide_no_nan(hits, true),
        "f1": tf.math.divide_no_nan(2 * hits, predicted + true),
    }
