"""A recurrence over positions, with a gradient that takes the kernel's part in one product at the end."""

from collections.abc import Callable

import tensorflow as tf

States = list[tf.Tensor]  # the output comes first
# The new states, from the position, its input, `output @ kernel + bias` and the old states.
Advance = Callable[[tf.Tensor, tf.Tensor, tf.Tensor, States], States]


def scan(
    advance: Advance, inputs: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor, first: States
) -> tuple[tf.Tensor, States]:
    """Return the outputs by position, and the last states. `advance` must use no other weights."""
    differentiable = tf.custom_gradient(lambda *tensors: _with_gradient(advance, *tensors))
    outputs, *last = differentiable(inputs, kernel, bias, *first)
    return outputs, last


def _with_gradient(
    advance: Advance, inputs: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor, *first: tf.Tensor
) -> tuple[list[tf.Tensor], Callable]:
    positions = tf.range(tf.shape(inputs)[0])

    def forward(position: tf.Tensor, states: States) -> tuple[States, list[tf.Tensor]]:
        product = tf.nn.bias_add(tf.matmul(states[0], kernel), bias)
        new = advance(position, inputs[position], product, states)
        return new, [new[0], product, *states]

    last, (outputs, products, *earlier) = _walk(forward, positions, list(first), 2 + len(first))

    def gradient(d_outputs: tf.Tensor, *d_last: tf.Tensor) -> list[tf.Tensor]:
        d_outputs, *d_states = map(tf.convert_to_tensor, (d_outputs, *d_last))
        transposed = tf.transpose(kernel)

        def backward(position: tf.Tensor, d_new: States) -> tuple[States, list[tf.Tensor]]:
            sources = inputs[position], products[position], [states[position] for states in earlier]
            with tf.GradientTape() as tape:
                tape.watch(sources)
                new = advance(position, *sources)
            upstream = [d_new[0] + d_outputs[position], *d_new[1:]]
            d_input, d_product, d_old = tape.gradient(new, sources, upstream, "zero")
            d_old[0] += tf.matmul(d_product, transposed)
            return d_old, [d_input, d_product]

        d_first, (d_inputs, d_products) = _walk(backward, positions[::-1], d_states, 2)
        rows = tf.reshape(d_products, [-1, kernel.shape[1]])
        d_kernel = tf.matmul(tf.reshape(earlier[0], [-1, kernel.shape[0]]), rows, transpose_a=True)
        return [d_inputs, d_kernel, tf.reduce_sum(rows, axis=0), *d_first]

    return [outputs, *last], gradient


def _walk(step: Callable, positions: tf.Tensor, states: States, count: int) -> tuple[States, list[tf.Tensor]]:
    """Loop over `step(position, states)`, which gives new states and `count` tensors to stack by position."""
    length = tf.size(positions)

    def body(index: tf.Tensor, states: States, arrays: list[tf.TensorArray]) -> tuple:
        position = positions[index]
        new, kept = step(position, states)
        for value, old in zip(new, states, strict=True):
            value.set_shape(old.shape)
        arrays = [array.write(position, value) for array, value in zip(arrays, kept, strict=True)]
        return index + 1, new, arrays

    start = (0, states, [tf.TensorArray(tf.float32, length) for _ in range(count)])
    # XLA needs `maximum_iterations` when a second tape is watching.
    _, states, arrays = tf.while_loop(lambda *_: True, body, start, maximum_iterations=length)
    return states, [array.stack() for array in arrays]
