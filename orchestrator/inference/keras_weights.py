"""Start from the weights in a `.keras` or `.weights.h5` file, without the code that wrote it."""

import contextlib
import warnings
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import keras
import numpy as np

from orchestrator.compat.keras import layers_of, own_variables
from orchestrator.errors import UserError


@dataclass(frozen=True)
class _StoredLayer:
    name: str
    arrays: list[np.ndarray]


def load_keras_file(model: keras.Model, path: Path) -> list[str]:
    """Load the weights that fit, and return what did not. Layers match by their place, or else by name."""
    stored = _stored_layers(path)
    weights = [weight for weight in model.weights if keras.backend.is_float_dtype(weight.dtype)]
    initial = [weight.numpy() for weight in weights]
    # Keras skips some things without a warning. What stays NaN was skipped.
    for weight, values in zip(weights, initial, strict=True):
        weight.assign(np.full_like(values, np.nan))
    _load_by_place(model, path)
    _load_by_name(model, stored)

    mismatches = []
    taken = set()
    for weight, values in zip(weights, initial, strict=True):
        if _is_unset(weight):
            weight.assign(values)
            mismatches.append(f"{weight.path} {tuple(weight.shape)} has no match in {path.name}")
        else:
            taken.add(_content(weight.numpy()))
    unused = [
        f"{layer.name} {' '.join(str(array.shape) for array in layer.arrays)} has no place here"
        for layer in stored
        if _content(layer.arrays[0]) not in taken
    ]
    if len(mismatches) == len(weights):
        raise UserError(
            f"init_from: no weight of {path} fits this model ({'; '.join(mismatches[:1] + unused[:1])}).\n"
            "Use the model that wrote the file, or give the layers the same names."
        )
    return mismatches + unused


def _load_by_place(model: keras.Model, path: Path) -> None:
    # A model that is used only through its methods never learns that it is built.
    was_built = model.built
    model.built = True
    with warnings.catch_warnings(action="ignore"):
        keras.saving.load_weights(model, path, skip_mismatch=True)
    model.built = was_built


def _load_by_name(model: keras.Model, stored: list[_StoredLayer]) -> None:
    by_name = {layer.name: layer.arrays for layer in stored}
    for layer in layers_of(model):
        own = own_variables(layer)
        arrays = by_name.get(layer.name, [])
        fits = [tuple(weight.shape) for weight in own] == [array.shape for array in arrays]
        if fits and all(map(_is_unset, own)):
            for weight, array in zip(own, arrays, strict=True):
                weight.assign(array)


def _stored_layers(path: Path) -> list[_StoredLayer]:
    layers = []

    def visit(place: str, entry: Any) -> None:
        if isinstance(entry, h5py.Group) and place.rpartition("/")[2] == "vars" and len(entry):
            is_training_state = place.startswith(("optimizer", "metrics"))
            arrays = [np.asarray(entry[key]) for key in sorted(entry, key=lambda key: (len(key), key))]
            if not is_training_state and arrays[0].dtype.kind == "f":
                layers.append(_StoredLayer(entry.attrs.get("name", place), arrays))

    if not path.name.endswith((".keras", ".weights.h5")):
        raise UserError(f"init_from: {path} has Keras 2's format. Save it again as .keras or .weights.h5.")
    try:
        with contextlib.ExitStack() as stack:
            source: Any = path
            if path.suffix == ".keras":
                archive = stack.enter_context(zipfile.ZipFile(path))
                source = stack.enter_context(archive.open("model.weights.h5"))
            stack.enter_context(h5py.File(source, "r")).visititems(visit)
    except (OSError, KeyError, zipfile.BadZipFile) as error:
        raise UserError(f"init_from: {path} is not a file that Keras 3 saved: {error}") from None
    return layers


def _is_unset(weight: keras.Variable) -> bool:
    return bool(np.isnan(weight.numpy()).all())


def _content(array: np.ndarray) -> int:
    return hash(np.asarray(array, np.float32).tobytes())
