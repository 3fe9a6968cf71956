"""Find the `train_step`, `compute_loss` and the like that a user wrote on a model, and check their use."""

import inspect
from typing import Any

import keras

from orchestrator.compat.keras_graph import compile_arguments
from orchestrator.config.checks import require
from orchestrator.errors import UserError
from orchestrator.tasks.base import Supervised, Task, overrides
from orchestrator.tasks.losses import is_from_keras, keras_name, make_loss, make_metrics, settings_of

_USABLE = ("train_step", "compute_loss", "test_step", "compute_metrics", "compile")
_METHODS = (*_USABLE, "predict_step", "fit", "make_train_function")


def own_methods(task: Task, model: keras.Layer) -> list[str]:
    """Return those of `_METHODS` that the user wrote on `model`, and that the run does not ignore."""
    if not isinstance(model, keras.Model):
        return []
    names = (name for name in _METHODS if name not in task.ignore_methods)
    return [name for name in names if not is_from_keras(getattr(model, name))]


def is_dividable(task: Task) -> bool:
    """Return whether the task's step only descends a loss, which micro-batches and shards can share."""
    own = own_methods(task, task.model)
    return not overrides(task, "train_step") or ("compute_loss" in own and "train_step" not in own)


def usable_methods(task: Task, micro_batches: int) -> list[str]:
    """Return the own methods of the task's model. If there are any, the task is a `Supervised` one.

    Raises:
        UserError: What a method, or the way that a model was compiled, means for this run is not known.
    """
    is_valid = all(name in _METHODS for name in task.ignore_methods)
    require(is_valid, "task.ignore_methods", task.ignore_methods, f"a list of some of {', '.join(_METHODS)}")
    for model in task.models.values():
        own = own_methods(task, model)
        if "compile" not in task.ignore_methods and (found := _disagreement(task, model)):
            raise refusal(task, model, ["compile"], found)
        if own and not (isinstance(task, Supervised) and _is_plain(task)):
            raise refusal(task, model, own, f"how {type(task).__name__} should call that is not known")
        if unusable := [name for name in own if name not in _USABLE]:
            raise refusal(task, model, unusable, "a run trains and predicts without calling that")
        if "train_step" in own and micro_batches > 1:
            raise refusal(task, model, ["train_step"], "trainer.accumulate cannot divide that")
    return own_methods(task, task.model)


def refusal(task: Task, model: keras.Layer, names: list[str], cause: str) -> UserError:
    ignored = [*task.ignore_methods, *names]
    setting = f"'task.ignore_methods=[{','.join(ignored)}]'"
    has = f"has its own {' and '.join(names)}"
    if names == ["compile"] and is_from_keras(model.compile):
        has = "is already compiled"
    return UserError(
        f"The model {type(model).__name__} {has}, and {cause}.\n"
        f"To go on without {'it' if len(names) == 1 else 'them'}, set {setting}. "
        "To train as fit does, call fit in a script: python -m orchestrator run SCRIPT.py"
    )


def _is_plain(task: Supervised) -> bool:
    """Return whether the task trains on nothing but the loss that it would compile the model with."""
    owner = next(each for each in type(task).__mro__ if "fit_losses" in vars(each))
    has_own_measure = type(task).measure is not vars(owner).get("measure")
    return len(task.models) == 1 and not has_own_measure and not overrides(task, "train_step")


def _disagreement(task: Task, model: keras.Layer) -> str | None:
    """Say how a model that arrives compiled differs from the config, if it does."""
    optimizer = getattr(model, "optimizer", None)
    if isinstance(optimizer, keras.Optimizer):
        ours = task.optimizers.values()
        if any(optimizer is each for each in ours):
            return None  # the task compiled it
        if _settings(optimizer) not in map(_settings, ours) or int(optimizer.iterations):
            rate = float(optimizer.learning_rate)
            return f"its {type(optimizer).__name__} at rate {rate:.3g} is not the config's optimizer"
    given = compile_arguments(model)
    if given.get("loss_weights") or given.get("weighted_metrics"):
        return "it was given loss_weights or weighted_metrics"
    if given.get("loss") and not _is_task_loss(task, given["loss"]):
        return f"its loss {_name(given['loss'])} differs from task.loss"
    logged = [_settings(metric) for metric in getattr(task, "metrics", {}).values()]
    for metric in filter(None, keras.tree.flatten(given.get("metrics"))):
        if _name(metric) in getattr(task, "always_logged", ()):
            continue
        made = metric
        if isinstance(metric, str):
            (made,) = make_metrics([metric]).values()
        if _settings(made) not in logged:
            return f"its metric {_name(metric)} is not in task.metrics"
    return None


def _is_task_loss(task: Task, loss: Any) -> bool:
    if not isinstance(task, Supervised) or keras.tree.is_nested(loss):
        return False
    if isinstance(loss, str) or (inspect.isfunction(loss) and is_from_keras(loss)):
        loss = make_loss(_name(loss))
    if task.loss:
        return _settings(loss) == _settings(task.loss)
    return _settings(loss) in map(_settings, task.default_losses())


def _settings(value: Any) -> tuple[Any, dict[str, Any]]:
    """Return what is equal for optimizers, losses or metrics that compute the same."""
    value = getattr(value, "inner_optimizer", value)
    if not hasattr(value, "get_config"):
        return inspect.unwrap(value), dict(getattr(value, "keywords", settings_of(value)))
    # A task finds out for itself whether the model gives logits.
    unimportant = ("name", "dtype", "from_logits")
    return type(value), {key: each for key, each in value.get_config().items() if key not in unimportant}


def _name(choice: Any) -> str:
    if isinstance(choice, str):
        return choice
    return keras_name(choice)
