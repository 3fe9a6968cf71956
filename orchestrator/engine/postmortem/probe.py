"""Trace a training step so that it tells which of its tensors are not finite, and updates no weight."""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import keras
import numpy as np
import tensorflow as tf

from orchestrator.compat.tensorflow import functions_inlined
from orchestrator.engine.postmortem.dataflow import SCOPE, Dataflow, LayerCall, Site

_HALF_TYPES = ("float16", "bfloat16")


@dataclass
class _WatchedGraph:
    batch: Sequence[tf.Tensor]
    calls: list[LayerCall] = field(default_factory=list)
    gradients: list[tf.Tensor] = field(default_factory=list)
    losses: Sequence[tf.Tensor] = ()
    operations: Sequence[tf.Operation] = ()
    tensors: Sequence[tf.Tensor] = ()


@dataclass(frozen=True)
class Observation:
    """Of one batch at one set of weights."""

    loss: float
    norm: float | None  # of the gradient; None if the step gave none to an optimizer that we know
    _graph: _WatchedGraph
    _flags: np.ndarray

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.norm or 0)

    @property
    def half_type(self) -> str | None:
        """The half precision that the step computes in, if any."""
        return next((each.dtype.name for each in self._graph.tensors if each.dtype.name in _HALF_TYPES), None)

    def site(self) -> Site | None:
        graph = self._graph
        spoiled = {tensor.name: flag for tensor, flag in zip(graph.tensors, self._flags, strict=True) if flag}
        flow = Dataflow(graph.operations, graph.calls, graph.batch, spoiled)
        is_gradient = math.isfinite(self.loss)
        results = graph.gradients[::-1] if is_gradient else graph.losses
        return next((flow.site_of(each, is_gradient) for each in results if each.name in spoiled), None)


class StepProbe:
    """`watch` is traced in place of the step, and `read` is given what that returns when it runs.

    With `in_float32`, layers compute in float32 whatever their policy.
    """

    def __init__(self, optimizers: Sequence[keras.Optimizer], in_float32: bool = False) -> None:
        self._optimizers, self._in_float32 = optimizers, in_float32
        self._graphs: list[_WatchedGraph] = []

    def watch(self, step: Callable[[], Sequence[Any]], batch: Any) -> dict[str, tf.Tensor]:
        """`step` trains on `batch` and returns its losses."""
        graph = tf.compat.v1.get_default_graph()
        parts = tf.nest.flatten(batch, expand_composites=True)
        watched = _WatchedGraph([part for part in parts if tf.is_tensor(part)])
        with (
            _layers_scoped(watched.calls),
            _updates_withheld(self._optimizers, watched.gradients),
            functions_inlined(),
            _computing_in_float32() if self._in_float32 else contextlib.nullcontext(),
        ):
            losses = step()
        watched.losses = [tf.identity(tf.cast(loss, tf.float32)) for loss in losses]
        watched.gradients = [each for each in watched.gradients if each.graph is graph]
        loss = tf.reduce_sum([tf.reduce_sum(each) for each in watched.losses])
        # Squares of finite gradients may overflow float32.
        squares = [tf.reduce_sum(tf.square(tf.cast(each, tf.float64))) for each in watched.gradients]
        watched.operations = graph.get_operations()
        outputs = (tensor for op in watched.operations for tensor in op.outputs)
        watched.tensors = [tensor for tensor in outputs if tensor.dtype.is_floating and tensor.consumers()]
        self._graphs.append(watched)
        return {
            "graph": tf.constant(len(self._graphs) - 1),
            "loss": loss,
            "norm": tf.sqrt(tf.reduce_sum(squares)),
            "infinite": tf.stack([tf.reduce_any(tf.math.is_inf(each)) for each in watched.tensors]),
            "nan": tf.stack([tf.reduce_any(tf.math.is_nan(each)) for each in watched.tensors]),
        }

    def read(self, results: Mapping[str, tf.Tensor]) -> Observation:
        graph = self._graphs[int(results["graph"])]
        flags = np.where(results["nan"].numpy(), 2, results["infinite"].numpy())
        norm = float(results["norm"]) if graph.gradients else None
        return Observation(float(results["loss"]), norm, graph, flags)


@contextlib.contextmanager
def _layers_scoped(calls: list[LayerCall]) -> Iterator[None]:
    """A scope for each call of a layer. Operations have it in their names, and so do their gradients."""
    call_layer, thread = keras.Layer.__call__, threading.get_ident()

    def call(layer: keras.Layer, *arguments: Any, **named: Any) -> Any:
        if threading.get_ident() != thread:
            return call_layer(layer, *arguments, **named)
        number, this = len(calls), LayerCall(layer.name)
        calls.append(this)
        with tf.name_scope(f"{SCOPE}{number}"):
            outputs = call_layer(layer, *arguments, **named)
        this.outputs = [each for each in keras.tree.flatten(outputs) if tf.is_symbolic_tensor(each)]
        this.calls_layers = len(calls) > number + 1
        return outputs

    with mock.patch.object(keras.Layer, "__call__", call):
        yield


@contextlib.contextmanager
def _updates_withheld(optimizers: Sequence[keras.Optimizer], gradients: list[tf.Tensor]) -> Iterator[None]:
    """The loss is not scaled either: a scaled gradient may overflow in a healthy run."""

    def apply(grads: Sequence[Any], trainable_variables: Any = None) -> None:
        given = (each.values if isinstance(each, tf.IndexedSlices) else each for each in grads)
        gradients.extend(filter(tf.is_symbolic_tensor, given))

    with contextlib.ExitStack() as stack:
        for optimizer in optimizers:
            stack.enter_context(mock.patch.object(optimizer, "apply", apply))
            stack.enter_context(mock.patch.object(optimizer, "scale_loss", lambda loss: loss))
        yield


def _computing_in_float32() -> contextlib.AbstractContextManager[Any]:
    given = keras.DTypePolicy.compute_dtype.fget
    widened = property(lambda policy: "float32" if given(policy) in _HALF_TYPES else given(policy))
    return mock.patch.object(keras.DTypePolicy, "compute_dtype", widened)
