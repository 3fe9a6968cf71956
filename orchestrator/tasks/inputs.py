"""From the fields of a batch to what a model is called with, scaled once: by us or by the model."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import keras
import numpy as np
import tensorflow as tf

from orchestrator.config.checks import require
from orchestrator.data.columns.preprocessor import Preprocessor
from orchestrator.data.fields import PAD, Field, input_fields
from orchestrator.errors import UserError
from orchestrator.tasks.integers import widened
from orchestrator.tasks.model_graph import before_weights, is_plain
from orchestrator.tasks.sums import Tensors
from orchestrator.terminal import note

Choice = bool | Literal["auto"]

# A model for pixels up to 255 divides them by 255, 127.5 or about 60. One for 0 to 1 divides by little.
_BYTE_GAIN = 1 / 30
_UNIT_GAIN = 1 / 5
_BYTE_MEAN = 10  # no mean of pixels from 0 to 1 comes near it
_TEXT_INPUTS = {1: ("one text column", "[question]"), 2: ("two text columns", "[a,b]")}
_IMAGE_KEY = "Set task.scale_images=false to give it pixels from 0 to 255, or true for 0 to 1."


@dataclass(frozen=True)
class Units:
    """The mean and scale that numbers were standardised with: one of each, or one for each column."""

    mean: Any
    scale: Any

    def of(self, standardised: tf.Tensor) -> tf.Tensor:
        """Return a model's output in the user's units. Gradients pass through."""
        return standardised * np.asarray(self.scale, np.float32) + np.asarray(self.mean, np.float32)

    def exactly(self, standardised: tf.Tensor) -> tf.Tensor:
        """Return stored values in the user's units.

        Whole numbers come back whole, as Keras takes a label of 1e-8 for true.
        """
        offset = tf.cast(standardised, tf.float64) * np.asarray(self.scale, np.float64)
        values = offset + np.asarray(self.mean, np.float64)
        whole = tf.round(values)
        storage_error = tf.abs(offset) * float(np.finfo(np.float32).eps)
        return tf.cast(tf.where(tf.abs(whole - values) <= storage_error, whole, values), tf.float32)


@dataclass(frozen=True)
class InputScaling:
    """How a model's inputs are scaled. By default images run from 0 to 1, and numbers are standardised."""

    byte_images: frozenset[str] = frozenset()  # the fields that stay from 0 to 255
    number_units: Units | None = None  # given where numbers go back to their own units


def model_inputs(batch: Tensors, fields: Mapping[str, Field], scaling: InputScaling | None = None) -> Any:
    """Return one tensor, or a dict of several. Numbers and one-hot categories are joined as `features`."""
    scaling = scaling or InputScaling()
    inputs = {}
    features = []
    for name, field in input_fields(fields).items():
        values = batch[name]
        if field.kind == "image":
            pixels = tf.cast(values, tf.float32)
            if name not in scaling.byte_images:
                pixels *= 1 / 255
            inputs[name] = pixels
        elif field.kind == "numbers" and scaling.number_units:
            features.append(scaling.number_units.exactly(values))
        elif field.kind == "numbers":
            features.append(tf.cast(values, tf.float32))
        elif field.kind == "categories":
            ids = widened(values)
            features += [tf.one_hot(ids[:, column], size) for column, size in enumerate(field.sizes)]
        else:
            inputs[name] = values
    if features:
        inputs["features"] = tf.concat(features, axis=1)
    if len(inputs) == 1:
        return next(iter(inputs.values()))
    return inputs


def input_shapes(example: Tensors, fields: Mapping[str, Field]) -> Any:
    """Return the shape of one row of each input, with None for the length of text."""

    def shape_of(values: tf.Tensor, name: str) -> tuple[int | None, ...]:
        if name in fields and fields[name].ragged:
            return (None,)
        return tuple(values.shape[1:])

    inputs = model_inputs(example, fields)
    if isinstance(inputs, dict):
        return {name: shape_of(values, name) for name, values in inputs.items()}
    return shape_of(inputs, next(iter(input_fields(fields))))


def text_fields(fields: Mapping[str, Field], count: int, task: str) -> list[str]:
    """Return the names of the inputs, which must be this many texts."""
    inputs = {name: field.kind for name, field in input_fields(fields).items()}
    if list(inputs.values()) != ["tokens"] * count:
        wanted, example = _TEXT_INPUTS[count]
        raise UserError(
            f"{task} takes {wanted}, and the data gives {', '.join(inputs)}.\n"
            f"Set data.inputs, as in data.inputs={example}."
        )
    return list(inputs)


def trimmed(tokens: tf.Tensor) -> tf.Tensor:
    """Cut to the longest row. A batch arrives padded to the longest of all the batches in its block."""
    used = tf.reduce_any(tokens != PAD, axis=0)
    return tokens[:, : tf.maximum(tf.reduce_sum(tf.cast(used, tf.int32)), 1)]


def evenly_spread(total: int, most: int) -> np.ndarray:
    """Return the indices of up to `most` of `total` rows, from all over them."""
    return np.linspace(0, total - 1, min(total, most)).astype(np.int64)


def choose_input_scaling(
    models: Sequence[keras.Layer],
    preprocessor: Preprocessor,
    example: Tensors,
    images: Choice,
    numbers: Choice,
) -> InputScaling:
    """Choose the scaling that the built models need, where `images` and `numbers` leave it open.

    Raises:
        UserError: A model scales an input in a way that does not tell which range it expects.
    """
    fields = preprocessor.fields
    image_names = [name for name, field in fields.items() if field.kind == "image"]
    if preprocessor.preset:
        require(
            images is not True, "task.scale_images", "true", "left out: a pretrained encoder scales its own"
        )
        return InputScaling(frozenset(image_names))
    models = [model for model in models if not is_plain(model)]
    inputs = model_inputs(example, fields) if models else None
    byte_images = set()
    for name in image_names:
        if images is False:
            byte_images.add(name)
        elif images == "auto" and any(_takes_bytes(model, inputs, name) for model in models):
            note(f"The model scales {name} itself, so it gets pixels from 0 to 255 (task.scale_images).")
            byte_images.add(name)
    has_numbers = any(field.kind == "numbers" for field in fields.values())
    if has_numbers and numbers == "auto" and any(_scales_numbers(model, inputs) for model in models):
        raise UserError(
            "The model scales its input numbers, which are standardised already.\n"
            "Set task.scale_numbers=false to give it your own units, or true to scale them twice."
        )
    units = None
    if has_numbers and numbers is False:
        units = _number_units(preprocessor)
    return InputScaling(frozenset(byte_images), units)


def _takes_bytes(model: keras.Layer, inputs: Any, name: str) -> bool:
    half_lit = _zeros(inputs, name)
    half_lit[:, half_lit.shape[1] // 2 :] = 1
    response = _response(model, inputs, name, half_lit)
    if response is None:
        return False
    gain, offset = map(np.max, response)
    if gain <= _BYTE_GAIN or offset > _BYTE_MEAN * gain:
        return True
    if gain < _UNIT_GAIN:
        raise UserError(
            f"The model divides {name} by {1 / gain:.3g}, which suits no usual range.\n{_IMAGE_KEY}"
        )
    for layer in _layers(model):
        # RandomContrast only clips to its range. After a model's own scaling up, the range is right.
        is_for_bytes = tuple(getattr(layer, "value_range", None) or ()) == (0, 255)
        if is_for_bytes and gain < 1 / _BYTE_GAIN and not isinstance(layer, keras.layers.RandomContrast):
            raise UserError(
                f"The layer {layer.name} has value_range=(0, 255), and the model does not scale {name}.\n"
                + _IMAGE_KEY
            )
    return False


def _scales_numbers(model: keras.Layer, inputs: Any) -> bool:
    """Whether the model scales its numbers.

    A Normalization that was never adapted, or was adapted to standardised numbers, changes too little to
    count.
    """
    scalers = keras.layers.Normalization | keras.layers.Rescaling
    if not any(isinstance(layer, scalers) for layer in _layers(model)):
        return False
    response = _response(model, inputs, "features", _zeros(inputs, "features") + 1)
    if response is None:
        return False
    gains, offsets = response
    is_changed = (gains < 0.5) | (gains > 2) | (offsets > 0.5)
    return bool(is_changed[gains > 0].any())


def _response(
    model: keras.Layer, inputs: Any, name: str, probe: np.ndarray
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the gain and the offset that the model applies to an input before its first weights."""
    values = before_weights(model, inputs, name, [tf.zeros_like(probe), tf.constant(probe)])
    if not values:
        return None
    at_zero, at_probe = values
    return np.abs(at_probe - at_zero), np.abs(at_zero)


def _zeros(inputs: Any, name: str) -> np.ndarray:
    if isinstance(inputs, dict):
        inputs = inputs[name]
    return np.zeros(inputs.shape, np.float32)


def _layers(model: keras.Layer) -> Iterator[keras.Layer]:
    yield model
    for layer in getattr(model, "layers", ()):
        yield from _layers(layer)


def _number_units(preprocessor: Preprocessor) -> Units:
    means = []
    scales = []
    columns: Sequence[Any] = preprocessor.columns
    for column in columns:
        if column.field().kind == "numbers":
            means += column.mean
            scales += column.scale
            if column.marks_missing:
                means.append(0.0)
                scales.append(1.0)
    return Units(means, scales)
