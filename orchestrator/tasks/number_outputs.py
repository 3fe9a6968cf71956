"""Decide how a regression model's output becomes a prediction, and in which units the loss works."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import keras
import numpy as np
import tensorflow as tf

from orchestrator.data.fields import TARGET, Rows
from orchestrator.tasks.inputs import Choice, Units
from orchestrator.tasks.losses import across_rows, family_of, keras_name, refusal, settings_of
from orchestrator.tasks.model_graph import OutputActivation, finite_log, log_odds, logits_of
from orchestrator.terminal import note, warn

_CHECKED_ROWS = 1_000_000
_ROWS_AT_ONCE = 1024
_LINKS = {"sigmoid": keras.ops.sigmoid, "softmax": keras.ops.softmax, "exponential": tf.exp}
# The last activation that a loss needs, which a model without one is given.
_LINK_FOR = {
    "binary": "sigmoid",
    "overlap": "sigmoid",
    "categorical": "softmax",
    "focal": "softmax",
    "poisson": "exponential",
}
_SCORES = ("hinge", "categorical_hinge", "cosine")
_ACROSS_COLUMNS = ("categorical", "focal", "categorical_hinge", "cosine", "one_hot_label")
_UNIT_RANGE = ("targets from 0 to 1", lambda values: (values >= 0) & (values <= 1))
_NOT_NEGATIVE = ("targets of 0 or more", lambda values: values >= 0)
_DOMAINS: dict[str, tuple[str, Callable[[np.ndarray], np.ndarray]]] = {
    **dict.fromkeys(
        ("binary", "overlap", "f_score", "categorical", "focal", "categorical_hinge"), _UNIT_RANGE
    ),
    **dict.fromkeys(("poisson", "logarithmic"), _NOT_NEGATIVE),
    "percentage": ("targets other than 0", lambda values: values != 0),
    "hinge": ("targets of -1 and 1, or 0 and 1", lambda values: np.isin(values, (-1, 0, 1))),
}


@dataclass(frozen=True)
class NumberOutputs:
    """How a regression model's output is read.

    `reading` says what the output is: "standardised", "own units", a "score", or the input of a link.
    """

    reading: str
    loss_in_units: bool = True
    exact_targets: bool = True
    gives_probabilities: bool = False

    def predictions(self, output: tf.Tensor, units: Units) -> tf.Tensor:
        """Return the predictions in the user's own units."""
        if self.reading == "standardised":
            return units.of(output)
        if self.reading in _LINKS:
            return _LINKS[self.reading](output)
        return output

    def for_loss(self, loss: Callable, given: tf.Tensor, predicted: tf.Tensor) -> tf.Tensor:
        """Return the predictions for a loss in the user's units. `given` is what the model returned."""
        if settings_of(loss).get("from_logits"):
            if self.reading not in _LINKS:
                given = logits_of(given, is_distribution=False)
            return tf.reshape(tf.cast(given, tf.float32), [-1, predicted.shape[1]])
        # Keras's cross-entropies avoid saturation by reading the logits, which only `given` carries.
        is_untouched = given.shape[1:] == predicted.shape[1:] and given.dtype == predicted.dtype
        if self.reading == "own units" and is_untouched:
            return given
        return predicted

    def for_metric(
        self, metric: Callable, true: tf.Tensor, predicted: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the targets and predictions, [rows, columns] each, as a metric takes them."""
        if not (settings_of(metric).get("from_logits") and self.gives_probabilities):
            return across_rows(metric, true, predicted)
        if family_of(metric) == "binary":
            return true, log_odds(predicted)
        return true, finite_log(predicted)


@dataclass(frozen=True)
class TargetValues:
    """The targets of all splits in the user's units, read only if a check asks for them."""

    splits: Mapping[str, Rows]
    units: Units
    width: int

    @functools.cached_property
    def values(self) -> np.ndarray:
        """Return the distinct values, in order."""
        parts = []
        for rows in self.splits.values():
            chosen = np.arange(0, len(rows), 1 + len(rows) * self.width // (_CHECKED_ROWS + 1))
            for start in range(0, len(chosen), _ROWS_AT_ONCE):
                stored = rows.take(chosen[start : start + _ROWS_AT_ONCE])[TARGET]
                parts.append(np.unique(self.units.exactly(stored)))
        return np.unique(np.concatenate(parts))


def choose_number_outputs(
    loss: Callable,
    metrics: Mapping[str, Callable],
    ending: OutputActivation,
    targets: TargetValues,
    standardize: Choice,
) -> NumberOutputs:
    """Standardise where the loss and the model's ending allow it, or as `standardize` says.

    Raises:
        UserError: The targets, the loss, a metric and the model do not suit each other.
    """
    family = family_of(loss)
    name = keras_name(loss)
    _check(loss, targets, is_loss=True)
    for metric in metrics.values():
        _check(metric, targets, is_loss=False)
    if standardize is True:
        if family in _SCORES or _LINK_FOR.get(family) in ("sigmoid", "softmax"):
            raise refusal(loss, "it has no meaning on a standardised target", "Leave out task.standardize.")
        if ending.is_bounded:
            warn(f"the target is standardised as asked, and the model gives only {ending.range_in_words}.")
        return NumberOutputs("standardised", loss_in_units=family in _DOMAINS)
    if family in _SCORES:
        note(f"The model learns scores for {name}, so the best weights are chosen by the loss.")
        return NumberOutputs("score")
    takes_logits = settings_of(loss).get("from_logits") and not ending.is_probability
    if family in _LINK_FOR and (ending.is_linear or takes_logits):
        link = _LINK_FOR[family]
        note(f"Predictions are the {link} of the model's output, as {name} needs.")
        return NumberOutputs(link, gives_probabilities=link != "exponential")
    if standardize == "auto":
        if ending.is_linear and family != "own":
            in_units = family != "scale_free"
            return NumberOutputs("standardised", in_units, exact_targets=in_units or bool(metrics))
        if ending.is_bounded and family != "own":  # the user's own loss may give the output another meaning
            low, high = targets.values[[0, -1]]
            ending.require_reach(low, high, "set task.standardize=false to train it as it is")
        cause = f"{name} is your own loss" if ending.is_linear else "the model does not end in a linear layer"
        note(f"The target is not standardised, as {cause} (task.standardize).")
    return NumberOutputs("own units", gives_probabilities=ending.is_probability)


def _check(function: Callable, targets: TargetValues, is_loss: bool) -> None:
    family = family_of(function)
    if family in ("sparse", "sparse_focal"):
        raise refusal(function, "it takes classes", "Use task=classification with data.target_kind=class.")
    if family in _ACROSS_COLUMNS and targets.width == 1 and settings_of(function).get("axis") != 0:
        raise refusal(function, "it compares the numbers of a row, and the target has one")
    # As a metric, a relative error does not affect training, so any target is allowed.
    if family in _DOMAINS and (is_loss or family not in ("percentage", "logarithmic")):
        wanted, holds = _DOMAINS[family]
        outside = targets.values[~holds(targets.values)]
        if family == "hinge" and np.isin((-1, 0), targets.values).all():
            raise refusal(function, f"it needs {wanted}, and the data has both -1 and 0")
        if outside.size:
            raise refusal(function, f"it needs {wanted}, and the data has {outside[-1]:g}")
