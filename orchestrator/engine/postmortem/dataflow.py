"""Follow a value that is not finite back through a traced step, to the operation that made it.

Only what reaches the loss or a gradient counts, so a mask of infinities or an imputed NaN is not blamed.
"""

import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import keras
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


@dataclass
class WatchedGraph:
    """What was noted of a step while it was traced."""

    batch: Sequence[tf.Tensor]
    calls: list[LayerCall] = field(default_factory=list)  # each was traced in the scope of its number
    gradients: list[tf.Tensor] = field(default_factory=list)
    losses: Sequence[tf.Tensor] = ()
    operations: Sequence[tf.Operation] = ()  # in the order that they were traced
    tensors: Sequence[tf.Tensor] = ()

    def call_layer(self, name: str, run: Callable[[], Any]) -> Any:
        """Call a layer in a scope of its own, which names its operations and their gradients."""
        number = len(self.calls)
        call = LayerCall(name)
        self.calls.append(call)
        with tf.name_scope(f"{SCOPE}{number}"):
            outputs = run()
        call.outputs = [each for each in keras.tree.flatten(outputs) if tf.is_symbolic_tensor(each)]
        call.calls_layers = len(self.calls) > number + 1
        return outputs


@dataclass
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
    """A traced step, and which of its tensors were not finite in one run."""

    graph: WatchedGraph
    spoiled: Mapping[str, int]  # by a tensor's name: 1 for an infinity, and 2 for a NaN

    def site_of(self, result: tf.Tensor, is_gradient: bool) -> Site:
        path = self._path_to(result)
        is_in_batch = self._is_batch(path[0])
        if is_in_batch:
            path = path[1:] or path
        first = next((op for op in path if op.inputs), path[0])
        is_backward = is_gradient and "gradient" in _SCOPES.split(first.name)[0]
        in_layers = [calls for calls in map(self._calls_of, path) if calls]
        calls = self._calls_of(first)
        is_before_model = bool(in_layers) and not (calls or is_backward or self._follows_a_layer(first))
        if in_layers and (is_in_batch or is_before_model or (calls and first.type == "Cast")):
            # A model only passes such a value on to the layer that uses it.
            calls = next((each for each in in_layers if not each[-1].calls_layers), in_layers[0])

        site = Site(is_in_batch=is_in_batch)
        is_output = False
        if calls:
            innermost = calls[-1]
            is_output = any(tensor.name in self.spoiled for tensor in innermost.outputs)
            site.layer = innermost.name
            site.is_layer_output = is_output and not innermost.calls_layers
        if len(calls) > 2:
            site.within = calls[-2].name
        if is_in_batch:
            return site

        site.is_before_model = is_before_model
        site.is_in_gradient = is_gradient and (is_backward or not is_output)
        site.is_undefined = first.type in _PARTIAL
        if first.type in _OWN_DERIVATIVES:
            first = first.inputs[0].op
        elif is_backward:
            return site
        site.operation = (_PARTIAL | _OVERFLOWING).get(first.type)
        site.line = _users_line(first)
        return site

    def _is_batch(self, op: tf.Operation) -> bool:
        return any(op is tensor.op for tensor in self.graph.batch)

    def _path_to(self, result: tf.Tensor) -> list[tf.Operation]:
        path = [result.op]
        seen = {result.op}
        while not self._is_batch(path[-1]):
            sources = list(self._spoiled_inputs(path[-1], seen))
            if not sources:
                break
            # An infinity beside a NaN is more likely a mask.
            path.append(max(sources, key=lambda tensor: self.spoiled[tensor.name]).op)
            seen.add(path[-1])
        return path[::-1]

    def _spoiled_inputs(self, op: tf.Operation, seen: set[tf.Operation]) -> Iterator[tf.Tensor]:
        """Yield the inputs that are not finite, also those behind a metric's variable or a loop's list."""
        for tensor in op.inputs:
            if tensor.name in self.spoiled and tensor.op not in seen:
                yield tensor
            writers = []
            if tensor.dtype == tf.variant:
                writers = [tensor.op]
            elif tensor.dtype == tf.resource:
                earlier = set(self._before(op))
                writers = [each for each in tensor.consumers() if "Assign" in each.type and each in earlier]
            for writer in writers:
                if writer not in seen:
                    seen.add(writer)
                    yield from self._spoiled_inputs(writer, seen)

    def _before(self, op: tf.Operation) -> Iterator[tf.Operation]:
        return itertools.takewhile(lambda other: other is not op, self.graph.operations)

    def _calls_of(self, op: tf.Operation) -> list[LayerCall]:
        """Return the calls around an operation, from the model down to the innermost layer."""
        return [self.graph.calls[int(number)] for number in dict.fromkeys(_SCOPES.findall(op.name))]

    def _follows_a_layer(self, op: tf.Operation) -> bool:
        return any(SCOPE in other.name for other in self._before(op))


def _users_line(op: tf.Operation) -> Line | None:
    """Return the user's line that made the operation. Frames outside the probe only led to the training."""
    for frame in reversed(list(op.traceback or ())):
        if is_users_file(frame.filename):
            return Line(frame.filename, frame.lineno)
        if frame.name == "watch":
            break
    return None
