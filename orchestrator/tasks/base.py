"""The protocol between a task and the training loop."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import keras
import tensorflow as tf

from orchestrator.config.conventions import LATEST
from orchestrator.data.fields import TARGET, Field, Rows
from orchestrator.errors import UserError
from orchestrator.tasks.evaluation_event import Evaluation
from orchestrator.tasks.gradients import descend
from orchestrator.tasks.inputs import model_inputs
from orchestrator.tasks.logits import logits_of
from orchestrator.tasks.sums import Measures, Tensors

if TYPE_CHECKING:
    from orchestrator.data.preprocessor import Preprocessor


@dataclass(frozen=True)
class TaskSetup:
    """What a task builds its models from.

    `make_model(**offers)` builds the config's model. Besides the config's arguments, the model gets those
    that it names among the offers, `input_shapes` and `vocabulary_size`. `make_optimizer(**changes)` builds
    the config's optimizer, with some of its arguments changed.
    """

    preprocessor: "Preprocessor"
    splits: Mapping[str, Rows]
    example: Tensors  # a few training rows
    make_model: Callable[..., keras.Model]
    make_optimizer: Callable[..., keras.Optimizer]

    @property
    def fields(self) -> dict[str, Field]:
        return self.preprocessor.fields


class Task:
    """What is learned. Write `measure` for a loss of your own, or `train_step` for a whole step.

    `build` and `after_evaluation` run eagerly. The other methods are traced into a graph, with the number
    of rows and the length of text unknown. `seed` is an int32 pair, made from the run's seed and the step,
    for `tf.random.stateless_*`. Every variable that the step uses is checkpointed.
    """

    main_metric = "loss"
    higher_is_better = False
    # False where shapes depend on the values in a batch, so that `trainer.jit=auto` need not try XLA.
    suits_xla = True
    # Numbers that `predict` takes as keyword arguments, with their defaults. A loaded run takes others.
    predict_options: Mapping[str, int | float] = MappingProxyType({})

    models: dict[str, keras.Model]
    optimizers: dict[str, keras.Optimizer]

    # The loop sets these before `build`, and before it traces a step.
    fields: dict[str, Field]
    conventions = LATEST
    micro_batches = 1

    def build(self, setup: TaskSetup) -> None:
        """Fill `self.models` and `self.optimizers`. The schedule scales the rate of every optimizer."""
        offers = {}
        if target := setup.fields.get(TARGET):
            offers["outputs"] = target.sizes[0] if target.sizes else (target.shape or (1,))[-1]
        self.models = {"model": setup.make_model(**offers)}
        self.optimizers = {"optimizer": setup.make_optimizer()}

    @property
    def model(self) -> keras.Model:
        """The first of `self.models`."""
        return next(iter(self.models.values()))

    def inputs(self, batch: Tensors) -> Any:
        """The batch as a model takes it: one tensor, or a dict when there are several."""
        return model_inputs(batch, self.fields)

    def measure(self, batch: Tensors, seed: tf.Tensor, training: bool) -> Measures:
        """`loss` and any metrics, each as a `Sum` or as the batch's mean.

        A tensor with one entry for each row is gathered over the whole split for `scores`. The models' own
        regularisation losses are added to `loss` for you. A task without this method is not validated.
        """
        raise UserError(
            f"{type(self).__name__} must define measure(batch, seed, training) or train_step(batch, seed)."
        )

    def train_step(self, batch: Tensors, seed: tf.Tensor) -> Measures:
        """Update the models, and return `loss` and whatever else should be logged under `train/`."""
        (optimizer,) = self.optimizers.values()
        return descend(self.measure, self.models.values(), optimizer, batch, seed, self.micro_batches)

    def scores(self, means: Tensors, rows: Tensors) -> Tensors:
        """A split's scores, from the means and the per-row tensors that `measure` gave."""
        return means

    def predict(self, batch: Tensors) -> Tensors:
        """Per-row outputs for a batch that has no target. `inference.outputs` reads them by their names."""
        output, target = self.model(self.inputs(batch), training=False), self.fields.get(TARGET)
        if target and target.kind == "class" and tf.is_tensor(output) and output.shape[1:] == target.sizes:
            return {"probabilities": tf.nn.softmax(logits_of(output, is_distribution=False))}
        return {"output": output}

    def after_evaluation(self, evaluation: Evaluation) -> None:
        """The task's own hook."""


def overrides(task: Task, method: str) -> bool:
    return getattr(type(task), method) is not getattr(Task, method)


def count_weights(task: Task) -> int:
    return sum(math.prod(weight.shape) for model in task.models.values() for weight in model.weights)
