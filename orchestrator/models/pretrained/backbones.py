"""Build keras-hub's backbone for a preset, and give it the publisher's weights."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from orchestrator.compat.export_patches import zero_initial_weights
from orchestrator.compat.keras import layers_of
from orchestrator.compat.keras_hub import converter_of, import_keras_hub, parts_of
from orchestrator.data.presets.files import open_files, require_libraries
from orchestrator.data.presets.preset import Preset
from orchestrator.errors import UserError

_ACTIVATIONS = {
    "gelu": keras.activations.gelu,
    "gelu_new": functools.partial(keras.activations.gelu, approximate=True),
    "relu": keras.activations.relu,
}
_DROPOUTS = {"ViTBackbone": ("dropout_rate", "attention_dropout"), "ResNetBackbone": ()}
_PREFIXES = ("bert.", "distilbert.", "roberta.", "vit.")


def weight_paths(preset: Preset, name: str, revision: str | None) -> list[Path]:
    """Return the weights' files under `name`, which are fetched again if the cache has lost them.

    Raises:
        UserError: They are not the files that `preset` describes.
    """
    if name == preset.name:
        revision = preset.revision
    files = open_files(name, revision)
    paths = [files.require(file) for file in preset.weight_files]
    if changed := [file for file in preset.weight_files if files.hashes[file] != preset.hashes[file]]:
        raise UserError(f"{changed[0]} of {name} has changed since the run started.\nPut the old file back.")
    return paths


def build_backbone(preset: Preset, dropout: float | None, weights: Sequence[Path]) -> keras.Model:
    """Build it, with weights of zero if `weights` names no file. A `dropout` of None is the publisher's."""
    require_libraries("keras_hub")
    backbone_type = getattr(import_keras_hub().models, preset.backbone)
    config = preset.config
    try:
        if preset.layout == "keras":
            arguments = {key: value for key, value in config.items() if key != "data_format"}
        else:
            arguments = converter_of(preset.backbone).convert_backbone_config(config)
        if "hidden_dropout_prob" in config and not preset.pixels:
            arguments["dropout"] = config["hidden_dropout_prob"]
        if "type_vocab_size" in config and preset.backbone == "BertBackbone":
            arguments["num_segments"] = config["type_vocab_size"]
        if dropout is not None:
            arguments |= dict.fromkeys(_DROPOUTS.get(preset.backbone, ["dropout"]), dropout)
        # Every weight is about to be replaced, and drawing a large table takes seconds and twice its memory.
        with zero_initial_weights():
            backbone = backbone_type(**arguments)
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"The config.json of {preset.name} describes no {preset.backbone}: {error}") from None
    if preset.layout == "transformers":
        _follow_transformers(backbone, preset)
    if weights:
        _load(backbone, preset, weights)
    return backbone


def _follow_transformers(backbone: keras.Model, preset: Preset) -> None:
    """Set what keras-hub's converters leave out. Its approximate GELU would move embeddings by 1e-3."""
    config = preset.config
    for layer in layers_of(backbone):
        if isinstance(layer, keras.layers.LayerNormalization):
            layer.epsilon = config.get("layer_norm_eps", 1e-12)
    activation = config.get("hidden_act", config.get("activation", "gelu"))
    for block in getattr(backbone, "transformer_layers", ()):
        parts_of(block).widen.activation = _ACTIVATIONS[activation]


def _load(backbone: keras.Model, preset: Preset, paths: Sequence[Path]) -> None:
    import safetensors

    try:
        if preset.layout == "keras":
            backbone.load_weights(paths[0])
            return
        with contextlib.ExitStack() as stack:
            files = [stack.enter_context(safetensors.safe_open(path, "np")) for path in paths]
            converter_of(preset.backbone).convert_weights(backbone, _Tensors(files), preset.config)
    except (KeyError, ValueError, OSError, safetensors.SafetensorError) as error:
        cause = str(error).partition("\n")[0]
        if isinstance(error, KeyError):
            cause = f"there is no {error}"
        raise UserError(f"The weights of {preset.name} do not fit its config.json: {cause}") from None


class _Tensors:
    """What keras-hub's converters read from. Unlike its own, this takes an encoder that was saved with any
    head or with none."""

    def __init__(self, files: Sequence[Any]) -> None:
        self._places = {_bare(key): (file, key) for file in files for key in file.keys()}  # noqa: SIM118

    def get_tensor(self, key: str) -> np.ndarray:
        file, stored = self._places[_bare(key)]
        return file.get_tensor(stored)

    def port_weight(self, keras_variable: Any, hf_weight_key: str, hook_fn: Callable | None = None) -> None:
        if hf_weight_key.startswith("pooler."):  # never used here, and often not published
            return
        values = self.get_tensor(hf_weight_key).astype(np.float32, copy=False)
        if hook_fn:
            values = hook_fn(values, list(keras_variable.shape))
        keras_variable.assign(values)


def _bare(key: str) -> str:
    if key.startswith(_PREFIXES):
        return key.partition(".")[2]
    return key
