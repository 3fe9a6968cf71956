"""keras-hub's private names: its converters of other libraries' weights, and the parts of its layers."""

import functools
import importlib
from types import ModuleType
from typing import NamedTuple

import keras

from orchestrator.compat import features
from orchestrator.compat.patches import permanent

_CONVERTERS = {
    "BertBackbone": "transformers.convert_bert",
    "DistilBertBackbone": "transformers.convert_distilbert",
    "XLMRobertaBackbone": "transformers.convert_xlm_roberta",
    "ViTBackbone": "transformers.convert_vit",
    "ResNetBackbone": "timm.convert_resnet",
}


@functools.cache
def import_keras_hub() -> ModuleType:
    """Import keras-hub, whose release 0.32 looks for two functions where Keras had them before 3.16."""
    features.PRETRAINED_ENCODERS.require()
    from keras.src import backend
    from keras.src.backend.common import masking

    for name in ("get_keras_mask", "set_keras_mask"):
        if not hasattr(backend, name):
            permanent.replace(backend, name, getattr(masking, name))
    return importlib.import_module("keras_hub")


def converter_of(backbone: str) -> ModuleType:
    """Return the module that has a backbone's `convert_backbone_config` and `convert_weights`."""
    import_keras_hub()
    return importlib.import_module(f"keras_hub.src.utils.{_CONVERTERS[backbone]}")


class BlockParts(NamedTuple):
    """The sublayers of a `TransformerEncoder`, in the order of their use."""

    attention: keras.layers.MultiHeadAttention
    scores_dropout: keras.layers.Dropout
    attention_dropout: keras.layers.Dropout
    attention_norm: keras.layers.LayerNormalization
    widen: keras.layers.Dense
    narrow: keras.layers.Dense
    output_dropout: keras.layers.Dropout
    output_norm: keras.layers.LayerNormalization


def parts_of(block: keras.Layer) -> BlockParts:
    return BlockParts(
        block._self_attention_layer,
        block._self_attention_layer._dropout_layer,
        block._self_attention_dropout,
        block._self_attention_layer_norm,
        block._feedforward_intermediate_dense,
        block._feedforward_output_dense,
        block._feedforward_dropout,
        block._feedforward_layer_norm,
    )
