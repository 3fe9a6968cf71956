"""Divide Keras's own `train_step` and `test_step` among workers or shards, for a `fit` that has arrays."""

from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf

from orchestrator.compat import keras_fit
from orchestrator.compat.keras_graph import compile_arguments
from orchestrator.data.cache.arrays import ArrayRows
from orchestrator.engine.learning_rates import LearningRates
from orchestrator.engine.sharding.divided_step import DividedStep
from orchestrator.engine.sharding.readers import ShardReader
from orchestrator.engine.sharding.team import Team
from orchestrator.engine.stepper import Stepper
from orchestrator.engine.steps.keras_step import named_by_place
from orchestrator.errors import UserError
from orchestrator.tasks.losses import is_from_keras
from orchestrator.workloads.script.fit.sources import ArraySource, FitSource
from orchestrator.workloads.script.fit.stream import Stream

_MEANS_OVER_ROWS = ("sum_over_batch_size", "mean")


def undividable(cause: str) -> UserError:
    return UserError(
        f"This fit cannot be divided among workers or shards, because {cause}.\n"
        "Leave out device.workers and trainer.shards. They need a fit on arrays, with Keras's own step."
    )


def require_dividable(model: keras.Model, sources: Sequence[FitSource]) -> None:
    """Raise `UserError` for what shows before the step is traced."""
    if keras_fit.strategy_of(model):
        raise undividable("the model has a distribution strategy")
    if not all(isinstance(source, ArraySource) for source in sources):
        raise undividable("its data is not arrays")
    for method in ("train_step", "test_step"):
        if not is_from_keras(getattr(model, method)):
            raise undividable(f"the model has its own {method}")
    for loss in keras.tree.flatten(compile_arguments(model).get("loss")):
        if isinstance(loss, keras.Loss) and loss.reduction not in _MEANS_OVER_ROWS:
            raise undividable(
                f"the loss {loss.name} has reduction={loss.reduction}, and is no mean over rows"
            )


def require_additive_metrics(model: keras.Model, stream: Stream) -> None:
    """Raise `UserError` unless the same rows twice give twice the state, since the shards' are added up."""
    totals = model.metrics_variables
    before = [variable.numpy() for variable in totals]
    batch = stream.source.pack(list(map(tf.convert_to_tensor, stream.peek())))
    x, y, weights = keras.utils.unpack_x_y_sample_weight(batch)
    outputs = model.predict_step((x,))
    model.reset_metrics()
    states = []
    for _ in range(2):
        model.compute_metrics(x, y, outputs, weights)
        states.append([variable.numpy() for variable in totals])
    for variable, old, once, twice in zip(totals, before, *states, strict=True):
        variable.assign(old)
        if not np.allclose(2 * once, twice, rtol=1e-3, equal_nan=True):
            raise undividable(f"the state {variable.path} of a metric is no sum over rows")


def divided_stepper(whole: Stepper, stream: Stream, team: Team, seed: int) -> Stepper[DividedStep]:
    assert isinstance(stream.source, ArraySource)
    reader = ShardReader(ArrayRows(named_by_place(stream.source.whole_arrays())), team.shards, seed=seed)
    return Stepper(
        DividedStep(whole.step.gradients(), reader, team, LearningRates([]), whole.step.most_steps)
    )
