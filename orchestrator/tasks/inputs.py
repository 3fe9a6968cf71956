"""From the fields of a batch to what a model is called with. This runs on the device."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from orchestrator.data.fields import TARGET, Field
from orchestrator.tasks.sums import Tensors


def model_inputs(batch: Tensors, fields: Mapping[str, Field]) -> Any:
    """Images are scaled to [0, 1], and numbers and one-hot categories are joined as `features`."""
    inputs, features = {}, []
    for name, field in fields.items():
        if name == TARGET:
            continue
        values = batch[name]
        if field.kind == "image":
            inputs[name] = tf.cast(values, tf.float32) * (1 / 255)
        elif field.kind == "numbers":
            features.append(tf.cast(values, tf.float32))
        elif field.kind == "categories":
            features += [tf.one_hot(values[:, column], size) for column, size in enumerate(field.sizes)]
        else:
            inputs[name] = values
    if features:
        inputs["features"] = tf.concat(features, axis=1)
    return next(iter(inputs.values())) if len(inputs) == 1 else inputs


def input_shapes(example: Tensors, fields: Mapping[str, Field]) -> Any:
    """The shape of one row of each input, with None for the length of text."""

    def shape_of(values: tf.Tensor, name: str) -> tuple[int | None, ...]:
        return (None,) if name in fields and fields[name].ragged else tuple(values.shape[1:])

    inputs = model_inputs(example, fields)
    if isinstance(inputs, dict):
        return {name: shape_of(values, name) for name, values in inputs.items()}
    return shape_of(inputs, next(name for name in fields if name != TARGET))
