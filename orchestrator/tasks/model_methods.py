"""Use the `train_step`, `compute_loss` and the like that a user wrote on a model, or say why not."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import tensorflow as tf

from orchestrator.compat.keras_graph import compile_arguments, forget_compiled_metrics
from orchestrator.config.checks import require
from orchestrator.errors import UserError
from orchestrator.tasks.base import Supervised, Task, overrides
from orchestrator.tasks.losses import is_from_keras, keras_name, make_loss, make_metrics, settings_of
from orchestrator.tasks.sums import Measures, Tensors, WholeLoss, row_count

_TRAINING = ("train_step", "compute_loss")
_USABLE = (*_TRAINING, "test_step", "compute_metrics", "compile")
_METHODS = (*_USABLE, "predict_step", "fit", "make_train_function")


def own_methods(task: Task, model: keras.Layer) -> list[str]:
    """Those of `_METHODS` that the user wrote on `model`, and that the run does not ignore."""
    if not isinstance(model, keras.Model):
        return []
    names = (name for name in _METHODS if name not in task.ignore_methods)
    return [name for name in names if not is_from_keras(getattr(model, name))]


def use_model_methods(task: Task, replicas: int, micro_batches: int) -> None:
    """Make a built task step and validate through its model's own methods, if it has any.

    Raises:
        UserError: What a method, or the way that a model was compiled, means for this run is not known.
    """
    is_valid = all(name in _METHODS for name in task.ignore_methods)
    require(is_valid, "task.ignore_methods", task.ignore_methods, f"a list of some of {', '.join(_METHODS)}")
    for model in task.models.values():
        own = own_methods(task, model)
        if "compile" not in task.ignore_methods and (found := _disagreement(task, model)):
            raise _refusal(task, model, ["compile"], found)
        if not own:
            continue
        if not (isinstance(task, Supervised) and _is_plain(task)):
            raise _refusal(task, model, own, f"how {type(task).__name__} should call that is not known")
        if unusable := [name for name in own if name not in _USABLE]:
            raise _refusal(task, model, unusable, "a run trains and predicts without calling that")
        if replicas > 1:
            raise _refusal(task, model, own, "that cannot be divided among replicas (device=multi_gpu)")
        if (training := [name for name in own if name in _TRAINING]) and micro_batches > 1:
            raise _refusal(task, model, training, "trainer.accumulate cannot divide that")
        steps = _ModelSteps(task, own)
        # Checkpointed with the task, which is how a stored graph finds them.
        task.metric_variables = [variable for metric in steps.metrics for variable in metric.variables]
        task.measure = steps.measure  # type: ignore[method-assign]
        if training:
            task.train_step = steps.train_step  # type: ignore[method-assign]


class _TaskLoss(keras.Loss):
    """The task's loss, as `compile` takes one."""

    def __init__(self, task: Supervised) -> None:
        super().__init__(name="task_loss", dtype="float32")
        self.call = task.fit_losses


class _ModelSteps:
    """Compiles the task's model, and calls it as `fit` does."""

    def __init__(self, task: Supervised, own: list[str]) -> None:
        self._task, self._model, self._own, self._measure = task, task.model, own, task.measure
        (optimizer,) = task.optimizers.values()
        if "train_step" in own and isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
            raise _refusal(task, task.model, ["train_step"], "it may not scale the loss for mixed_float16")
        self._compile(optimizer)
        if "train_step" in own and any(each is not optimizer for each in _optimizers_of(task.model)):
            raise _refusal(task, task.model, ["train_step"], "it has an optimizer besides the config's")
        # A model's own `metrics` property may leave out Keras's loss tracker.
        self.metrics = [*keras.Model.metrics.fget(task.model), *task.model.metrics]
        for metric in self.metrics:
            if not isinstance(metric, keras.metrics.Mean):
                cause = f"its metric {metric.name} is no mean over the rows, so it belongs in task.metrics"
                raise _refusal(task, task.model, own, cause)

    def train_step(self, batch: Tensors, seed: tf.Tensor) -> Measures:
        y, weights = self._task.fit_targets(batch)
        data = (self._task.inputs(batch), y, *([] if weights is None else [weights]))
        self._reset_metrics()
        logs = self._method("train_step")(data)
        if not isinstance(logs, Mapping) or "loss" not in logs:
            raise _refusal(self._task, self._model, self._own, 'its step reports no metric named "loss"')
        return dict(logs)

    def measure(self, batch: Tensors, seed: tf.Tensor, training: bool) -> Measures:
        measures = self._measure(batch, seed, training)
        if training:
            return measures
        model, own, x, y = self._model, self._own, self._task.inputs(batch), self._task.fit_targets(batch)[0]
        output, logs, weights = model(x, training=False), {}, self._task.sample_weights(batch)
        self._reset_metrics()
        if "compute_loss" in own:
            takes_training = "training" in inspect.signature(model.compute_loss).parameters
            logs["loss"] = model.compute_loss(
                x, y, output, weights, **({"training": False} if takes_training else {})
            )
        if "test_step" in own:
            self._reset_metrics()
            logs |= model.test_step((x, y, *([] if weights is None else [weights])))
        # Metrics that only an own train_step updates would read 0 here.
        elif "compute_metrics" in own or "train_step" not in own:
            found = model.compute_metrics(x, y, output, weights)
            logs |= {name: value for name, value in found.items() if name != "loss"}
        if "loss" in logs:
            rows = tf.cast(row_count(batch), tf.float32)
            logs["loss"] = WholeLoss(tf.reduce_mean(tf.cast(logs["loss"], tf.float32)) * rows, rows)
        return measures | logs

    def _compile(self, optimizer: keras.Optimizer) -> None:
        model, loss = self._model, _TaskLoss(self._task)
        compile_model = self._method("compile")
        signature = inspect.signature(compile_model)
        try:
            signature.bind(optimizer=optimizer, loss=loss)
        except TypeError:
            raise _refusal(self._task, model, self._own, "its compile takes arguments of its own") from None
        forget_compiled_metrics(model)
        compile_model(optimizer=optimizer, loss=loss)
        given = compile_arguments(model)
        if given.get("optimizer") is not optimizer or given.get("loss") is not loss or given["metrics"]:
            raise _refusal(self._task, model, self._own, "its compile chooses an optimizer, loss or metrics")

    def _method(self, name: str) -> Any:
        """The model's own, or Keras's if the run ignores that."""
        return (
            getattr(self._model, name)
            if name in self._own
            else getattr(keras.Model, name).__get__(self._model)
        )

    def _reset_metrics(self) -> None:
        """So that each gives this batch's value, which the run averages over its own intervals."""
        for metric in self.metrics:
            metric.reset_state()


def _optimizers_of(model: keras.Model) -> Iterator[keras.Optimizer]:
    """Those in its attributes, also in a list or a dict."""
    for value in vars(model).values():
        held = value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]
        yield from (each for each in held if isinstance(each, keras.Optimizer))


def _is_plain(task: Supervised) -> bool:
    """Whether the task trains on nothing but the loss that it would compile the model with."""
    owner = next(each for each in type(task).__mro__ if "fit_losses" in vars(each))
    has_own_measure = type(task).measure is not vars(owner).get("measure")
    return len(task.models) == 1 and not has_own_measure and not overrides(task, "train_step")


def _disagreement(task: Task, model: keras.Layer) -> str | None:
    """How a model that arrives compiled differs from the config."""
    given, optimizer = compile_arguments(model), getattr(model, "optimizer", None)
    if isinstance(optimizer, keras.Optimizer):
        ours = task.optimizers.values()
        if any(optimizer is each for each in ours):
            return None  # the task compiled it
        if _settings(optimizer) not in map(_settings, ours) or int(optimizer.iterations):
            rate = float(optimizer.learning_rate)
            return f"its {type(optimizer).__name__} at rate {rate:.3g} is not the config's optimizer"
    if given.get("loss_weights") or given.get("weighted_metrics"):
        return "it was given loss_weights or weighted_metrics"
    if given.get("loss") and not _is_task_loss(task, given["loss"]):
        return f"its loss {_name(given['loss'])} differs from task.loss"
    logged = [_settings(metric) for metric in getattr(task, "metrics", {}).values()]
    for metric in filter(None, keras.tree.flatten(given.get("metrics"))):
        if _name(metric) in getattr(task, "always_logged", ()):
            continue
        made = make_metrics([metric]).popitem()[1] if isinstance(metric, str) else metric
        if _settings(made) not in logged:
            return f"its metric {_name(metric)} is not in task.metrics"
    return None


def _is_task_loss(task: Task, loss: Any) -> bool:
    if not isinstance(task, Supervised) or keras.tree.is_nested(loss):
        return False
    if isinstance(loss, str) or (inspect.isfunction(loss) and is_from_keras(loss)):
        loss = make_loss(_name(loss))
    wanted = [task.loss] if task.loss else task.default_losses()
    return _settings(loss) in map(_settings, wanted)


def _settings(value: Any) -> tuple[Any, dict[str, Any]]:
    """Equal for optimizers, losses or metrics that compute the same."""
    value = getattr(value, "inner_optimizer", value)
    if not hasattr(value, "get_config"):
        return inspect.unwrap(value), dict(getattr(value, "keywords", settings_of(value)))
    # A task finds out for itself whether the model gives logits.
    unimportant = ("name", "dtype", "from_logits")
    return type(value), {key: each for key, each in value.get_config().items() if key not in unimportant}


def _name(choice: Any) -> str:
    return choice if isinstance(choice, str) else keras_name(choice)


def _refusal(task: Task, model: keras.Layer, names: list[str], cause: str) -> UserError:
    ignored = [*task.ignore_methods, *names]
    setting = f"'task.ignore_methods=[{','.join(ignored)}]'"
    if "ignore_methods" not in inspect.signature(type(task)).parameters:
        setting = f"ignore_methods = {ignored} in the class {type(task).__name__}"
    is_compiled = names == ["compile"] and is_from_keras(model.compile)
    has = "is already compiled" if is_compiled else f"has its own {' and '.join(names)}"
    return UserError(
        f"The model {type(model).__name__} {has}, and {cause}.\n"
        f"To go on without {'it' if len(names) == 1 else 'them'}, set {setting}. "
        "To train as fit does, call fit in a script: python -m orchestrator run SCRIPT.py"
    )
