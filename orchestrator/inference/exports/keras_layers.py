"""A model in a form that Keras can save and load: with known inputs, and of Keras's own layers if it can."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any
from unittest import mock

import keras
import tensorflow as tf

from orchestrator.compat.keras import layers_of, own_variables


def with_inputs(model: keras.Model, example: Any, has_text: bool) -> keras.Model:
    """A functional model over the same weights. Loading one builds every layer, as a subclass may not."""
    if isinstance(model, keras.Sequential | keras.Function):
        return model

    def like(path: tuple, values: tf.Tensor) -> Any:
        is_text = has_text and values.dtype == tf.int32 and values.shape.rank == 2
        name = path[0] if len(path) == 1 and isinstance(path[0], str) else None
        return keras.Input(
            (None,) if is_text else tuple(values.shape[1:]), dtype=values.dtype.name, name=name
        )

    def functional() -> keras.Model:
        inputs = keras.tree.pack_sequence_as(
            example, [like(*pair) for pair in keras.tree.flatten_with_path(example)]
        )
        return keras.Model(inputs, model(inputs), name=f"{model.name}_model")

    ours = _ours(model)
    # One with weights or a config of its own stays a class, as does one that needs more than `keras.ops`.
    if ours and not any(own_variables(layer) or _has_config(layer) for layer in ours):
        with contextlib.suppress(TypeError, ValueError), _unfolded(ours):
            return functional()
    return functional()


@contextlib.contextmanager
def _unfolded(layers: Iterable[keras.Layer]) -> Iterator[None]:
    """A functional model that is built in this block gets what these layers call, and not the layers."""
    with contextlib.ExitStack() as stack:
        for kind in {type(layer) for layer in layers}:
            stack.enter_context(mock.patch.object(kind, "__call__", kind.call))
        yield


def own_classes(model: keras.Model) -> dict[str, type]:
    """Those of its layers that Keras cannot find by itself, under the names that its file has for them."""
    classes = {type(layer) for layer in _configured_layers(model)}
    return {
        keras.saving.get_registered_name(each): each
        for each in sorted(classes, key=lambda each: each.__name__)
        if each.__module__.partition(".")[0] not in ("keras", "keras_hub")
    }


def _configured_layers(model: keras.Layer) -> Iterator[keras.Layer]:
    """Those of ours that have a config make their own layers, so the file does not name these."""
    whole = [layer for layer in _ours(model) if _has_config(layer)]
    inner = {id(each) for layer in whole for each in layers_of(layer)[1:]}
    return (layer for layer in layers_of(model) if id(layer) not in inner)


def _ours(model: keras.Layer) -> list[keras.Layer]:
    return [layer for layer in layers_of(model) if type(layer).__module__.startswith("orchestrator.")]


def _has_config(layer: keras.Layer) -> bool:
    return type(layer).get_config.__module__.startswith("orchestrator.")
