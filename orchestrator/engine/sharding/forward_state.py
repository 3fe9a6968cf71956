"""The variables that a forward pass changes: seeds, moving averages and metrics.

Every shard starts from the same values, so that it does not matter which worker had which shard before.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import tensorflow as tf

from orchestrator.analysis.graph import stateful_random_ops
from orchestrator.compat.tensorflow_cluster import written_handles
from orchestrator.errors import UserError

# Those of Keras's SeedGenerator, of tf.random.Generator, and of tf.random operations.
_RANDOM_STATES = ("seed_generator_state", "StateVar", "random_counter")
Result = TypeVar("Result")


class ForwardState:
    """Holds those variables of a concrete function. Its methods are traced.

    Raises:
        UserError: The function has random state that is in no variable.
    """

    def __init__(self, function: Any) -> None:
        if names := stateful_random_ops(function):
            raise UserError(
                f"The model or the task uses stateful random ops ({', '.join(names)}), which cannot be "
                "divided among workers or shards.\nUse tf.random.stateless_* with the step's seed, "
                "or keras.random with a keras.random.SeedGenerator."
            )
        by_handle = {id(variable.handle): variable for variable in function.variables}
        written: list[Any] = [by_handle.get(id(handle)) for handle in written_handles(function)]
        if any(variable is None for variable in written):
            raise UserError(
                "The model changes a variable through its handle, which cannot be merged over workers or "
                "shards.\nUse the variable's assign."
            )
        self._random = [variable for variable in written if _is_random(variable)]
        self.merged = [variable for variable in written if not _is_random(variable)]
        for variable in self.merged:
            if not (variable.dtype.is_floating or variable.dtype.is_integer):
                raise UserError(
                    f"The model changes {variable.name}, and its {variable.dtype.name} values cannot be "
                    "merged over workers or shards.\nKeep it as a number."
                )

    def isolated(self, seed: tf.Tensor, call: Callable[[], Result]) -> tuple[Result, list[tf.Tensor]]:
        """Return the result of `call` under the random `seed`, and what it added to each of `merged`.

        All variables are left as they were.
        """
        variables = [*self._random, *self.merged]
        before = [variable.read_value() for variable in variables]
        for variable, state in zip(self._random, before, strict=False):
            variable.assign(_reseeded(state, seed))
        # A total starts from 0, or a small addition would be lost in rounding.
        starts = before[len(self._random) :]
        for place, variable in enumerate(self.merged):
            if variable.aggregation == tf.VariableAggregation.SUM:
                starts[place] = variable.assign(tf.zeros_like(starts[place])).read_value()
        result = call()
        changes = [variable.read_value() - start for variable, start in zip(self.merged, starts, strict=True)]
        for variable, value in zip(variables, before, strict=True):
            variable.assign(value)
        return result, changes

    def weights(self, start: tf.Tensor, rows: tf.Tensor, batch_rows: tf.Tensor) -> list[tf.Tensor]:
        """Return how much each change counts, by its `aggregation`, for `rows` rows from `start` on."""
        by_aggregation = {
            tf.VariableAggregation.SUM: rows > 0,
            tf.VariableAggregation.ONLY_FIRST_REPLICA: (rows > 0) & tf.equal(start, 0),
        }
        return [by_aggregation.get(variable.aggregation, rows / batch_rows) for variable in self.merged]

    def add(self, changes: Sequence[tf.Tensor]) -> None:
        """Apply the weighted sums of all shards' changes."""
        for variable, change in zip(self.merged, changes, strict=True):
            exact = tf.round(change) if variable.dtype.is_integer else change
            variable.assign_add(tf.cast(exact, variable.dtype))


def _is_random(variable: tf.Variable) -> bool:
    return variable.dtype.is_integer and any(name in variable.name for name in _RANDOM_STATES)


def _reseeded(state: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    """Return a new state. The generator's own goes into it, which keeps two layers' numbers apart."""
    key = tf.stack([tf.bitcast(seed, tf.int64), tf.reduce_sum(tf.cast(state, tf.int64))])
    return tf.cast(
        tf.random.stateless_uniform(state.shape, key, 0, state.dtype.max // 2, tf.int64), state.dtype
    )
