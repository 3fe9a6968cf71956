"""Find out whether a model scales its own inputs, so that they are not scaled twice."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal

import keras
import numpy as np
import tensorflow as tf

from orchestrator.errors import UserError
from orchestrator.tasks.inputs import InputScaling, model_inputs
from orchestrator.tasks.model_graph import before_weights, is_built_in
from orchestrator.tasks.sums import Tensors
from orchestrator.tasks.units import Units
from orchestrator.terminal import note

if TYPE_CHECKING:
    from orchestrator.data.columns.preprocessor import Preprocessor

Choice = bool | Literal["auto"]

# Models for bytes divide by 255, by 127.5 or by a deviation near 60. Those for 0 to 1 do not shrink much.
_BYTE_GAIN, _UNIT_GAIN = 1 / 30, 1 / 5
_BYTE_MEAN = 10  # no mean of pixels from 0 to 1 comes near it
_IMAGE_KEY = "Set task.scale_images=false to give it pixels from 0 to 255, or true for 0 to 1."


def choose_input_scaling(
    models: Sequence[keras.Layer],
    preprocessor: "Preprocessor",
    example: Tensors,
    images: Choice,
    numbers: Choice,
) -> InputScaling:
    """The scaling that the built models need, where the choices for `images` and `numbers` leave it open.

    Raises:
        UserError: A model scales an input in a way that does not tell which range it expects.
    """
    fields = preprocessor.fields
    models = [model for model in models if not is_built_in(model)]
    inputs = model_inputs(example, fields) if models else None
    byte_images = set()
    for name in (name for name, field in fields.items() if field.kind == "image"):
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
    units = _number_units(preprocessor) if has_numbers and numbers is False else None
    return InputScaling(frozenset(byte_images), units)


def _takes_bytes(model: keras.Layer, inputs: Any, name: str) -> bool:
    half_lit = _zeros(inputs, name)
    half_lit[:, half_lit.shape[1] // 2 :] = 1
    response = _response(model, inputs, name, half_lit)
    if response is None:
        return False
    gain, offset = response[0].max(), response[1].max()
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
    """A Normalization that was never adapted, or was adapted to standardised numbers, changes little."""
    scalers = keras.layers.Normalization | keras.layers.Rescaling
    if not any(isinstance(layer, scalers) for layer in _layers(model)):
        return False
    response = _response(model, inputs, "features", _zeros(inputs, "features") + 1)
    if response is None:
        return False
    gains, offsets = (values[response[0] > 0] for values in response)
    return bool(np.any((gains < 0.5) | (gains > 2) | (offsets > 0.5)))


def _response(
    model: keras.Layer, inputs: Any, name: str, probe: np.ndarray
) -> tuple[np.ndarray, np.ndarray] | None:
    """At the model's first weights: how far the probe moves each value, and how far zeros lie from zero."""
    values = before_weights(model, inputs, name, [tf.zeros_like(probe), tf.constant(probe)])
    return (np.abs(values[1] - values[0]), np.abs(values[0])) if values else None


def _zeros(inputs: Any, name: str) -> np.ndarray:
    return np.zeros((inputs[name] if isinstance(inputs, dict) else inputs).shape, np.float32)


def _layers(model: keras.Layer) -> Iterator[keras.Layer]:
    yield model
    for layer in getattr(model, "layers", ()):
        yield from _layers(layer)


def _number_units(preprocessor: "Preprocessor") -> Units:
    means, scales = [], []
    columns: Sequence[Any] = preprocessor.columns
    for column in columns:
        if column.field().kind == "numbers":
            means += [*column.mean, *[0.0] * column.marks_missing]
            scales += [*column.scale, *[1.0] * column.marks_missing]
    return Units(means, scales)
