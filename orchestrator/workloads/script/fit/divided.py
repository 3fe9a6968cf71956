"""Keras's own `train_step` and `test_step` on a team of workers or shards, for a `fit` that has arrays."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import keras
import numpy as np
import tensorflow as tf

from orchestrator.compat.keras_graph import compile_arguments
from orchestrator.data.cache.arrays import ArrayRows
from orchestrator.engine.learning_rates import LearningRates
from orchestrator.engine.progress import Progress
from orchestrator.engine.sharding.readers import ShardReader
from orchestrator.engine.sharding.sharded_step import StepParts
from orchestrator.engine.sharding.stepper import ShardedStepper
from orchestrator.engine.sharding.team import Team
from orchestrator.engine.stepper import DeviceBlock
from orchestrator.errors import UserError
from orchestrator.tasks.gradients import Gradients
from orchestrator.tasks.losses import is_from_keras
from orchestrator.tasks.sums import Sum, Tensors, row_count
from orchestrator.workloads.script.fit.sources import ArraySource, FitSource
from orchestrator.workloads.script.fit.stepper import ModelStepper, Steppers
from orchestrator.workloads.script.fit.stream import Stream

_MEANS_OVER_ROWS = ("sum_over_batch_size", "mean")


def undividable(cause: str) -> UserError:
    return UserError(
        f"This fit cannot be divided among workers or shards, because {cause}.\n"
        "Leave out device.workers and trainer.shards. They need a fit on arrays, with Keras's own step."
    )


def require_dividable(model: keras.Model, sources: Sequence[FitSource | None]) -> None:
    """Raises `UserError` for what shows before the step is traced."""
    if not all(source is None or isinstance(source, ArraySource) for source in sources):
        raise undividable("its data is not arrays")
    for method in ("train_step", "test_step"):
        if not is_from_keras(getattr(model, method)):
            raise undividable(f"the model has its own {method}")
    for loss in keras.tree.flatten(compile_arguments(model).get("loss")):
        if isinstance(loss, keras.Loss) and loss.reduction not in _MEANS_OVER_ROWS:
            raise undividable(
                f"the loss {loss.name} has reduction={loss.reduction}, and is no mean over rows"
            )


class DividedStepper(ShardedStepper):
    """Stands in for `whole`, which still builds the model and tells one call of `fit` from another."""

    def __init__(
        self, whole: ModelStepper, model: keras.Model, stream: Stream, team: Team, seed: int, trains: bool
    ) -> None:
        assert isinstance(stream.source, ArraySource)
        self.has_run, self.logs, self.graph_digests = False, dict[str, Any](), whole.graph_digests
        self._whole, self._model, self._trains = whole, model, trains
        self._pack, self._first_batch = stream.source.packer(), stream.peek()
        signature = {
            f"{place:04}": tf.TensorSpec([None, *part.shape[1:]], dtype)
            for place, (part, dtype) in enumerate(zip(self._first_batch, whole.dtypes, strict=True))
        }
        rows = ArrayRows(dict(zip(signature, stream.source.whole_arrays(), strict=True)))
        parts = StepParts(self._differentiate, model.optimizer if trains else None, signature)
        reader = ShardReader(rows, team.shards, seed=seed)
        super().__init__(parts, reader, team, LearningRates([]), whole.capacity, whole.tracing_context)

    def take_batches(self, most: int | None) -> None:
        """Do nothing: the stream already limits the block size, and sharded steps are never padded."""

    def traced_step(self) -> Any:
        """The undivided step, whose variables are this one's too."""
        step = self._whole.traced_step()
        self._require_additive_metrics()
        return step

    def run(self, steps: DeviceBlock, progress: Progress) -> None:
        super().run(steps, progress)
        progress.sums, self.logs = {}, self._model.get_metrics_result()

    def _differentiate(self, batch: Tensors, _seed: object, _parts: int) -> tuple[dict[str, Sum], Gradients]:
        gradients: Gradients = []
        data = self._pack([batch[name] for name in sorted(batch)])
        with self._whole.counters.tracing(f"shard{self._trains}"), self._kept_back(gradients):
            (self._model.train_step if self._trains else self._model.test_step)(data)
        # Keras's metrics have the real loss. This one is finite, because `fit` goes on after a NaN.
        sums = {"loss": Sum(tf.constant(0.0), tf.cast(row_count(batch), tf.float32))}
        return sums, [
            (tf.convert_to_tensor(values), each) for values, each in gradients if values is not None
        ]

    @contextlib.contextmanager
    def _kept_back(self, gradients: Gradients) -> Iterator[None]:
        with mock.patch.object(self._model.optimizer, "apply_gradients", gradients.extend):
            yield

    def _require_additive_metrics(self) -> None:
        """The shards' metrics are added up, so the same rows twice must give twice the state."""
        model, totals = self._model, self._model.metrics_variables
        before = [variable.numpy() for variable in totals]
        x, y, weights = keras.utils.unpack_x_y_sample_weight(
            self._pack(list(map(tf.convert_to_tensor, self._first_batch)))
        )
        outputs, states = model.predict_step((x,)), []
        model.reset_metrics()
        for _ in range(2):
            model.compute_metrics(x, y, outputs, weights)
            states.append([variable.numpy() for variable in totals])
        for variable, old, once, twice in zip(totals, before, *states, strict=True):
            variable.assign(old)
            if not np.allclose(2 * once, twice, rtol=1e-3, equal_nan=True):
                raise undividable(f"the state {variable.path} of a metric is no sum over rows")


class DividedSteppers:
    """Like `Steppers`, for one call of `fit`."""

    def __init__(self, whole: Steppers, model: keras.Model, team: Team, seed: int) -> None:
        self.counters = whole.counters
        self._whole, self._model, self._team, self._seed = whole, model, team, seed
        self._validation: DividedStepper | None = None

    def for_training(self, stream: Stream) -> Any:
        whole = self._whole.for_training(stream)
        return DividedStepper(whole, self._model, stream, self._team, self._seed, trains=True)

    def for_validation(self, stream: Stream) -> Any:
        if self._validation is None:
            whole = self._whole.for_validation(stream)
            self._validation = DividedStepper(
                whole, self._model, stream, self._team, self._seed, trains=False
            )
        return self._validation
