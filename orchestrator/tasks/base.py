"""The protocol between a task and the training loop."""

import dataclasses
import io
import math
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from orchestrator.data.columns.preprocessor import Preprocessor
from orchestrator.data.fields import TARGET, WEIGHT, Field, Rows
from orchestrator.errors import UserError
from orchestrator.tasks.gradients import descend
from orchestrator.tasks.inputs import Choice, InputScaling, choose_input_scaling, model_inputs
from orchestrator.tasks.model_graph import ending_of, logits_of
from orchestrator.tasks.sums import Measures, Tensors


@dataclasses.dataclass
class Evaluation:
    """The argument of a hook, passed after each validation. What the hook logs is recorded when it returns.

    Attributes:
        scores: The validation's scores by name, such as `val/loss`.
        state: The hook's own dict of JSON values. It is kept from call to call, and checkpointed.
    """

    step: int
    epoch: float
    scores: dict[str, float]
    task: "Task"
    state: dict[str, Any]
    is_last: bool = False
    numbers: dict[str, float] = dataclasses.field(default_factory=dict)
    files: dict[str, bytes] = dataclasses.field(default_factory=dict)
    stops: bool = False

    def log(self, name: str, value: float) -> None:
        self.numbers[name] = float(value)

    def log_text(self, name: str, text: str) -> None:
        """Store the text as the artifact `<name>/step-<step>.txt`."""
        self.files[f"{name}/step-{self.step:09d}.txt"] = text.encode()

    def log_image(self, name: str, image: Any) -> None:
        """Store an image as a PNG.

        It holds bytes, or floats from 0 to 1, as [height, width] or [height, width, channels].
        """
        from PIL import Image

        pixels = np.asarray(image)
        if pixels.dtype.kind == "f":
            pixels = np.rint(np.clip(pixels, 0, 1) * 255)
        if pixels.shape[2:] == (1,):
            pixels = pixels[..., 0]
        content = io.BytesIO()
        Image.fromarray(pixels.astype(np.uint8)).save(content, "PNG")
        self.files[f"{name}/step-{self.step:09d}.png"] = content.getvalue()

    def stop(self) -> None:
        """Finish the run at this step, as early stopping does."""
        self.stops = True


@dataclasses.dataclass(frozen=True)
class TaskSetup:
    """What a task builds its models from.

    `make_model(**inferred)` builds the config's model. Besides the config's arguments, the model gets any of
    `inferred`, `input_shapes` and `vocabulary_size` that its signature names. `make_optimizer(**changes)`
    builds the config's optimizer, with some of its arguments changed.
    """

    preprocessor: Preprocessor
    splits: Mapping[str, Rows]
    example: Tensors  # a few training rows
    make_model: Callable[..., keras.Model]
    make_optimizer: Callable[..., keras.Optimizer]

    @property
    def fields(self) -> dict[str, Field]:
        return self.preprocessor.fields


class Task:
    """What is learned. Write `measure` for a loss of your own, or `train_step` for a whole step.

    `build`, `calibrate` and `after_evaluation` run eagerly. The other methods are traced into a graph, with
    the number of rows and the length of text unknown. `seed` is an int32 pair, made from the run's seed and
    the step, for `tf.random.stateless_*`. Every variable that the step uses is checkpointed.
    """

    main_metric = "loss"
    higher_is_better = False
    # False where shapes depend on the values in a batch, so that `trainer.jit=auto` need not try XLA.
    suits_xla = True
    # Numbers that `predict` takes as keyword arguments, with their defaults. A loaded run takes others.
    predict_options: Mapping[str, int | float] = MappingProxyType({})
    # Whether `inputs` scales these. "auto" leaves it to a model that does so itself.
    scale_images: Choice = "auto"
    scale_numbers: Choice = "auto"
    # Those of a model's own methods, such as "train_step", that the run goes without.
    ignore_methods: Sequence[str] = ()
    # Whether the `measure` or `train_step` of this very class uses `weighted`, as `data.weight` needs.
    applies_weights = False
    _input_scaling: InputScaling | None = None

    models: dict[str, keras.Model]
    optimizers: dict[str, keras.Optimizer]

    # The loop sets these before `build`, and before it traces a step.
    fields: dict[str, Field]
    micro_batches = 1

    def build(self, setup: TaskSetup) -> None:
        """Fill `self.models` and `self.optimizers`. The schedule scales the rate of every optimizer."""
        inferred = {}
        if target := setup.fields.get(TARGET):
            inferred["outputs"] = target.outputs
        self.models = {"model": setup.make_model(**inferred)}
        self.optimizers = {"optimizer": setup.make_optimizer()}

    @property
    def model(self) -> keras.Model:
        """Return the first of `self.models`."""
        return next(iter(self.models.values()))

    def inputs(self, batch: Tensors) -> Any:
        """Return the batch as a model takes it: one tensor, or a dict when there are several."""
        return model_inputs(batch, self.fields, self._input_scaling)

    def sample_weights(self, batch: Tensors) -> tf.Tensor | None:
        """Return each row's `data.weight`, or None if the run has none."""
        if has_sample_weights(self):
            return batch[WEIGHT]
        return None

    def weighted(self, losses: tf.Tensor, batch: Tensors) -> tf.Tensor:
        """Multiply `losses`, whose first axis is the rows, by each row's `data.weight`."""
        weights = self.sample_weights(batch)
        if weights is None:
            return losses
        return losses * tf.reshape(tf.cast(weights, losses.dtype), [-1] + [1] * (losses.shape.rank - 1))

    def choose_scaling(self, setup: TaskSetup) -> None:
        """Choose how `inputs` scales, from what the built models do. A second call does nothing.

        Raises:
            UserError: What a model needs cannot be told, or it cannot reach a standardised target.
        """
        if self._input_scaling is not None:
            return
        # Nothing is known of how a task with its own `inputs` feeds its models.
        can_inspect = not overrides(self, "inputs")
        models = [model for model in self.models.values() if can_inspect and model.built]
        self._input_scaling = choose_input_scaling(
            models, setup.preprocessor, setup.example, self.scale_images, self.scale_numbers
        )
        target = self.fields.get(TARGET)
        if self.model in models and target and target.kind == "number" and not overrides(self, "predict"):
            ending = ending_of(self.model, self.inputs(setup.example))
            if ending.is_bounded and ending.width == math.prod(filter(None, target.shape)):
                raise UserError(
                    f"{type(self).__name__} gets a standardised target, and its model gives only "
                    f"{ending.range_in_words}.\nEnd the model in a linear layer, or use task=regression with "
                    "task.loss=mine.loss, or write the task's predict."
                )

    def scaling(self) -> dict[str, Any]:
        """Describe what the weights take and give, as JSON values.

        They suit another run if these are equal.
        """
        chosen = self._input_scaling or InputScaling()
        found = {}
        for name, field in self.fields.items():
            if field.kind == "image":
                found[name] = "0 to 255" if name in chosen.byte_images else "0 to 1"
            elif field.kind == "numbers":
                found[name] = "own units" if chosen.number_units else "standardised"
            elif field.kind == "number":
                found[name] = "standardised"
        return found

    def measure(self, batch: Tensors, seed: tf.Tensor, training: bool) -> Measures:
        """Return `loss` and any metrics, each as a `Sum` or as the batch's mean.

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
        """Return a split's scores, from the means and the per-row tensors that `measure` gave."""
        return means

    def calibrate(self, rows: Mapping[str, np.ndarray]) -> None:
        """Set the task's variables from the per-row arrays of the validation rows, before `scores`."""

    def predict(self, batch: Tensors) -> Tensors:
        """Return per-row outputs for a batch without a target.

        `inference.outputs` reads them by their names.
        """
        output = self._model_output(batch)
        target = self.fields.get(TARGET)
        if target and target.kind == "class" and tf.is_tensor(output) and output.shape[1:] == target.sizes:
            return {"probabilities": tf.nn.softmax(logits_of(output, is_distribution=False))}
        return {"output": output}

    def after_evaluation(self, evaluation: Evaluation) -> None:
        """React to a validation, as a hook does."""

    def _model_output(self, batch: Tensors, training: bool = False) -> Any:
        return self.model(self.inputs(batch), training=training)


class Supervised(Task):
    """A task with one model and one loss, which can therefore call a model's own steps as `fit` does."""

    loss: Any
    always_logged: tuple[str, ...] = ()  # Keras's names for the metrics that need no `task.metrics`
    metric_variables: Sequence[keras.Variable] = ()

    def fit_targets(self, batch: Tensors) -> tuple[tf.Tensor, tf.Tensor | None]:
        """Return the `y` and the training `sample_weight` that `fit` would be given for this batch."""
        raise NotImplementedError

    def fit_losses(self, y: tf.Tensor, output: tf.Tensor) -> tf.Tensor:
        """Return each row's loss, from such a `y` as floats and the model's output."""
        raise NotImplementedError

    def default_losses(self) -> list[keras.Loss]:
        """Return the losses of Keras that equal the task's when `loss` is None."""
        return []


def overrides(task: Task, method: str) -> bool:
    """Whether the task's class, or its model, has replaced the default `method`."""
    return method in vars(task) or getattr(type(task), method) is not getattr(Task, method)


def has_sample_weights(task: Task) -> bool:
    """Whether the run has a `data.weight`."""
    return WEIGHT in task.fields and task.fields[WEIGHT].kind == "weight"


def kind_of_target(fields: Mapping[str, Field]) -> str | None:
    if TARGET not in fields:
        return None
    return fields[TARGET].kind


def count_weights(task: Task) -> int:
    return sum(math.prod(weight.shape) for model in task.models.values() for weight in model.weights)
