"""Adam over the rows of a large table that have ever had a gradient.

The moments of the other rows are zero, so Adam leaves them as they are. Which rows those are is read from
the second moment at each step: a list of our own could go stale when the user loads or sets variables.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import keras
import tensorflow as tf

from orchestrator.analysis.graph import all_nodes

# Below this, a pass over the whole table is a small part of a step, and XLA may do better.
LEAST_VALUES = 1 << 24
# Gathering and scattering a row costs several times what updating it in place does.
_MOST_USED_SHARE = 0.1
_SAMPLED_ROWS = 1024


@dataclass(frozen=True)
class RowGradients:
    """A table's gradient, as one row of values for each lookup."""

    rows: tf.Tensor
    values: tf.Tensor
    # Of a row that is used twice in a batch, Keras squares each gradient unless it is given their sum.
    is_summed: bool

    @classmethod
    def of(cls, gradient: Any) -> Self | None:
        """Return None unless the gradient comes straight from lookups, with no clipping or penalty."""
        if tf.executing_eagerly():
            return None
        if isinstance(gradient, tf.IndexedSlices):
            return cls(gradient.indices, gradient.values, is_summed=False)
        while gradient.op.type in ("Identity", "IdentityN"):
            gradient = gradient.op.inputs[gradient.value_index]
        if gradient.op.type == "UnsortedSegmentSum":
            values, rows, _ = gradient.op.inputs
            if rows.shape.rank == 1:
                return cls(rows, values, is_summed=True)
        return None

    def by_row(self, more_rows: Any = ()) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Return the distinct rows, `more_rows` too, with their gradients and what Adam takes as squares."""
        wanted = [tf.cast(self.rows, tf.int64), tf.convert_to_tensor(more_rows, tf.int64)]
        rows, places = tf.unique(tf.concat(wanted, axis=0))

        def summed(values: tf.Tensor) -> tf.Tensor:
            return tf.math.unsorted_segment_sum(values, places[: tf.size(self.rows)], tf.size(rows))

        gradient = summed(self.values)
        if self.is_summed:
            return rows, gradient, tf.square(gradient)
        return rows, gradient, summed(tf.square(self.values))


def skips_rows(step: Any) -> bool:
    """Return whether a traced step has this fast path, which XLA cannot compile."""
    return any(node.op == "DisableCopyOnRead" for node in all_nodes(step.graph.as_graph_def()))


def suits(optimizer: keras.Optimizer, table: tf.Variable) -> bool:
    return (
        table.shape.rank == 2
        and table.shape.num_elements() >= LEAST_VALUES
        # Then the first moment is as good as zero wherever the second is, and such a row stays where it is.
        and optimizer.beta_2 > optimizer.beta_1**2
        and optimizer.epsilon >= 1e-10
        and not tf.config.list_logical_devices("GPU")
    )


def update_used_rows(
    optimizer: keras.Optimizer,
    gradients: RowGradients,
    variables: Sequence[tf.Variable],
    learning_rate: Any,
    update_all: Callable[[tf.Tensor], None],
) -> None:
    """Update `variables`, the table and its moments. Once many rows are in use, `update_all` takes over."""
    table, _, second = variables

    def update_whole_table() -> None:
        if not gradients.is_summed:
            # `update_all` squares each row's sum, so the difference goes into the moment beforehand.
            rows, gradient, squares = gradients.by_row()
            beta_2 = tf.constant(float(optimizer.beta_2))  # `1 - beta_2` must round as it does there
            difference = (squares - tf.square(gradient)) * ((1 - beta_2) / beta_2)
            _write_rows(second, rows, _rows_of(second, rows) + difference)
        update_all(tf.math.unsorted_segment_sum(gradients.values, gradients.rows, table.shape[0]))

    sample = _rows_of(second, tf.range(0, table.shape[0], table.shape[0] // _SAMPLED_ROWS | 1))
    tf.cond(
        tf.reduce_mean(tf.cast(_is_used(sample), tf.float32)) <= _MOST_USED_SHARE,
        lambda: _update(optimizer, gradients, variables, tf.cast(learning_rate, tf.float32)),
        update_whole_table,
    )


def _is_used(second_moments: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(second_moments, axis=1) != 0


def _update(
    optimizer: keras.Optimizer,
    gradients: RowGradients,
    variables: Sequence[tf.Variable],
    rate: tf.Tensor,
) -> None:
    is_used = _is_used(tf.convert_to_tensor(variables[2]))
    rows, gradient, squares = gradients.by_row(tf.where(is_used)[:, 0])
    weights, first, second = (_rows_of(variable, rows) for variable in variables)
    beta_1 = float(optimizer.beta_1)
    beta_2 = float(optimizer.beta_2)
    step = tf.cast(optimizer.iterations + 1, tf.float32)
    rate *= tf.sqrt(1 - tf.pow(beta_2, step)) / (1 - tf.pow(beta_1, step))
    first += (gradient - first) * (1 - beta_1)
    second += (squares - second) * (1 - beta_2)
    weights -= first * rate / (tf.sqrt(second) + float(optimizer.epsilon))
    for variable, values in zip(variables, (weights, first, second), strict=True):
        _write_rows(variable, rows, values)


# Once a variable has been gathered from or scattered to, TensorFlow copies all of it for each plain read.


def _rows_of(variable: tf.Variable, rows: tf.Tensor) -> tf.Tensor:
    return tf.gather(tf.convert_to_tensor(variable), rows)


def _write_rows(variable: tf.Variable, rows: tf.Tensor, values: tf.Tensor) -> None:
    tf.raw_ops.ResourceScatterUpdate(resource=variable.handle, indices=rows, updates=values)
    tf.raw_ops.DisableCopyOnRead(resource=variable.handle)
