"""Trace a training step so that it tells which of its tensors are not finite, and updates no weight."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from orchestrator.compat import keras_watching
from orchestrator.compat.patches import Patches
from orchestrator.compat.tensorflow import functions_inlined
from orchestrator.engine.postmortem.dataflow import Dataflow, Site, WatchedGraph


@dataclass(frozen=True)
class Observation:
    """What a step gave for one batch at one set of weights."""

    loss: float
    norm: float | None  # of the gradient; None if the step gave none to an optimizer that we know
    _graph: WatchedGraph
    _flags: np.ndarray

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.norm or 0)

    @property
    def half_type(self) -> str | None:
        """Return the half precision that the step computes in, if any."""
        types = (each.dtype.name for each in self._graph.tensors)
        return next((name for name in types if name in keras_watching.HALF_TYPES), None)

    def site(self) -> Site | None:
        graph = self._graph
        spoiled = {tensor.name: flag for tensor, flag in zip(graph.tensors, self._flags, strict=True) if flag}
        flow = Dataflow(graph, spoiled)
        is_gradient = math.isfinite(self.loss)
        results = graph.losses
        if is_gradient:
            results = graph.gradients[::-1]
        return next((flow.site_of(each, is_gradient) for each in results if each.name in spoiled), None)


class StepProbe:
    """`watch` is traced in place of the step, and `read` is given what that returns when it runs.

    With `in_float32`, layers compute in float32 whatever their policy.
    """

    def __init__(self, optimizers: Sequence[keras.Optimizer], in_float32: bool = False) -> None:
        self._optimizers = optimizers
        self._in_float32 = in_float32
        self._graphs: list[WatchedGraph] = []

    def watch(self, step: Callable[[], Sequence[Any]], batch: Any) -> dict[str, tf.Tensor]:
        """Trace `step`, which trains on `batch` and returns its losses."""
        graph = tf.compat.v1.get_default_graph()
        parts = tf.nest.flatten(batch, expand_composites=True)
        watched = WatchedGraph([part for part in parts if tf.is_tensor(part)])
        gradients: list[Any] = []
        with Patches() as patches, functions_inlined():
            keras_watching.intercept_layer_calls(patches, watched.call_layer)
            for optimizer in self._optimizers:
                keras_watching.withhold_updates(patches, optimizer, gradients)
            if self._in_float32:
                keras_watching.compute_in_float32(patches)
            losses = step()
        watched.losses = [tf.identity(tf.cast(loss, tf.float32)) for loss in losses]
        for gradient in gradients:
            if isinstance(gradient, tf.IndexedSlices):
                gradient = gradient.values
            if tf.is_symbolic_tensor(gradient) and gradient.graph is graph:
                watched.gradients.append(gradient)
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
        norm = None
        if graph.gradients:
            norm = float(results["norm"])
        return Observation(float(results["loss"]), norm, graph, flags)
