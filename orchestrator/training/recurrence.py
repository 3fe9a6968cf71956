"""A quicker loop for Keras's GRU and LSTM layers on a CPU, with the same formulas and variables.

At each position, Keras's loop multiplies the input by its kernel and adds to both kernels' gradients. None of
that has to wait for the position before, so here it is three large products outside the loop.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

States = list[tf.Tensor]  # the output comes first
# The new states, from the cell, the input's product, the output's product and the old states.
Gates = Callable[[Any, tf.Tensor, tf.Tensor, States], States]


@contextlib.contextmanager
def quick_recurrence() -> Iterator[None]:
    """Applies to what is traced inside. Layers with other cells or options keep Keras's loop."""
    keras_loop = keras.layers.RNN.inner_loop

    def inner_loop(layer: Any, sequences: Any, initial_state: Any, mask: Any, training: bool = False) -> Any:
        loop = _quick_loop if _is_supported(layer) else keras_loop
        return loop(layer, sequences, initial_state, mask, training)

    keras.layers.RNN.inner_loop = inner_loop
    try:
        yield
    finally:
        keras.layers.RNN.inner_loop = keras_loop


def _gru(cell: Any, projected: tf.Tensor, recurrent: tf.Tensor, states: States) -> States:
    given, recalled = tf.split(projected, 3, axis=1), tf.split(recurrent, 3, axis=1)
    update = cell.recurrent_activation(given[0] + recalled[0])
    reset = cell.recurrent_activation(given[1] + recalled[1])
    candidate = cell.activation(given[2] + reset * recalled[2])
    return [candidate + update * (states[0] - candidate)]


def _lstm(cell: Any, projected: tf.Tensor, recurrent: tf.Tensor, states: States) -> States:
    admit, keep, candidate, show = tf.split(projected + recurrent, 4, axis=1)
    gate = cell.recurrent_activation
    carry = gate(keep) * states[1] + gate(admit) * cell.activation(candidate)
    return [gate(show) * cell.activation(carry), carry]


_GATES: dict[type, Gates] = {keras.layers.GRUCell: _gru, keras.layers.LSTMCell: _lstm}


def _is_supported(layer: Any) -> bool:
    cell = layer.cell
    return (
        type(cell) in _GATES
        and getattr(cell, "reset_after", True)
        and cell.implementation == 2
        and cell.use_bias
        and not cell.recurrent_dropout
        and cell.compute_dtype == "float32"
        # An activation that is a layer may have weights or random state.
        and not any(isinstance(each, keras.Layer) for each in (cell.activation, cell.recurrent_activation))
        and not layer.unroll
        and not tf.config.list_logical_devices("GPU")
    )


def _quick_loop(layer: Any, sequences: Any, initial_state: Any, mask: Any, training: bool) -> Any:
    cell = layer.cell
    if training and 0 < cell.dropout < 1:
        sequences = sequences * cell.get_dropout_mask(sequences[:, 0])[:, None]

    def by_position(values: tf.Tensor) -> tf.Tensor:
        swapped = tf.transpose(values, [1, 0, 2])
        return tf.reverse(swapped, [0]) if layer.go_backwards else swapped

    present = None
    if mask is not None:
        present = by_position(tf.reshape(tf.cast(mask, tf.bool), [*tf.unstack(tf.shape(sequences)[:2]), 1]))
    kernel, recurrent_kernel, bias = map(
        tf.convert_to_tensor, (cell.kernel, cell.recurrent_kernel, cell.bias)
    )
    input_bias, recurrent_bias = tf.unstack(bias) if bias.shape.rank == 2 else (bias, tf.zeros_like(bias))
    projected = tf.nn.bias_add(tf.tensordot(by_position(sequences), kernel, 1), input_bias)

    def advance(position: tf.Tensor, projected: tf.Tensor, recurrent: tf.Tensor, states: States) -> States:
        new = _GATES[type(cell)](cell, projected, recurrent, states)
        if present is None:
            return new
        return [tf.where(present[position], *pair) for pair in zip(new, states, strict=True)]

    outputs, *states = _scan(advance)(
        projected, recurrent_kernel, recurrent_bias, *tf.nest.flatten(initial_state)
    )
    if present is not None:
        # Otherwise a masked position repeats the output before it, which at the start is zero.
        shown = present if layer.zero_output_for_mask else tf.cumsum(tf.cast(present, tf.int32)) > 0
        outputs = tf.where(shown, outputs, 0.0)
    outputs = tf.ensure_shape(tf.transpose(outputs, [1, 0, 2]), [*sequences.shape[:2], cell.units])
    return outputs[:, -1], outputs, states


def _scan(advance: Callable[..., States]) -> Callable:
    """A function that gives the outputs by position, followed by the last states."""

    @tf.custom_gradient
    def scan(projected: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor, *first: tf.Tensor) -> Any:
        length = tf.shape(projected)[0]

        def arrays(count: int) -> list[tf.TensorArray]:
            return [tf.TensorArray(tf.float32, length) for _ in range(count)]

        def forward(position: tf.Tensor, states: States, kept: list) -> tuple:
            recurrent = tf.nn.bias_add(tf.matmul(states[0], kernel), bias)
            new = advance(position, projected[position], recurrent, states)
            return (
                position + 1,
                _shaped_like(new, states),
                _written(kept, position, [new[0], recurrent, *states]),
            )

        start = (0, list(first), arrays(2 + len(first)))
        _, last, kept = tf.while_loop(lambda position, *_: position < length, forward, start)
        outputs, recurrents, *earlier = (array.stack() for array in kept)

        def gradient(to_outputs: tf.Tensor, *to_last: tf.Tensor) -> list[tf.Tensor]:
            to_outputs, transposed = tf.convert_to_tensor(to_outputs), tf.transpose(kernel)

            def backward(position: tf.Tensor, to_new: States, kept: list) -> tuple:
                sources = projected[position], recurrents[position], [each[position] for each in earlier]
                with tf.GradientTape() as tape:
                    tape.watch(sources)
                    new = advance(position, *sources)
                upstream = [to_new[0] + to_outputs[position], *to_new[1:]]
                to_projected, to_recurrent, to_old = tape.gradient(new, sources, upstream, "zero")
                to_old[0] += tf.matmul(to_recurrent, transposed)
                return (
                    position - 1,
                    _shaped_like(to_old, to_new),
                    _written(kept, position, [to_projected, to_recurrent]),
                )

            end = (length - 1, _shaped_like(list(map(tf.convert_to_tensor, to_last)), last), arrays(2))
            _, to_first, kept = tf.while_loop(lambda position, *_: position >= 0, backward, end)
            to_projected, to_recurrents = (array.stack() for array in kept)
            rows = tf.reshape(to_recurrents, [-1, kernel.shape[1]])
            to_kernel = tf.matmul(tf.reshape(earlier[0], [-1, kernel.shape[0]]), rows, transpose_a=True)
            return [to_projected, to_kernel, tf.reduce_sum(rows, axis=0), *to_first]

        return [outputs, *last], gradient

    return scan


def _written(arrays: list[tf.TensorArray], position: tf.Tensor, values: States) -> list[tf.TensorArray]:
    return [array.write(position, value) for array, value in zip(arrays, values, strict=True)]


def _shaped_like(new: States, old: States) -> States:
    """A loop's variables must keep all that is known of their shapes."""
    for value, model in zip(new, old, strict=True):
        value.set_shape(model.shape)
    return new
