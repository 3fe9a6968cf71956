"""Losses and metrics from their names in a config, and the targets and predictions that each needs."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import keras
import tensorflow as tf

from orchestrator.compat.keras_graph import snake_case
from orchestrator.config.targets import TARGET, plain_name
from orchestrator.config.user_code import import_object
from orchestrator.errors import UserError, did_you_mean

_SHORT_NAMES = {
    "mse": "MeanSquaredError",
    "mae": "MeanAbsoluteError",
    "mape": "MeanAbsolutePercentageError",
    "msle": "MeanSquaredLogarithmicError",
    "rmse": "RootMeanSquaredError",
    "kld": "KLDivergence",
    "bce": "BinaryCrossentropy",
}
_MEMBERS = {
    # Any numbers. A "scale_free" loss has the same minimum in all units.
    "scale_free": "MeanSquaredError MeanAbsoluteError",
    "distance": "Huber LogCosh LogCoshError RootMeanSquaredError R2Score",
    "percentage": "MeanAbsolutePercentageError",
    "logarithmic": "MeanSquaredLogarithmicError",
    "poisson": "Poisson",
    "correlation": "PearsonCorrelation ConcordanceCorrelation",
    # Scores, of which only the sign, the order or the direction counts.
    "hinge": "Hinge SquaredHinge",
    "categorical_hinge": "CategoricalHinge",
    "cosine": "CosineSimilarity",
    # A probability for each column on its own.
    "binary": "BinaryCrossentropy BinaryFocalCrossentropy BinaryAccuracy BinaryIoU AUC Precision Recall "
    "TruePositives TrueNegatives FalsePositives FalseNegatives PrecisionAtRecall RecallAtPrecision "
    "SensitivityAtSpecificity SpecificityAtSensitivity",
    "overlap": "Dice Tversky",
    "f_score": "F1Score FBetaScore",
    # A distribution over the columns. The "sparse" ones take a class's index as the target.
    "categorical": "CategoricalCrossentropy KLDivergence CategoricalAccuracy TopKCategoricalAccuracy",
    "focal": "CategoricalFocalCrossentropy",
    "sparse": "SparseCategoricalCrossentropy CategoricalGeneralizedCrossEntropy SparseCategoricalAccuracy "
    "SparseTopKCategoricalAccuracy",
    "sparse_focal": "SparseCategoricalFocalCrossentropy",
    # The predicted class itself.
    "label": "Accuracy IoU MeanIoU",
    "one_hot_label": "OneHotIoU OneHotMeanIoU",
}
_UNUSABLE = {
    "CTC": "it compares sequences",
    "Circle": "it compares the embeddings of rows with each other",
    "Mean Sum": "it takes values and weights, not targets and predictions",
    "Loss Metric MeanMetricWrapper": "it is a base class",
    "get serialize deserialize": "it is no loss or metric",
}
FAMILIES = {plain_name(name): family for family, names in _MEMBERS.items() for name in names.split()}
REFUSALS = {plain_name(name): reason for names, reason in _UNUSABLE.items() for name in names.split()}


def make_loss(choice: Any) -> Callable:
    return _make(choice, keras.losses)


def make_metrics(choices: list[Any] | None) -> dict[str, Callable]:
    """Make the metrics, by the name that each is logged under."""
    metrics = {}
    for choice in choices or []:
        metric = _make(choice, keras.metrics)
        if isinstance(choice, str) and choice in _SHORT_NAMES:
            name = choice
        elif isinstance(choice, Mapping) and "name" in choice:
            name = choice["name"]
        else:
            name = snake_case(keras_name(metric))
        if name in metrics:
            raise UserError(f"task.metrics has two metrics called {name}. Give one of them a name.")
        metrics[name] = metric
    return metrics


def is_from_keras(function: Callable) -> bool:
    return function.__module__.startswith("keras.")


def keras_name(function: Callable) -> str:
    """Return the name of a function, or of an object's class."""
    return getattr(function, "__name__", type(function).__name__)


def settings_of(function: Callable) -> Mapping[str, Any]:
    """Return the arguments that a loss or metric was made with. Empty for the user's own."""
    if not is_from_keras(function):
        return {}
    if hasattr(function, "get_config"):
        return function.get_config()
    return getattr(function, "keywords", {})


def row_losses(loss: Callable, true: tf.Tensor, predicted: tf.Tensor, has_weights: bool) -> tf.Tensor:
    """Return one value for each row, of which the run takes the mean.

    Args:
        has_weights: Whether the run multiplies the values by sample weights or class weights.

    Raises:
        UserError: The loss asks for another reduction than that mean.
    """
    if isinstance(loss, keras.Loss):
        _require_mean(loss, has_weights)
        loss = loss.call
    values = tf.cast(loss(true, predicted), tf.float32)
    if values.shape.rank == 0:
        return tf.fill(tf.shape(true)[:1], values)
    return tf.reduce_mean(values, axis=list(range(1, values.shape.rank)))


def across_rows(function: Callable, true: tf.Tensor, predicted: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Turn a single column for a correlation, which is then taken across the rows. Leave all else alone."""
    is_correlation = FAMILIES.get(plain_name(keras_name(function))) == "correlation"
    if is_correlation and predicted.shape[1] == 1 and settings_of(function).get("axis", -1) != 0:
        return tf.transpose(true), tf.transpose(predicted)
    return true, predicted


def metric_value(metric: Callable, true: tf.Tensor, predicted: tf.Tensor) -> tf.Tensor:
    """Return the metric over a whole split at once. One with a value for each class gives their mean."""
    if isinstance(metric, keras.Metric):
        metric.reset_state()
    return tf.reduce_mean(tf.cast(metric(true, predicted), tf.float32))


def rmse(predicted: tf.Tensor, true: tf.Tensor) -> tf.Tensor:
    return tf.sqrt(tf.reduce_mean(tf.square(predicted - true)))


def _require_mean(loss: keras.Loss, has_weights: bool) -> None:
    if loss.reduction in ("sum_over_batch_size", "mean"):
        return
    if loss.reduction == "mean_with_sample_weight" and not has_weights:
        return
    raise refusal(
        loss,
        f"it has reduction={loss.reduction}, and a run divides the loss by the number of rows",
        "Give it reduction=mean. To keep the reduction, call fit in a script: "
        "python -m orchestrator run SCRIPT.py",
    )


def _make(choice: Any, module: Any) -> Callable:
    arguments = dict(choice) if isinstance(choice, Mapping) else {TARGET: choice}
    name = arguments.pop(TARGET)
    if "." in name:
        found = import_object(name)
    else:
        # Where a class and a function share a name, the class comes last and wins.
        known = {plain_name(known): known for known in sorted(dir(module), reverse=True)}
        wanted = plain_name(_SHORT_NAMES.get(name, name))
        if wanted not in known:
            raise UserError(f"Keras has no {name}. {did_you_mean(name, dir(module))}")
        found = getattr(module, known[wanted])
    if inspect.isfunction(found):
        arguments.pop("name", None)
        return functools.update_wrapper(functools.partial(found, **arguments), found)
    if not inspect.isclass(found):
        return found
    try:
        inspect.signature(found).bind(**arguments)
    except TypeError as error:
        raise UserError(
            f"{name}: {error}. Give its arguments as in "
            f"{{{TARGET}:{found.__module__}.{found.__name__},name:value}}."
        ) from None
    made: Any = found(**arguments)
    return made


def family_of(function: Callable) -> str:
    """Return the family of a loss or metric of Keras, and "own" for any other.

    Raises:
        UserError: It suits neither classification nor regression.
    """
    if not is_from_keras(function):
        return "own"
    name = plain_name(keras_name(function))
    if name not in FAMILIES:
        reason = REFUSALS.get(name, "what it needs is not known")
        raise refusal(function, reason, "Call it from a function or a Task of your own.")
    return FAMILIES[name]


def refusal(
    function: Callable, reason: str, fix: str = "Choose another in task.loss or task.metrics."
) -> UserError:
    """Return the error for a loss or metric that does not suit this task, model or data."""
    return UserError(f"{keras_name(function)} cannot be used here: {reason}.\n{fix}")
