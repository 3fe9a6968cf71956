"""From the fields of a batch to what a model is called with. This runs on the device."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from orchestrator.data.fields import TARGET, Field
from orchestrator.tasks.sums import Tensors
from orchestrator.tasks.units import Units


@dataclass(frozen=True)
class InputScaling:
    """By default images run from 0 to 1, and numbers are standardised."""

    byte_images: frozenset[str] = frozenset()  # the fields that stay from 0 to 255
    number_units: Units | None = None  # given where numbers go back to their own units


def model_inputs(batch: Tensors, fields: Mapping[str, Field], scaling: InputScaling | None = None) -> Any:
    """One tensor, or a dict of several. Numbers and one-hot categories are joined as `features`."""
    scaling = scaling or InputScaling()
    inputs, features = {}, []
    for name, field in fields.items():
        if name == TARGET:
            continue
        values = batch[name]
        if field.kind == "image":
            pixels = tf.cast(values, tf.float32)
            inputs[name] = pixels if name in scaling.byte_images else pixels * (1 / 255)
        elif field.kind == "numbers":
            units = scaling.number_units
            features.append(units.exactly(values) if units else tf.cast(values, tf.float32))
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
