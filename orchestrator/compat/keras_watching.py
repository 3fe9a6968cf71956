"""Patches through which we watch what Keras's layers, optimizers and models do."""

import os
import threading
from collections.abc import Callable
from typing import Any

import keras

from orchestrator.compat.patches import Patches

HALF_TYPES = ("float16", "bfloat16")


def intercept_layer_calls(patches: Patches, intercept: Callable[[str, Callable[[], Any]], Any]) -> None:
    """Route this thread's calls of layers through `intercept(the layer's name, the call to make)`."""
    call_layer = keras.Layer.__call__
    thread = threading.get_ident()

    def call(layer: keras.Layer, *arguments: Any, **named: Any) -> Any:
        if threading.get_ident() != thread:
            return call_layer(layer, *arguments, **named)
        return intercept(layer.name, lambda: call_layer(layer, *arguments, **named))

    patches.replace(keras.Layer, "__call__", call)


def withhold_updates(patches: Patches, optimizer: keras.Optimizer, gradients: list[Any]) -> None:
    """Make the optimizer add its gradients to `gradients` instead of applying them."""

    def apply(grads: Any, trainable_variables: Any = None) -> None:
        gradients.extend(grads)

    patches.replace(optimizer, "apply", apply)
    # A scaled gradient may overflow in a healthy run.
    patches.replace(optimizer, "scale_loss", lambda loss: loss)


def compute_in_float32(patches: Patches) -> None:
    """Make layers whose policy has a half precision compute in float32."""
    given = keras.DTypePolicy.compute_dtype.fget

    def widened(policy: keras.DTypePolicy) -> Any:
        if given(policy) in HALF_TYPES:
            return "float32"
        return given(policy)

    patches.replace(keras.DTypePolicy, "compute_dtype", property(widened))


def saves_reported(watched: keras.Model, report: Callable[[str], None]) -> Patches:
    """Call `report` with the path before each save of the model or its weights, until the patches close."""

    def reporting(save: Callable[..., Any]) -> Callable[..., Any]:
        def report_and_save(model: keras.Model, filepath: Any, *arguments: Any, **named: Any) -> Any:
            if model is watched and isinstance(filepath, str | os.PathLike):
                report(os.path.normpath(filepath))
            return save(model, filepath, *arguments, **named)

        return report_and_save

    patches = Patches()
    patches.wrap(type(watched), "save", reporting)
    patches.wrap(type(watched), "save_weights", reporting)
    return patches
