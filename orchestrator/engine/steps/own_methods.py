"""Make a built task train and validate through the Keras methods of its model, if the user has written any.

The run still gives each step its seed and its rate, and averages the logs over its own intervals. The model's
metrics are therefore reset before each batch.
"""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import tensorflow as tf

from orchestrator.compat.keras import replace_optimizer_methods
from orchestrator.compat.keras_graph import compile_arguments, forget_compiled_metrics
from orchestrator.engine.steps.keras_step import update_withheld
from orchestrator.tasks.base import Supervised, Task
from orchestrator.tasks.model_methods import refusal, usable_methods
from orchestrator.tasks.sums import Measures, Tensors, WholeLoss, row_count


def use_model_methods(task: Task, micro_batches: int) -> None:
    """Replace the task's `measure`, and its `train_step` if the model has a say in training.

    Raises:
        UserError: What a method, or the way that a model was compiled, means for this run is not known.
    """
    own = usable_methods(task, micro_batches)
    if not own:
        return
    assert isinstance(task, Supervised)
    steps = _ModelSteps(task, own)
    # Checkpointed with the task, which is how a stored graph finds them.
    task.metric_variables = [variable for metric in steps.metrics for variable in metric.variables]
    task.measure = steps.measure  # type: ignore[method-assign]
    if "train_step" in own or "compute_loss" in own:
        task.train_step = steps.train_step  # type: ignore[method-assign]


class _TaskLoss(keras.Loss):
    """The task's loss, as `compile` takes one."""

    def __init__(self, task: Supervised) -> None:
        super().__init__(name="task_loss", dtype="float32")
        self.call = task.fit_losses


class _ModelSteps:
    """Compiles the task's model, and gives the task's batches to its `train_step` and `test_step`."""

    def __init__(self, task: Supervised, own: list[str]) -> None:
        self._task = task
        self._model = model = task.model
        self._own = own
        self._task_measure = task.measure
        (optimizer,) = task.optimizers.values()
        if "train_step" in own and isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
            raise refusal(task, model, ["train_step"], "it may not scale the loss for mixed_float16")
        self._compile(optimizer)
        if "train_step" in own and any(each is not optimizer for each in _held_optimizers(model)):
            raise refusal(task, model, ["train_step"], "it has an optimizer besides the config's")
        # A model's own `metrics` property may leave out Keras's loss tracker, which comes first here.
        self.metrics = [*keras.Model.metrics.fget(model), *model.metrics]
        for metric in self.metrics:
            if not isinstance(metric, keras.metrics.Mean):
                cause = f"its metric {metric.name} is no mean over the rows, so it belongs in task.metrics"
                raise refusal(task, model, own, cause)

    def train_step(self, batch: Tensors, seed: tf.Tensor) -> Measures:
        if self._task.micro_batches > 1:
            return Task.train_step(self._task, batch, seed)
        return self._train(batch)

    def measure(self, batch: Tensors, seed: tf.Tensor, training: bool) -> Measures:
        if training and "compute_loss" in self._own:
            return self._measure_for_gradients(batch)
        measures = self._task_measure(batch, seed, training)
        if training:
            return measures
        logs = self._validate(batch)
        if "loss" in logs:
            logs["loss"] = _whole_loss(logs["loss"], batch)
        return measures | logs

    def _train(self, batch: Tensors) -> Measures:
        logs = self._logs(self._method("train_step"), self._data(batch, *self._task.fit_targets(batch)))
        if not isinstance(logs, Mapping) or "loss" not in logs:
            raise refusal(self._task, self._model, self._own, 'its step reports no metric named "loss"')
        return dict(logs)

    def _measure_for_gradients(self, batch: Tensors) -> Measures:
        """Run Keras's step as far as its loss, which the run differentiates in micro-batches or shards."""
        losses = []

        def keep(loss: tf.Tensor) -> tf.Tensor:
            losses.append(loss)
            return tf.stop_gradient(loss)

        with update_withheld(self._model), replace_optimizer_methods(self._model.optimizer, scale_loss=keep):
            logs = self._train(batch)
        return logs | {"loss": _whole_loss(losses[0], batch)}

    def _validate(self, batch: Tensors) -> Measures:
        """Return the logs that the model's own methods add to the task's, or put in their place."""
        own = self._own
        targets, _ = self._task.fit_targets(batch)
        data = self._data(batch, targets, self._task.sample_weights(batch))
        # Metrics that only an own train_step updates would read 0 here.
        takes_metrics = "test_step" not in own and ("compute_metrics" in own or "train_step" not in own)
        logs = {}
        if takes_metrics or "compute_loss" in own:
            found = self._logs(keras.Model.test_step.__get__(self._model), data)
            if takes_metrics:
                logs = {name: value for name, value in found.items() if name != "loss"}
            if "compute_loss" in own:
                logs["loss"] = self.metrics[0].result()
        else:
            self._model(data[0], training=False)  # a model that samples moves its seeds on as above
        if "test_step" in own:
            logs |= self._logs(self._model.test_step, data)
        return logs

    def _data(self, batch: Tensors, targets: tf.Tensor, weights: tf.Tensor | None) -> Any:
        return keras.utils.pack_x_y_sample_weight(self._task.inputs(batch), targets, weights)

    def _logs(self, method: Any, data: Any) -> Any:
        for metric in self.metrics:
            metric.reset_state()
        return method(data)

    def _compile(self, optimizer: keras.Optimizer) -> None:
        model = self._model
        loss = _TaskLoss(self._task)
        compile_model = self._method("compile")
        try:
            inspect.signature(compile_model).bind(optimizer=optimizer, loss=loss)
        except TypeError:
            raise refusal(self._task, model, self._own, "its compile takes arguments of its own") from None
        forget_compiled_metrics(model)
        compile_model(optimizer=optimizer, loss=loss)
        given = compile_arguments(model)
        if given.get("optimizer") is not optimizer or given.get("loss") is not loss or given["metrics"]:
            raise refusal(self._task, model, self._own, "its compile chooses an optimizer, loss or metrics")

    def _method(self, name: str) -> Any:
        """Return the model's own method, or Keras's if the run ignores that."""
        if name in self._own:
            return getattr(self._model, name)
        return getattr(keras.Model, name).__get__(self._model)


def _whole_loss(loss: tf.Tensor, batch: Tensors) -> WholeLoss:
    rows = tf.cast(row_count(batch), tf.float32)
    return WholeLoss(tf.reduce_mean(tf.cast(loss, tf.float32)) * rows, rows)


def _held_optimizers(model: keras.Model) -> Iterator[keras.Optimizer]:
    """Yield the optimizers in the model's attributes, also in a list or a dict."""
    for value in vars(model).values():
        held = [value]
        if isinstance(value, dict):
            held = list(value.values())
        elif isinstance(value, list):
            held = value
        yield from (each for each in held if isinstance(each, keras.Optimizer))
