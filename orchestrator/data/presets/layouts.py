"""Read a preset in the layout of transformers, sentence-transformers, timm or keras-hub.

Only JSON, vocabularies and arrays are read. What they ask for and we would not do is refused.
"""

import math
from collections.abc import Mapping
from typing import Any

from orchestrator.data.presets.files import CONFIG, PresetFiles, open_files
from orchestrator.data.presets.preset import Pixels, Preset
from orchestrator.data.presets.vocabularies import keras_tokenizer, transformers_tokenizer
from orchestrator.errors import UserError

# RoBERTa is XLM-RoBERTa with another vocabulary, and only the latter's converter keeps all its embeddings.
_TRANSFORMERS = {
    "bert": "BertBackbone",
    "distilbert": "DistilBertBackbone",
    "roberta": "XLMRobertaBackbone",
    "xlm-roberta": "XLMRobertaBackbone",
    "vit": "ViTBackbone",
}
_TIMM = tuple(f"resnet{depth}" for depth in (18, 26, 34, 50, 101, 152))
_KERAS_TEXT = ("BertBackbone", "DistilBertBackbone", "RobertaBackbone")
_KERAS_IMAGES = ("ResNetBackbone", "ViTBackbone")
_SUPPORTED = "BERT, DistilBERT, RoBERTa, XLM-RoBERTa, ViT and timm's plain ResNets are"
_POOLINGS = {
    "mean": "mean",
    "mean_tokens": "mean",
    "cls": "cls",
    "cls_token": "cls",
    "max": "max",
    "max_tokens": "max",
}
_RESAMPLINGS = ("nearest", "lanczos", "bilinear", "bicubic")  # in the order of Pillow's numbers
_LARGEST_SIDE = 4096
_WEIGHTS = "model.safetensors"
_WEIGHTS_INDEX = "model.safetensors.index.json"


def read_preset(name: str, revision: str | None = None) -> Preset:
    """Fetch and describe the preset. Its weights are fetched last, once it is known to be supported.

    Raises:
        UserError: There is no such preset, it is not supported, or the extra is not installed.
    """
    files = open_files(name, revision)
    config = files.settings(CONFIG, required=True)
    try:
        if "registered_name" in config:
            values = _keras(files, config)
        elif "model_type" in config:
            values = _transformers(files, config)
        elif "architecture" in config:
            values = _timm(files, config)
        else:
            raise UserError(f"{CONFIG} of {name} is not that of transformers, timm or keras-hub.")
        if "pixels" in values:
            _check_pixels(values["pixels"])
    except (LookupError, TypeError, AttributeError, ValueError, ArithmeticError) as error:
        raise UserError(f"The settings of {name} lack a value or have a wrong one: {error!r}.") from None
    return Preset(name, files.revision, dict(sorted(files.hashes.items())), **values)


def _check_pixels(pixels: Pixels) -> None:
    if not isinstance(pixels.size, int) or not 0 < pixels.size <= _LARGEST_SIDE:
        raise ValueError(f"the size of its images is {pixels.size}")
    if not all(map(math.isfinite, (*pixels.scale, *pixels.offset))):
        raise ValueError("the scaling of its pixels is not finite")


def _transformers(files: PresetFiles, config: dict[str, Any]) -> dict[str, Any]:
    kind = config["model_type"]
    if kind not in _TRANSFORMERS:
        raise _unsupported(files, f"the architecture {kind}", _SUPPORTED)
    if "auto_map" in config:
        raise UserError(f"{files.name} needs code from its repository, which is never run.")
    usual = {"position_embedding_type": "absolute", "is_decoder": False, "num_channels": 3}
    for key, value in usual.items():
        if config.get(key, value) != value:
            raise _unsupported(files, f"{key}={config[key]}")
    activation = config.get("hidden_act", config.get("activation", "gelu"))
    if activation != "gelu" and (kind == "vit" or activation not in ("relu", "gelu_new")):
        raise _unsupported(files, f"the activation {activation}")
    read_inputs = _vit if kind == "vit" else _text_encoder
    return {
        "layout": "transformers",
        "backbone": _TRANSFORMERS[kind],
        "config": {key: value for key, value in config.items() if not isinstance(value, dict)},
        **read_inputs(files, config),
        "weight_files": _safetensors(files),
    }


def _text_encoder(files: PresetFiles, config: Mapping[str, Any]) -> dict[str, Any]:
    # RoBERTa's first two positions are those of its padding.
    reserved = 2 if config["model_type"].endswith("roberta") else 0
    positions = config["max_position_embeddings"] - reserved
    values: dict[str, Any] = {}
    modules = files.settings("modules.json")
    for module in modules:
        kind = module["type"].rpartition(".")[2]
        if kind == "Pooling":
            values["pooling"] = _pooling(files, files.settings(f"{module['path']}/{CONFIG}", required=True))
        elif kind == "Normalize":
            values["normalises"] = True
        elif kind != "Transformer" or module["path"]:
            raise _unsupported(files, f"a sentence-transformers module {module['path'] or kind}")
    own = {}
    if modules:
        own = files.settings("sentence_bert_config.json")
        if files.settings("config_sentence_transformers.json").get("default_prompt_name"):
            raise _unsupported(files, "a default prompt")
    length = own.get("max_seq_length") or files.settings("tokenizer_config.json").get("model_max_length")
    return values | {
        "tokenizer": transformers_tokenizer(files, config["vocab_size"], bool(own.get("do_lower_case"))),
        "length": int(min(length or positions, positions)),
        "positions": positions,
    }


def _pooling(files: PresetFiles, settings: Mapping[str, Any]) -> str:
    flags = [key.removeprefix("pooling_mode_") for key, value in settings.items() if value is True]
    mode = settings.get("pooling_mode") or [flag for flag in flags if flag != "include_prompt"]
    if not isinstance(mode, str):
        mode = " and ".join(mode)
    if mode not in _POOLINGS:
        raise _unsupported(files, f"the pooling {mode}", "mean, cls and max are")
    return _POOLINGS[mode]


def _vit(files: PresetFiles, config: Mapping[str, Any]) -> dict[str, Any]:
    told = files.settings("preprocessor_config.json", required=True)
    if told.get("do_center_crop"):
        raise _unsupported(files, "do_center_crop")
    mean = told.get("image_mean", [0.5] * 3)
    deviation = told.get("image_std", [0.5] * 3)
    if not told.get("do_normalize", True):
        mean = [0] * 3
        deviation = [1] * 3
    factor = 1
    if told.get("do_rescale", True):
        factor = told.get("rescale_factor", 1 / 255)
    scaling = _scaling(mean, deviation, factor)
    pixels = Pixels(config["image_size"], True, 0, _RESAMPLINGS[told.get("resample", 2)], *scaling)
    return {"pooling": "cls", "pixels": pixels}


def _timm(files: PresetFiles, config: dict[str, Any]) -> dict[str, Any]:
    if config["architecture"] not in _TIMM or config.get("model_args"):
        raise _unsupported(files, f"the architecture {config['architecture']}", _SUPPORTED)
    told = config["pretrained_cfg"]
    crop = 0 if told.get("crop_mode") == "squash" else told.get("crop_pct", 0.875)
    scaling = _scaling(told["mean"], told["std"], 1 / 255)
    return {
        "layout": "timm",
        "backbone": "ResNetBackbone",
        "config": {"architecture": config["architecture"]},
        "pixels": Pixels(told["input_size"][-1], False, crop, told["interpolation"], *scaling),
        "weight_files": _safetensors(files),
    }


def _keras(files: PresetFiles, saved: dict[str, Any]) -> dict[str, Any]:
    backbone = saved["class_name"]
    known = _KERAS_TEXT + _KERAS_IMAGES
    if backbone not in known:
        supported = f"of keras-hub's own presets, {', '.join(known)} are"
        raise _unsupported(files, f"the architecture {backbone}", supported)
    config = {
        key: _plain(files, value)
        for key, value in saved["config"].items()
        if key not in ("name", "trainable", "dtype")
    }
    values = {"layout": "keras", "backbone": backbone, "config": config, "weight_files": ["model.weights.h5"]}
    if backbone in _KERAS_TEXT:
        values["length"] = values["positions"] = config["max_sequence_length"]
        values["tokenizer"] = keras_tokenizer(files, config["vocabulary_size"])
    else:
        told = files.settings("image_converter.json", required=True)["config"]
        size = (_plain(files, told.get("image_size")) or [224])[0]
        scale = _by_channel(_plain(files, told.get("scale") or 1))
        offset = _by_channel(_plain(files, told.get("offset") or 0))
        is_vit = backbone == "ViTBackbone"
        crop = float(told.get("crop_to_aspect_ratio", True))
        values["pixels"] = Pixels(size, is_vit, crop, told.get("interpolation", "bilinear"), scale, offset)
        if is_vit:
            values["pooling"] = "cls"
    files.require("model.weights.h5")
    return values


def _by_channel(value: Any) -> list[float]:
    if isinstance(value, list):
        return value
    return [value] * 3


def _plain(files: PresetFiles, value: Any) -> Any:
    """Let only numbers, texts and lists through, as Keras would import whatever a saved object names."""
    if isinstance(value, dict) and value.get("class_name") == "__tuple__":
        value = value["config"]["value"]
    if isinstance(value, dict):
        raise UserError(f"{files.name} names an object to build in its settings, and its code is never run.")
    if isinstance(value, list):
        return [_plain(files, item) for item in value]
    return value


def _safetensors(files: PresetFiles) -> list[str]:
    if files.find(_WEIGHTS):
        return [_WEIGHTS]
    parts = sorted(set(files.settings(_WEIGHTS_INDEX).get("weight_map", {}).values()))
    try:
        for part in parts or [_WEIGHTS]:
            files.require(part)
    except UserError as error:
        raise UserError(f"{error} Weights in a pickle, such as pytorch_model.bin, are never read.") from None
    return parts


def _scaling(means: list[float], deviations: list[float], factor: float) -> tuple[list[float], list[float]]:
    scale = [factor / deviation for deviation in deviations]
    offset = [-mean / deviation for mean, deviation in zip(means, deviations, strict=True)]
    return scale, offset


def _unsupported(files: PresetFiles, what: str, supported: str = "") -> UserError:
    if supported:
        supported = f"; {supported}"
    return UserError(f"{files.name} has {what}, which is not supported{supported}.")
