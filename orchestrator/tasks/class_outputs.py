"""Read a classifier's output, and give each loss and metric the form that it needs."""

from collections.abc import Callable, Iterable

import keras
import tensorflow as tf

from orchestrator.errors import UserError
from orchestrator.tasks.losses import across_rows, family_of, keras_name, refusal, settings_of
from orchestrator.tasks.model_graph import OutputActivation, finite_log, log_odds, logits_of, two_columns
from orchestrator.terminal import warn

# Losses that pull the output itself towards 0 and 1.
_DISTANCES = ("scale_free", "distance", "logarithmic")
_TAKE_THE_OUTPUT = (*_DISTANCES, "hinge", "categorical_hinge", "cosine", "correlation")
_SHARPNESS = 50.0


class ClassOutputs:
    """What the output of a model means, given how it ends and which loss trains it.

    Raises:
        UserError: The loss or a metric does not suit classes, or this model.
    """

    def __init__(
        self,
        classes: int,
        is_one_unit: bool,
        is_distribution: bool,
        ending: OutputActivation,
        loss: Callable | None,
        metrics: Iterable[Callable],
    ) -> None:
        self._classes = classes
        self._is_one_unit = is_one_unit
        self._is_distribution = is_distribution
        self._units = 1 if is_one_unit else classes
        self._loss = loss
        for function in filter(None, [loss, *metrics]):
            self._check(function)
        family = family_of(loss) if loss else "sparse"
        is_sigmoid = ending.operation == "Sigmoid"
        has_logits = is_sigmoid or is_distribution or ending.operation == "Softmax"
        self._is_estimate = not has_logits and (
            family in _DISTANCES or ending.is_probability or (family == "poisson" and ending.low >= 0)
        )
        # Whether each class has a probability of its own, so that they need not add up to 1.
        is_one_against_rest = family == "binary" and classes > 2 and not (has_logits or self._is_estimate)
        self._has_sigmoids = not is_one_unit and (is_sigmoid or is_one_against_rest)
        self._predicts_sigmoids = self._has_sigmoids and family not in ("sparse", "categorical", "own")
        if is_one_unit and ending.low >= 0 and not (has_logits or self._is_estimate or family == "own"):
            raise UserError(
                f"The model's one unit gives only {ending.range_in_words}, which are no logits.\n"
                "End it in a sigmoid, or in no activation."
            )
        if loss and family == "hinge" and ending.low >= 0:
            warn(f"{keras_name(loss)} wants scores below 0 too, so it stays high. Drop the last activation.")

    def logits(self, output: tf.Tensor) -> tf.Tensor:
        """Return [rows, classes], whose softmax is a distribution over the classes."""
        if not self._is_estimate:
            return two_columns(logits_of(output, self._is_distribution), self._classes)
        estimates = tf.cast(output, tf.float32)
        if self._is_one_unit:
            return two_columns(log_odds(estimates), self._classes)
        # Estimates may stray below 0. A smooth floor keeps their order.
        return finite_log(tf.nn.softplus(estimates * _SHARPNESS))

    def probabilities(self, logits: tf.Tensor) -> tf.Tensor:
        """Return what `predict` reports for each class."""
        if self._predicts_sigmoids:
            return tf.sigmoid(logits)
        return tf.nn.softmax(logits)

    def arguments(
        self,
        function: Callable,
        true: tf.Tensor,
        logits: tf.Tensor,
        output: tf.Tensor,
        soft: tf.Tensor | None = None,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the targets and predictions for a loss or metric.

        `soft` holds distributions in place of `true`.
        """
        family = family_of(function)
        settings = settings_of(function)
        if family == "own":
            if output.shape[1:] != (self._classes,):  # one unit: a (rows,) target would broadcast against it
                return tf.reshape(tf.cast(true, output.dtype), tf.shape(output)), output
            return (true if soft is None else soft), output
        one_hot = tf.one_hot(true, self._classes) if soft is None else tf.cast(soft, tf.float32)
        if family in ("label", "one_hot_label"):
            if settings.get("sparse_y_pred", True):
                logits = tf.argmax(logits, axis=1)
            if settings.get("sparse_y_true", family == "label"):
                return true, logits
            return one_hot, logits
        if settings.get("from_sorted_ids"):
            return true, tf.argsort(logits, direction="DESCENDING")
        if family in _TAKE_THE_OUTPUT or (family == "poisson" and self._is_estimate):
            if self._is_one_unit:
                one_hot = one_hot[:, 1:]
            scores = tf.reshape(tf.cast(output, tf.float32), [-1, self._units])
            return across_rows(function, one_hot, scores)
        targets = true if family in ("sparse", "sparse_focal") else one_hot
        has_sigmoids = self._has_sigmoids and family not in ("sparse", "categorical")
        if self._wants_second_class(function):
            targets = one_hot[:, 1:]
            logits = logits[:, 1:] - (0 if has_sigmoids else logits[:, :1])
            has_sigmoids = True
        if settings.get("from_logits"):
            return targets, logits
        # With Keras's own activations, its cross-entropies can recover the logits.
        if has_sigmoids:
            return targets, keras.ops.sigmoid(logits)
        return targets, keras.ops.softmax(logits)

    def _wants_second_class(self, function: Callable) -> bool:
        family = family_of(function)
        settings = settings_of(function)
        if family == "binary" and self._classes == 2:
            trains_both_units = function is self._loss and self._has_sigmoids
            is_by_column = settings.get("class_id") is not None or settings.get("top_k")
            return not (trains_both_units or is_by_column or settings.get("num_labels") == 2)
        has_threshold = family == "f_score" and settings.get("threshold") is not None
        return self._is_one_unit and (family in ("overlap", "poisson") or has_threshold)

    def _check(self, function: Callable) -> None:
        family = family_of(function)
        counted = settings_of(function).get("num_classes")
        if family == "percentage":
            raise refusal(function, "it divides by the target, which is 0 for all classes but one")
        if family in ("categorical_hinge", "cosine") and self._is_one_unit:
            raise refusal(function, "it compares units, and the model has one", "End the model in two units.")
        if counted is not None and counted < self._classes:
            raise refusal(function, f"it has num_classes={counted}, and the data has {self._classes} classes")
