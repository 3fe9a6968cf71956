"""Keras's losses and metrics, or the user's own, from the names in a config."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import keras
import tensorflow as tf

from orchestrator.config.targets import TARGET, plain_name
from orchestrator.config.user_code import import_object
from orchestrator.errors import UserError, did_you_mean
from orchestrator.terminal import warn

_SHORT_NAMES = {
    "mse": "MeanSquaredError",
    "mae": "MeanAbsoluteError",
    "mape": "MeanAbsolutePercentageError",
    "msle": "MeanSquaredLogarithmicError",
    "rmse": "RootMeanSquaredError",
    "kld": "KLDivergence",
    "bce": "BinaryCrossentropy",
}


def make_loss(choice: Any) -> Callable:
    loss = _make(choice, keras.losses)
    if getattr(loss, "reduction", None) == "sum":
        warn("task.loss asks for reduction=sum, and a loss is always the mean over the rows here.")
    return loss


def make_metrics(choices: list[Any] | None) -> dict[str, Callable]:
    """By the name that each is logged under."""
    metrics = {}
    for choice in choices or []:
        metric = _make(choice, keras.metrics)
        if isinstance(choice, str) and choice in _SHORT_NAMES:
            name = choice
        elif isinstance(choice, Mapping) and "name" in choice:
            name = choice["name"]
        else:
            name = keras.src.utils.naming.to_snake_case(keras_name(metric))
        if name in metrics:
            raise UserError(f"task.metrics has two metrics called {name}. Give one of them a name.")
        metrics[name] = metric
    return metrics


def is_from_keras(function: Callable) -> bool:
    return function.__module__.startswith("keras.")


def keras_name(function: Callable) -> str:
    """The name of a function, or of an object's class."""
    return getattr(function, "__name__", type(function).__name__)


def settings_of(function: Callable) -> Mapping[str, Any]:
    """The arguments that a loss or metric was made with. Empty for the user's own."""
    if not is_from_keras(function):
        return {}
    return function.get_config() if hasattr(function, "get_config") else getattr(function, "keywords", {})


def row_losses(loss: Callable, true: tf.Tensor, predicted: tf.Tensor) -> tf.Tensor:
    """One value for each row, however the loss would reduce them."""
    values = tf.cast((loss.call if isinstance(loss, keras.Loss) else loss)(true, predicted), tf.float32)
    if values.shape.rank == 0:
        return tf.fill(tf.shape(true)[:1], values)
    return tf.reduce_mean(values, axis=list(range(1, values.shape.rank)))


def metric_value(metric: Callable, true: tf.Tensor, predicted: tf.Tensor) -> tf.Tensor:
    """The metric over a whole split at once. One with a value for each class gives their mean."""
    if isinstance(metric, keras.Metric):
        metric.reset_state()
    return tf.reduce_mean(tf.cast(metric(true, predicted), tf.float32))


def _make(choice: Any, home: Any) -> Callable:
    arguments = dict(choice) if isinstance(choice, Mapping) else {TARGET: choice}
    name = arguments.pop(TARGET)
    if "." in name:
        found = import_object(name)
    else:
        # Classes sort before functions, and so win over them here.
        known = {plain_name(known): known for known in sorted(dir(home), reverse=True)}
        wanted = plain_name(_SHORT_NAMES.get(name, name))
        if wanted not in known:
            raise UserError(f"Keras has no {name}. {did_you_mean(name, dir(home))}")
        found = getattr(home, known[wanted])
    if not inspect.isclass(found):
        if not inspect.isfunction(found):
            return found
        arguments.pop("name", None)
        return functools.update_wrapper(functools.partial(found, **arguments), found)
    try:
        inspect.signature(found).bind(**arguments)
    except TypeError as error:
        raise UserError(
            f"{name}: {error}. Give its arguments as in "
            f"{{{TARGET}:{found.__module__}.{found.__name__},name:value}}."
        ) from None
    made: Any = found(**arguments)
    return made
