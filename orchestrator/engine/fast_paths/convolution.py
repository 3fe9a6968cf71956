"""A convolution's gradients by other operations, where oneDNN's kernel for them is slow."""

import itertools
from typing import Any

import tensorflow as tf

from orchestrator.compat.patches import Patches
from orchestrator.compat.tensorflow import replace_gradient_operations, uses_onednn
from orchestrator.runtime.devices.cpu import has_only_avx2
from orchestrator.runtime.devices.ordered_sums import has_ordered_sums

_SIZE = 3  # of the kernel
_MARGINS = {b"SAME": 1, b"VALID": 0}
# Measured: with fewer channels, or more, or with AVX-512, the products are no quicker.
_CHANNELS = (32, 48, 64)
_LEAST_FILTERS = 32
_MOST_WORK = 1.2  # the products also run over the padding


def use_quick_gradients(patches: Patches) -> None:
    """Use these gradients in a run with ordered sums. They add in another order than TensorFlow's."""
    if has_ordered_sums() and uses_onednn():
        replace_gradient_operations(patches, bias_gradient, kernel_gradient)


def bias_gradient(out_backprop: tf.Tensor, data_format: bytes | None = None, **options: Any) -> tf.Tensor:
    """Take the gradient from a flat tensor, which TensorFlow does not fuse into the kernel's gradient."""
    shape = out_backprop.shape
    if _is_traced_float32(out_backprop) and data_format == b"NHWC" and shape.rank == 4 and shape[-1]:
        out_backprop = _flat(out_backprop)
    return tf.raw_ops.BiasAddGrad(out_backprop=out_backprop, data_format=data_format, **options)


def kernel_gradient(
    input: tf.Tensor, filter_sizes: Any, out_backprop: tf.Tensor, **options: Any
) -> tf.Tensor:
    """Compute the kernel's gradient by one matrix product for each place in the kernel.

    With the pixels of all images in one column, a pixel's neighbour is a fixed number of rows away. Each
    product then reads a slice, and no patches are copied.
    """
    stock = tf.raw_ops.Conv2DBackpropFilter(
        input=input, filter_sizes=filter_sizes, out_backprop=out_backprop, **options
    )
    if not _suits_products(stock):
        return stock
    # One line of zeros serves as the border of the image before it too.
    margin = _MARGINS[stock.op.get_attr("padding")]
    width = input.shape[2] + margin
    spare = _SIZE - 1 - margin
    pixels = _flat(tf.pad(input, [[0, 0], [margin, 0], [margin, 0], [0, 0]]))
    pixels = tf.pad(pixels, [[0, (_SIZE - 1) * (width + 1)], [0, 0]])
    gradients = _flat(tf.pad(out_backprop, [[0, 0], [0, spare], [0, spare], [0, 0]]))
    starts = (row * width + column for row, column in itertools.product(range(_SIZE), repeat=2))
    count = tf.shape(gradients)[0]
    products = [tf.matmul(pixels[start : start + count], gradients, transpose_a=True) for start in starts]
    return tf.reshape(tf.stack(products), stock.shape)


def _suits_products(stock: tf.Tensor) -> bool:
    if not (_is_traced_float32(stock) and has_only_avx2()):
        return False
    images, _, gradients = (tensor.shape[1:] for tensor in stock.op.inputs)
    setting = stock.op.get_attr
    if not (
        all(shape.is_fully_defined() for shape in (stock.shape, images, gradients))
        and setting("data_format") == b"NHWC"
        and setting("padding") in _MARGINS
        and {*setting("strides"), *setting("dilations")} == {1}
    ):
        return False
    height, width, channels = images
    margin = _MARGINS[setting("padding")]
    return (
        stock.shape[:3] == (_SIZE, _SIZE, channels)  # fewer channels there would mean groups
        and channels in _CHANNELS
        and stock.shape[3] >= _LEAST_FILTERS
        and (height + margin) * (width + margin) <= _MOST_WORK * gradients[0] * gradients[1]
    )


def _is_traced_float32(tensor: tf.Tensor) -> bool:
    return tf.is_symbolic_tensor(tensor) and tensor.dtype == tf.float32


def _flat(images: tf.Tensor) -> tf.Tensor:
    return tf.reshape(images, [-1, images.shape[-1]])
