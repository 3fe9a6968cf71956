"""Trace a model, and read from its graph what it does before its first weights and after its last.

The graph shows nested, subclassed and hand-written layers alike.
"""

import contextlib
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from orchestrator.compat.keras_graph import attached_logits
from orchestrator.errors import UserError

_ANY = (-math.inf, math.inf)
_KEEP_VALUES = ("Identity", "Cast", "Reshape", "Squeeze", "StridedSlice")
_KEEP_RANGE = (*_KEEP_VALUES, "ExpandDims", "Transpose", "EnsureShape", "Mean", "Max", "AvgPool", "MaxPool")
_LINEAR = ("MatMul", "BatchMatMulV2", "Einsum", "Conv2D", "Conv3D", "BiasAdd", "ReadVariableOp")
_RANGES = {
    **dict.fromkeys(("Sigmoid", "Softmax"), (0.0, 1.0)),
    **dict.fromkeys(("Tanh", "Softsign"), (-1.0, 1.0)),
    **dict.fromkeys(("Exp", "Softplus", "Relu", "Abs", "Square"), (0.0, math.inf)),
    "Relu6": (0.0, 6.0),
}
_WITH_A_CONSTANT: dict[str, Callable[[float, float], float]] = {
    "AddV2": operator.add,
    "Mul": operator.mul,
    "RealDiv": operator.truediv,
    "Maximum": max,
    "Minimum": min,
}


def traced(function: Callable, *specs: Any, **options: Any) -> Any:
    """Trace a concrete function.

    AutoGraph takes seconds to rewrite all that a step calls, so it is used only when the code turns out to
    branch or loop on a tensor.
    """
    with contextlib.suppress(tf.errors.OperatorNotAllowedInGraphError, TypeError):
        return tf.function(function, autograph=False, **options).get_concrete_function(*specs)
    return tf.function(function, **options).get_concrete_function(*specs)


@dataclass(frozen=True)
class OutputActivation:
    """How a model's output is made. A linear one can learn any numbers, on any scale."""

    is_linear: bool = False
    operation: str = ""
    low: float = -math.inf
    high: float = math.inf
    width: int | None = None

    @property
    def is_bounded(self) -> bool:
        return (self.low, self.high) != _ANY

    @property
    def is_probability(self) -> bool:
        return self.low >= 0 and self.high <= 1

    @property
    def range_in_words(self) -> str:
        if self.high == math.inf:
            return f"numbers from {self.low:g} up"
        return f"numbers from {self.low:g} to {self.high:g}"

    def require_reach(self, low: float, high: float, fix: str) -> None:
        """Raise `UserError` unless the model can give a target that runs from `low` to `high`."""
        if low < self.low - 1e-6 or high > self.high + 1e-6:
            raise UserError(
                f"The model gives only {self.range_in_words}, and the target runs from {low:g} to {high:g}.\n"
                f"Drop its last activation, or {fix}."
            )


def is_plain(model: keras.Layer) -> bool:
    """Whether the model's own class says `is_plain = True`: it scales no input, and ends in a linear layer.

    Such a model needs no tracing. A subclass is traced, since it may bring other layers.
    """
    return vars(type(model)).get("is_plain", False)


def ending_of(
    model: keras.Layer, inputs: Any, pick: Callable[[Any], Any] = lambda output: output
) -> OutputActivation:
    """Find how a built model ends.

    Nothing is known of one that does not take these inputs, or of whose output `pick` leaves several tensors.
    """
    if is_plain(model):
        return OutputActivation(is_linear=True)
    endings = [OutputActivation()]

    def read(output: Any, _inputs: Any) -> list[tf.Tensor]:
        output = pick(output)
        if tf.is_symbolic_tensor(output):
            operation = _source(output, _KEEP_VALUES).type
            width = output.shape[1:].num_elements()
            endings.append(OutputActivation(_is_linear(output), operation, *_range(output), width))
        return []

    _trace(model, inputs, read)
    return endings[-1]


def before_weights(model: keras.Layer, inputs: Any, name: str, probes: list[np.ndarray]) -> list[np.ndarray]:
    """Return, for each probe given as the input `name`, the values that reach the model's first weights.

    The list is empty if the model does not take such inputs, or does not use that one.
    """

    def read(output: Any, given: Any) -> list[tf.Tensor]:
        start = given[name] if isinstance(given, dict) else given
        plain = {start.op}
        learned = set[tf.Operation]()
        reached = dict[str, tf.Tensor]()
        for op in start.graph.get_operations():
            sources = [tensor.op for tensor in op.inputs]
            reads_weights = (
                op.type in ("ReadVariableOp", "ResourceGather") and op.outputs[0].dtype.is_floating
            )
            if reads_weights or learned.intersection(sources):
                learned.add(op)
                reached |= {tensor.name: tensor for tensor in op.inputs if tensor.op in plain}
            elif plain.intersection(sources) and op.type not in ("Shape", "Size", "ZerosLike"):
                plain.add(op)
        return [tensor for tensor in reached.values() if tensor.dtype.is_floating]

    function = _trace(model, inputs, read)
    if function is None or not function.structured_outputs:
        return []
    results = []
    for probe in probes:
        parts = function(inputs | {name: probe} if isinstance(inputs, dict) else probe)
        results.append(np.concatenate([np.asarray(part, np.float32).ravel() for part in parts]))
    return results


def _trace(model: keras.Layer, inputs: Any, read: Callable[[Any, Any], list[tf.Tensor]]) -> Any:
    def call(given: Any) -> list[tf.Tensor]:
        # A copy, as a model may change the dict that it is given.
        copied = dict(given) if isinstance(given, dict) else given
        return read(model(copied, training=False), given)

    # A task may feed a model something else, as a GAN does its generator. A real fault shows in the step.
    with contextlib.suppress(ValueError, TypeError, KeyError, IndexError):
        return traced(call, tf.nest.map_structure(tf.TensorSpec.from_tensor, inputs))
    return None


def _source(tensor: tf.Tensor, through: tuple[str, ...] = _KEEP_RANGE) -> tf.Operation:
    while tensor.op.type in through:
        tensor = tensor.op.inputs[0]
    return tensor.op


def _is_linear(tensor: tf.Tensor) -> bool:
    op = _source(tensor)
    if op.type in ("ConcatV2", "Pack"):
        return all(_is_linear(part) for part in op.inputs if part.dtype.is_floating)
    if op.type in ("AddV2", "Sub"):  # a model that adds a constant shifts its output to the user's units
        return all(_source(part).type != "Const" for part in op.inputs) and any(map(_is_linear, op.inputs))
    return op.type in _LINEAR


def _range(tensor: tf.Tensor) -> tuple[float, float]:
    op = _source(tensor)
    if op.type in _WITH_A_CONSTANT:
        values, fixed = op.inputs
        if op.type != "RealDiv" and _source(values).type == "Const":
            fixed, values = op.inputs
        constant = tf.get_static_value(fixed)
        if constant is not None and np.size(constant) == 1:
            number = float(np.ravel(constant)[0])
            if number or op.type not in ("Mul", "RealDiv"):
                low, high = sorted(_WITH_A_CONSTANT[op.type](end, number) for end in _range(values))
                return low, high
    return _RANGES.get(op.type, _ANY)


def sums_to_one(output: tf.Tensor) -> bool:
    """Whether an eager output is a distribution over its last axis."""
    values = np.asarray(output, dtype=np.float32)
    return bool(values.shape[-1] > 1 and values.min() >= 0 and np.allclose(values.sum(-1), 1, atol=1e-2))


def logits_of(output: tf.Tensor, is_distribution: bool) -> tf.Tensor:
    """Undo a last activation: exactly where the graph shows it, else by the logarithm of a distribution."""
    before = attached_logits(output)
    passed = set()
    if before is None and tf.is_symbolic_tensor(output):
        op = output.op
        while op.type in _KEEP_VALUES:
            passed.add(op.type)
            op = op.inputs[0].op
        if op.type in ("Softmax", "Sigmoid"):
            before = op.inputs[0]
    output = tf.cast(output, tf.float32)
    if before is not None and "StridedSlice" not in passed:
        before = tf.cast(before, tf.float32)
        if passed & {"Reshape", "Squeeze"}:
            return tf.ensure_shape(tf.reshape(before, tf.shape(output)), output.shape)
        return before
    if is_distribution:
        return finite_log(output)
    if before is None:
        return output
    return log_odds(output)  # one class's probability


def two_columns(logits: tf.Tensor, classes: int) -> tf.Tensor:
    """Return a logit for each class, also where one unit stands for two classes."""
    if logits.shape[1:] == (classes,):
        return logits
    return tf.pad(tf.reshape(logits, [-1, 1]), [[0, 0], [1, 0]])


def log_odds(probabilities: tf.Tensor) -> tf.Tensor:
    """Invert the sigmoid, and keep the result finite."""
    return finite_log(probabilities) - finite_log(1 - probabilities)


def finite_log(probabilities: tf.Tensor) -> tf.Tensor:
    return tf.math.log(tf.maximum(probabilities, 1e-30))
