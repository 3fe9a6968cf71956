"""A model in a form that Keras can save and load: with known inputs, and of Keras's own layers if it can."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from orchestrator.compat.export_patches import layers_inlined
from orchestrator.compat.keras import layers_of, own_variables


def with_inputs(model: keras.Model, example: Any, has_text: bool) -> keras.Model:
    """Return a functional model over the same weights. Unlike a subclass, it loads with all layers built."""
    if isinstance(model, keras.Sequential | keras.Function):
        return model

    def like(path: tuple, values: tf.Tensor) -> Any:
        shape = tuple(values.shape[1:])
        if has_text and values.dtype == tf.int32 and len(shape) == 1:
            shape = (None,)
        name = None
        if len(path) == 1 and isinstance(path[0], str):
            name = path[0]
        return keras.Input(shape, dtype=values.dtype.name, name=name)

    def functional() -> keras.Model:
        leaves = [like(*pair) for pair in keras.tree.flatten_with_path(example)]
        inputs = keras.tree.pack_sequence_as(example, leaves)
        return keras.Model(inputs, model(inputs), name=f"{model.name}_model")

    ours = _ours(model)
    # One with weights or a config of its own stays a class, as does one that needs more than `keras.ops`.
    if ours and not any(own_variables(layer) or _has_config(layer) for layer in ours):
        with contextlib.suppress(TypeError, ValueError), layers_inlined(ours):
            return functional()
    return functional()


def own_classes(model: keras.Model) -> dict[str, type]:
    """Return the layers' classes that Keras cannot find by itself, under their names in its file."""
    classes = {type(layer) for layer in _configured_layers(model)}
    return {
        keras.saving.get_registered_name(each): each
        for each in sorted(classes, key=lambda each: each.__name__)
        if each.__module__.partition(".")[0] not in ("keras", "keras_hub")
    }


def _configured_layers(model: keras.Layer) -> Iterator[keras.Layer]:
    """Return the layers that the file names. One of ours that has a config makes its inner layers itself."""
    whole = [layer for layer in _ours(model) if _has_config(layer)]
    inner = {id(each) for layer in whole for each in layers_of(layer)[1:]}
    return (layer for layer in layers_of(model) if id(layer) not in inner)


def _ours(model: keras.Layer) -> list[keras.Layer]:
    return [layer for layer in layers_of(model) if type(layer).__module__.startswith("orchestrator.")]


def _has_config(layer: keras.Layer) -> bool:
    return type(layer).get_config.__module__.startswith("orchestrator.")
