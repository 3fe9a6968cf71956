"""Check that a task's own `train_step` gives the same gradients on several replicas as on one device.

Every replica gets the same few rows, and the one device gets as many copies of them. Batch normalisation then
has the same statistics in both. The gradients are taken as the optimizers receive them, since Adam's update
would hide their scale, and are not applied.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from orchestrator.analysis.graph import PYTHON_OPS, all_nodes
from orchestrator.compat.keras import replace_optimizer_methods
from orchestrator.engine.step_randomness import traced_from_seed
from orchestrator.errors import UserError
from orchestrator.tasks.base import Task
from orchestrator.tasks.gradients import seed_for_slice
from orchestrator.tasks.sums import Tensors, row_count, split_measures

Vectors = dict[str, np.ndarray]  # all that one step has given to each optimizer, by its name

_ROWS = 16  # for each replica
_TOLERANCE = 0.01  # of a gradient's length, for rounding
# With random numbers or half precision only the scale is compared. The usual mistakes change it by 2 or more.
_SCALE_TOLERANCE = 1.4
_STANDARD_ERRORS = 4
_REFERENCE_DRAWS = 4
_DRAWS_IN_A_ROUND = 8
_MOST_ROUNDS = 16
_RANDOM_OPS = ("Random", "TruncatedNormal", "Multinomial", "Shuffle", *PYTHON_OPS)
_HALF_TYPES = (tf.float16.as_datatype_enum, tf.bfloat16.as_datatype_enum)


def compare_with_one_device(
    task: Task,
    strategy: Any,
    signature: Mapping[str, tf.TensorSpec],
    batch: Tensors,
    put_back: Callable[[], None],
) -> list[str]:
    """Compare the step on the strategy's replicas with the step on one device.

    Args:
        batch: A training batch, from which the rows are taken.
        put_back: Restores every variable. It is called last.

    Returns:
        The names of the step's results that are one replica's share of a mean, and not the mean itself.

    Raises:
        UserError: The gradients differ, or the step gives none to the task's optimizers.
    """
    steps = _Steps.of(task, strategy, signature)
    if not steps.on_one_device.structured_outputs["gradients"]:
        raise UserError(
            f"The train_step of {type(task).__name__} uses none of self.optimizers, so nothing sums its "
            "replicas' gradients.\nApply them with one of those, or train on one device."
        )
    count = _ROWS
    while True:
        places = tf.range(count) % row_count(batch)
        rows = {name: tf.gather(values, places) for name, values in batch.items()}
        try:
            _require_same_gradients(task, steps, rows, put_back)
            return _shares(steps, rows)
        except tf.errors.ResourceExhaustedError:
            if count == 1:
                raise
            count //= 2
        finally:
            put_back()


@dataclass(frozen=True)
class _Steps:
    """Two concrete functions of some rows and a seed.

    Each gives `gradients`, a vector for each optimizer, and `means`, what the run would log for the step.
    """

    on_one_device: Any
    on_replicas: Any
    replicas: int

    @classmethod
    def of(cls, task: Task, strategy: Any, signature: Mapping[str, tf.TensorSpec]) -> "_Steps":
        replicas = strategy.num_replicas_in_sync

        def on_one_device(rows: Tensors, seed: tf.Tensor) -> dict[str, Tensors]:
            copies = {name: tf.concat([values] * replicas, axis=0) for name, values in rows.items()}
            with _gradients_withheld(task) as received:
                means = _means_of_step(task, copies, seed)
            return {"gradients": _joined(received), "means": means}

        def on_replicas(rows: Tensors, seed: tf.Tensor) -> dict[str, Tensors]:
            seeds = strategy.experimental_distribute_values_from_function(
                lambda context: seed_for_slice(seed, context.replica_id_in_sync_group)
            )

            def on_replica(own_seed: tf.Tensor) -> Tensors:
                return _means_of_step(task, dict(rows), own_seed)

            with _gradients_withheld(task) as received:
                means = strategy.run(on_replica, (seeds,))
            return {"gradients": _joined(received), "means": strategy.reduce("MEAN", means, axis=None)}

        specs = dict(signature), tf.TensorSpec([2], tf.int32)
        return cls(traced_from_seed(on_one_device, *specs), traced_from_seed(on_replicas, *specs), replicas)

    def are_exact(self) -> bool:
        """Return whether the two should agree but for rounding in single precision."""
        for node in all_nodes(self.on_one_device.graph.as_graph_def()):
            if any(part in node.op for part in _RANDOM_OPS):
                return False
            if "T" in node.attr and node.attr["T"].type in _HALF_TYPES:
                return False
        return True


def _means_of_step(task: Task, rows: Tensors, seed: tf.Tensor) -> Tensors:
    sums, _ = split_measures(task.train_step(rows, seed), rows)
    return {name: total / weight for name, (total, weight) in sums.items()}


@contextlib.contextmanager
def _gradients_withheld(task: Task) -> Iterator[dict[str, list[tf.Tensor]]]:
    """Within this, the task's optimizers sum and collect their gradients, and neither scale nor update."""
    received: dict[str, list[tf.Tensor]] = {}

    def collector(name: str) -> Callable:
        def apply(gradients: Sequence[Any], trainable_variables: Any = None) -> None:
            context = tf.distribute.get_replica_context()
            dense = [tf.convert_to_tensor(each) for each in gradients if each is not None]
            sums = context.all_reduce("SUM", dense)
            if tf.get_static_value(context.replica_id_in_sync_group) == 0:
                received.setdefault(name, []).extend(sums)

        return apply

    with contextlib.ExitStack() as stack:
        for name, optimizer in task.optimizers.items():
            # A scaled loss may overflow in its first steps, and would leave nothing to compare.
            patches = replace_optimizer_methods(
                optimizer, apply=collector(name), scale_loss=lambda loss: loss
            )
            stack.enter_context(patches)
        yield received


def _joined(received: Mapping[str, Sequence[tf.Tensor]]) -> Tensors:
    return {
        name: tf.concat([tf.reshape(tf.cast(each, tf.float32), [-1]) for each in gradients], axis=0)
        for name, gradients in received.items()
        if gradients
    }


def _require_same_gradients(task: Task, steps: _Steps, rows: Tensors, put_back: Callable[[], None]) -> None:
    if steps.are_exact():
        difference = _exact_difference(steps, rows, put_back)
    else:
        difference = _difference_in_scale(steps, rows)
    if difference:
        raise UserError(
            f"The train_step of {type(task).__name__} would train otherwise on {steps.replicas} replicas "
            f"than on one device: {difference}.\nThe replicas' gradients are summed, so differentiate one "
            "replica's share of the loss: use tf.nn.compute_average_loss or a keras.Loss in place of "
            "tf.reduce_mean, and tf.nn.scale_regularization_loss for penalties. Leave clipping to the "
            "optimizer."
        )


def _shares(steps: _Steps, rows: Tensors) -> list[str]:
    """Return the results that agree with one device's once they are multiplied by the number of replicas."""
    seeds = [tf.constant([0, number]) for number in range(_DRAWS_IN_A_ROUND)]
    wanted = [steps.on_one_device(rows, seed)["means"] for seed in seeds]
    found = [steps.on_replicas(rows, seed)["means"] for seed in seeds]
    names = []
    for name in wanted[0]:
        sign = math.copysign(1, wanted[0][name])
        samples = _Samples(
            wanted=[sign * float(means[name]) for means in wanted],
            found=[sign * float(means[name]) * steps.replicas for means in found],
        )
        if samples.surely_agree():
            names.append(name)
    return names


def _exact_difference(steps: _Steps, rows: Tensors, put_back: Callable[[], None]) -> str | None:
    wanted = _draw(steps.on_one_device, rows, 0)
    put_back()
    found = _draw(steps.on_replicas, rows, 0)
    for name, vector in wanted.items():
        length = np.linalg.norm(vector)
        distance = np.linalg.norm(found[name] - vector)
        if length > 0 and distance > _TOLERANCE * length:
            ratio = np.linalg.norm(found[name]) / length
            return f"the gradient for {name} is {distance / length:.0%} off, and {ratio:.2f} times as long"
    return None


def _difference_in_scale(steps: _Steps, rows: Tensors) -> str | None:
    """Compare how far the gradients reach along one direction, where noise averages out over the draws."""
    direction = _draw(steps.on_one_device, rows, 0)
    for number in range(1, _REFERENCE_DRAWS):
        for name, vector in _draw(steps.on_one_device, rows, number).items():
            direction[name] = direction[name] + vector
    samples = {name: _Samples([], []) for name in direction}
    number = _REFERENCE_DRAWS
    for _ in range(_MOST_ROUNDS):
        for _ in range(_DRAWS_IN_A_ROUND):
            number += 1
            for name, vector in _draw(steps.on_one_device, rows, number).items():
                samples[name].wanted.append(float(vector @ direction[name]))
            for name, vector in _draw(steps.on_replicas, rows, number).items():
                samples[name].found.append(float(vector @ direction[name]))
        for name, each in samples.items():
            if each.surely_differ():
                return f"the gradient for {name} is about {each.ratio():.1f} times as long"
        if all(each.surely_agree() for each in samples.values()):
            break
    return None


@dataclass(frozen=True)
class _Samples:
    """A number for each draw: `wanted` on one device, and `found` on the replicas."""

    wanted: list[float]
    found: list[float]

    def ratio(self) -> float:
        return float(np.mean(self.found) / np.mean(self.wanted))

    def surely_differ(self) -> bool:
        if not _surely_above(self.wanted, self.wanted, 0):
            return False  # the noise hides the gradient
        is_longer = _surely_above(self.found, self.wanted, _SCALE_TOLERANCE)
        is_shorter = _surely_above(self.wanted, self.found, _SCALE_TOLERANCE)
        return is_longer or is_shorter

    def surely_agree(self) -> bool:
        is_not_longer = _surely_above(self.wanted, self.found, 1 / _SCALE_TOLERANCE)
        is_not_shorter = _surely_above(self.found, self.wanted, 1 / _SCALE_TOLERANCE)
        return is_not_longer and is_not_shorter


def _surely_above(first: list[float], second: list[float], factor: float) -> bool:
    """Return whether the mean of `first` exceeds `factor` times that of `second` by more than chance."""
    variance = np.var(first, ddof=1) + factor**2 * np.var(second, ddof=1)
    standard_error = math.sqrt(variance / len(first))
    return bool(np.mean(first) - factor * np.mean(second) > _STANDARD_ERRORS * standard_error)


def _draw(step: Any, rows: Tensors, number: int) -> Vectors:
    gradients = step(rows, tf.constant([0, number]))["gradients"]
    return {name: vector.numpy() for name, vector in gradients.items()}
