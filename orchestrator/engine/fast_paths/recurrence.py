"""A quicker loop for Keras's GRU and LSTM layers on a CPU, with the same formulas and variables.

At each position, Keras's loop multiplies the input by its kernel and adds to both kernels' gradients. None of
that has to wait for the position before, so here it is three large products outside the loop.
"""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from orchestrator.engine.fast_paths.scan import States, scan


def _gru(cell: Any, projected: tf.Tensor, recurrent: tf.Tensor, states: States) -> States:
    from_input = tf.split(projected, 3, axis=1)
    from_state = tf.split(recurrent, 3, axis=1)
    update_gate = cell.recurrent_activation(from_input[0] + from_state[0])
    reset_gate = cell.recurrent_activation(from_input[1] + from_state[1])
    candidate = cell.activation(from_input[2] + reset_gate * from_state[2])
    return [candidate + update_gate * (states[0] - candidate)]


def _lstm(cell: Any, projected: tf.Tensor, recurrent: tf.Tensor, states: States) -> States:
    input_gate, forget_gate, candidate, output_gate = tf.split(projected + recurrent, 4, axis=1)
    gate = cell.recurrent_activation
    carry = gate(forget_gate) * states[1] + gate(input_gate) * cell.activation(candidate)
    return [gate(output_gate) * cell.activation(carry), carry]


# Each gives the new states, from the cell, the input's product, the output's product and the old states.
_GATES = {keras.layers.GRUCell: _gru, keras.layers.LSTMCell: _lstm}


def is_supported(layer: Any) -> bool:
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
    )


def inner_loop(
    keras_loop: Callable, layer: Any, sequences: Any, initial_state: Any, mask: Any, training: bool = False
) -> Any:
    """Stand in for `keras.layers.RNN.inner_loop`."""
    if not is_supported(layer):
        return keras_loop(layer, sequences, initial_state, mask, training)
    cell = layer.cell
    sequences = tf.cast(sequences, tf.float32)
    if training and 0 < cell.dropout < 1:
        sequences = sequences * cell.get_dropout_mask(sequences[:, 0])[:, None]

    def by_position(values: tf.Tensor) -> tf.Tensor:
        swapped = tf.transpose(values, [1, 0, 2])
        if layer.go_backwards:
            return tf.reverse(swapped, [0])
        return swapped

    present = None
    if mask is not None:
        present = by_position(tf.reshape(tf.cast(mask, tf.bool), [*tf.unstack(tf.shape(sequences)[:2]), 1]))
    kernel = tf.convert_to_tensor(cell.kernel)
    recurrent_kernel = tf.convert_to_tensor(cell.recurrent_kernel)
    input_bias = tf.convert_to_tensor(cell.bias)
    if input_bias.shape.rank == 2:
        input_bias, recurrent_bias = tf.unstack(input_bias)
    else:
        recurrent_bias = tf.zeros_like(input_bias)
    projected = tf.nn.bias_add(tf.tensordot(by_position(sequences), kernel, 1), input_bias)

    def advance(position: tf.Tensor, projected: tf.Tensor, recurrent: tf.Tensor, states: States) -> States:
        new = _GATES[type(cell)](cell, projected, recurrent, states)
        if present is None:
            return new
        return [tf.where(present[position], *pair) for pair in zip(new, states, strict=True)]

    first = tf.nest.flatten(initial_state)
    outputs, states = scan(advance, projected, recurrent_kernel, recurrent_bias, first)
    if present is not None:
        shown = present
        if not layer.zero_output_for_mask:
            # A masked position repeats the output before it, which at the start is zero.
            shown = tf.cumsum(tf.cast(present, tf.int32)) > 0
        outputs = tf.where(shown, outputs, 0.0)
    outputs = tf.ensure_shape(tf.transpose(outputs, [1, 0, 2]), [*sequences.shape[:2], cell.units])
    return outputs[:, -1], outputs, states
