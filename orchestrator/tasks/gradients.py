"""The default step: descend the gradient of the mean loss, over micro-batches and replicas."""

import contextlib
import operator
from collections.abc import Callable, Collection, Iterable

import keras
import tensorflow as tf

from orchestrator.compat.keras import expects_summed_gradients, undivided_losses
from orchestrator.errors import UserError
from orchestrator.tasks.sums import Measures, Sum, Tensors, row_count, split_measures, with_model_losses
from orchestrator.terminal import warn

Measure = Callable[[Tensors, tf.Tensor, bool], Measures]
Gradients = list[tuple[tf.Tensor, keras.Variable]]


def trainable_variables(models: Iterable[keras.Model]) -> list[keras.Variable]:
    """Return each variable once, also when models share layers."""
    by_id = {id(variable): variable for model in models for variable in model.trainable_variables}
    return list(by_id.values())


def descend(
    measure: Measure,
    models: Collection[keras.Model],
    optimizer: keras.Optimizer,
    batch: Tensors,
    seed: tf.Tensor,
    micro_batches: int,
) -> dict[str, Sum]:
    """Update the models, in a traced step.

    However the batch is divided, only batch normalisation and dropout change the update.
    """
    sums, gradients = mean_gradients(measure, models, optimizer, batch, seed, micro_batches)
    optimizer.apply_gradients(gradients)
    return sums


def mean_gradients(
    measure: Measure,
    models: Collection[keras.Model],
    optimizer: keras.Optimizer,
    batch: Tensors,
    seed: tf.Tensor,
    micro_batches: int,
) -> tuple[dict[str, Sum], Gradients]:
    """Return the batch's sums, and the gradients of its mean loss as the optimizer scales that.

    It is traced.
    """
    variables = trainable_variables(models)
    # The mean is taken over all replicas below, so Keras must not divide by their number too.
    loss_scope = undivided_losses if expects_summed_gradients(optimizer) else contextlib.nullcontext

    def differentiate(part: Tensors, part_seed: tf.Tensor) -> tuple[dict[str, Sum], list[tf.Tensor | None]]:
        with loss_scope(), tf.GradientTape() as tape:
            sums = with_model_losses(split_measures(measure(part, part_seed, True), part)[0], models)
            total, weight = sums["loss"]
            if micro_batches == 1:
                weight = _over_replicas(weight)
            # Always a mean: the gradient of a total could overflow in float16.
            objective = optimizer.scale_loss(total / _positive(weight))
        return sums, _each(tf.convert_to_tensor, tape.gradient(objective, variables))

    if micro_batches == 1:
        sums, gradients = differentiate(batch, seed)
    else:
        sums, gradients = _accumulate(differentiate, batch, seed, micro_batches)
    unused = [
        variable.path for variable, gradient in zip(variables, gradients, strict=True) if gradient is None
    ]
    if len(unused) == len(variables):
        raise UserError(
            "The loss depends on no trainable variable. Check trainer.freeze and the task's loss."
        )
    if unused:
        warn(f"the loss does not depend on {', '.join(unused)}, which will not be trained.")
    return sums, [pair for pair in zip(gradients, variables, strict=True) if pair[0] is not None]


def slice_of(batch: Tensors, index: int, count: int) -> Tensors:
    rows = row_count(batch)
    return {
        name: values[rows * index // count : rows * (index + 1) // count] for name, values in batch.items()
    }


def seed_for_slice(seed: tf.Tensor, index: int) -> tf.Tensor:
    return tf.random.experimental.stateless_fold_in(seed, index)


def _accumulate(
    differentiate: Callable, batch: Tensors, seed: tf.Tensor, count: int
) -> tuple[dict[str, Sum], list]:
    sums: dict[str, Sum] = {}
    totals: list = []
    for index in range(count):
        # One micro-batch after another, or their activations would all be in memory at once.
        with tf.control_dependencies([total for total in totals if total is not None]):
            part = slice_of(batch, index, count)
        part_sums, gradients = differentiate(part, seed_for_slice(seed, index))
        weighted = _each(operator.mul, gradients, [part_sums["loss"].weight] * len(gradients))
        if index:
            sums = tf.nest.map_structure(tf.add, sums, part_sums)
            totals = _each(operator.add, totals, weighted)
        else:
            sums = part_sums
            totals = weighted
    weight = _positive(_over_replicas(sums["loss"].weight))
    return sums, _each(lambda total: total / weight, totals)


def _over_replicas(weight: tf.Tensor) -> tf.Tensor:
    """Return the weight of the whole batch.

    Each replica divides by it, as the optimizer adds their gradients.
    """
    weight = tf.stop_gradient(weight)
    if not tf.distribute.has_strategy():
        return weight
    return tf.distribute.get_replica_context().all_reduce("SUM", weight)


def _positive(weight: tf.Tensor) -> tf.Tensor:
    return tf.stop_gradient(tf.maximum(weight, 1e-12))


def _each(function: Callable, *gradients: list) -> list:
    """Map over the variables' gradients. A variable that has none keeps None."""
    return [None if parts[0] is None else function(*parts) for parts in zip(*gradients, strict=True)]
