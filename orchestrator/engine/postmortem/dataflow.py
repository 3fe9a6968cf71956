"""Follow a value that is not finite back through a traced step, to the operation that made it.

Only what reaches the loss or a gradient counts, so a mask of infinities or an imputed NaN is not blamed.
"""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import tensorflow as tf

from orchestrator.runtime.stacks import Line, is_users_file

SCOPE = "probed_call_"
_SCOPES = re.compile(rf"{SCOPE}(\d+)")
# These have no value for some operands of an ordinary size. Any other operation has overflowed.
_PARTIAL = {
    **dict.fromkeys(("RealDiv", "Div", "Reciprocal", "Xdivy", "FloorDiv", "FloorMod"), "a division"),
    **dict.fromkeys(("Log", "Log1p", "Xlogy", "Xlog1py"), "a logarithm"),
    **dict.fromkeys(("Sqrt", "Rsqrt", "SqrtGrad", "RsqrtGrad"), "a square root"),
    **dict.fromkeys(("Acos", "Asin", "Acosh", "Atanh"), "an inverse trigonometric function"),
    **dict.fromkeys(("Cholesky", "MatrixInverse", "LogMatrixDeterminant"), "a matrix decomposition"),
    **dict.fromkeys(("Lgamma", "Digamma"), "a gamma function"),
    "Pow": "a power",
}
_OVERFLOWING = {
    **dict.fromkeys(("MatMul", "BatchMatMulV2", "Einsum", "Conv2D", "Conv3D"), "a matrix product"),
    **dict.fromkeys(("Square", "SquaredDifference"), "a square"),
    **dict.fromkeys(("Sum", "AddV2", "AddN"), "a sum"),
    **dict.fromkeys(("Mul", "Prod"), "a product"),
    "Exp": "an exponential",
    "Cast": "a conversion",
    "Mean": "a mean",
}
_OWN_DERIVATIVES = ("SqrtGrad", "RsqrtGrad")  # their first input is the forward operation's output


@dataclass
class LayerCall:
    name: str
    outputs: Sequence[tf.Tensor] = ()
    calls_layers: bool = False


@dataclass(frozen=True)
class Site:
    """Where the first value that is not finite appears."""

    layer: str | None = None
    within: str | None = None  # the layer around it, unless that is the whole model
    is_layer_output: bool = False
    is_in_batch: bool = False  # the batch brought it along
    is_before_model: bool = False
    is_in_gradient: bool = False  # all outputs and the loss are finite
    operation: str | None = None
    is_undefined: bool = False  # rather than too large
    line: Line | None = None


@dataclass(frozen=True)
class Dataflow:
    """`spoiled` has, by name, 1 for each tensor with an infinity and 2 for each with a NaN."""

    operations: Sequence[tf.Operation]  # in the order that they were traced
    calls: Sequence[LayerCall]  # each was traced in the scope of its number
    batch: Sequence[tf.Tensor]
    spoiled: Mapping[str, int]

    def site_of(self, result: tf.Tensor, is_gradient: bool) -> Site:
        path = self._path_to(result)
        if is_in_batch := any(path[0] is tensor.op for tensor in self.batch):
            path = path[1:] or path
        first = next((op for op in path if op.inputs), path[0])
        is_backward = "gradient" in _SCOPES.split(first.name)[0] and is_gradient
        in_layers = [calls for calls in map(self._calls_of, path) if calls]
        calls = self._calls_of(first)
        is_before_model = bool(in_layers) and not (calls or is_backward or self._follows_a_layer(first))
        if is_in_batch or is_before_model or (calls and first.type == "Cast"):
            # A model only passes such a value on to the layer that uses it.
            calls = next((each for each in in_layers if not each[-1].calls_layers), [*in_layers, []][0])
        is_output = bool(calls) and any(self.spoiled.get(tensor.name) for tensor in calls[-1].outputs)
        forward = first.inputs[0].op if first.type in _OWN_DERIVATIVES else None if is_backward else first
        told = None if is_in_batch else forward
        return Site(
            layer=calls[-1].name if calls else None,
            within=calls[-2].name if len(calls) > 2 else None,
            is_layer_output=is_output and not calls[-1].calls_layers,
            is_in_batch=is_in_batch,
            is_before_model=is_before_model and not is_in_batch,
            is_in_gradient=is_gradient and not is_in_batch and (is_backward or not is_output),
            operation=told and (_PARTIAL | _OVERFLOWING).get(told.type),
            is_undefined=not is_in_batch and first.type in _PARTIAL,
            line=told and _users_line(told),
        )

    def _path_to(self, result: tf.Tensor) -> list[tf.Operation]:
        path, seen = [result.op], {result.op}
        while not any(path[-1] is tensor.op for tensor in self.batch):
            sources = list(self._spoiled_inputs(path[-1], seen))
            if not sources:
                break
            # An infinity beside a NaN is more likely a mask.
            path.append(max(sources, key=lambda tensor: self.spoiled[tensor.name]).op)
            seen.add(path[-1])
        return path[::-1]

    def _spoiled_inputs(self, op: tf.Operation, seen: set[tf.Operation]) -> Iterator[tf.Tensor]:
        """Also through a variable, as a metric passes the loss on, and through a loop's lists."""
        for tensor in op.inputs:
            if self.spoiled.get(tensor.name) and tensor.op not in seen:
                yield tensor
            writers = []
            if tensor.dtype == tf.variant:
                writers = [tensor.op]
            elif tensor.dtype == tf.resource:
                earlier = set(self._before(op))
                writers = [each for each in tensor.consumers() if "Assign" in each.type and each in earlier]
            for writer in (each for each in writers if each not in seen):
                seen.add(writer)
                yield from self._spoiled_inputs(writer, seen)

    def _before(self, op: tf.Operation) -> Iterator[tf.Operation]:
        return itertools.takewhile(lambda other: other is not op, self.operations)

    def _calls_of(self, op: tf.Operation) -> list[LayerCall]:
        """From the model down to the innermost layer."""
        return [self.calls[int(number)] for number in dict.fromkeys(_SCOPES.findall(op.name))]

    def _follows_a_layer(self, op: tf.Operation) -> bool:
        return any(SCOPE in other.name for other in self._before(op))


def _users_line(op: tf.Operation) -> Line | None:
    """The frames outside the probe only led to the training, such as a script's call of `fit`."""
    for frame in reversed(list(op.traceback or ())):
        if frame.name == "watch" and not is_users_file(frame.filename):
            break
        if is_users_file(frame.filename):
            return Line(frame.filename, frame.lineno)
    return None
