"""Tiny encoders with random weights, laid out as their publishers do, and what those would compute.

Train on one with `model=pretrained model.preset=FOLDER`. Nothing here imports TensorFlow.
"""

import json
import string

import numpy as np
from safetensors.numpy import load_file, save_file
from scipy.special import erf, softmax

WIDTH, HEADS, POSITIONS, LENGTH, SIDE = 16, 2, 48, 24, 8
_LETTERS = [*string.ascii_lowercase, *string.digits, *map(chr, range(0xAC00, 0xAC00 + 11172, 4))]
# As in RoBERTa's vocabularies, 0 is a token and the padding has another number.
TOKENS = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", *".,?!'", *_LETTERS, *(f"##{letter}" for letter in _LETTERS)]


def text_encoder(folder, seed=0, layers=1, pooling="mean_tokens", **config):
    """A BERT in the layout of sentence-transformers, which spells English and a quarter of Hangul."""
    shapes = {
        "embeddings.word_embeddings.weight": (len(TOKENS), WIDTH),
        "embeddings.position_embeddings.weight": (POSITIONS, WIDTH),
        "embeddings.token_type_embeddings.weight": (2, WIDTH),
        **_norm("embeddings.LayerNorm"),
    }
    for name in (f"encoder.layer.{index}" for index in range(layers)):
        shapes |= _block(name, "attention.self") | _norm(f"{name}.attention.output.LayerNorm")
        shapes |= _norm(f"{name}.output.LayerNorm")
    sizes = {"vocab_size": len(TOKENS), "max_position_embeddings": POSITIONS, "type_vocab_size": 2}
    modules = [("", "Transformer"), ("1_Pooling", "Pooling")]
    files = {
        "config.json": {"model_type": "bert", **_sizes(layers), **sizes, **config},
        "modules.json": [
            {"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in modules
        ],
        "1_Pooling/config.json": {f"pooling_mode_{pooling}": True},
        "sentence_bert_config.json": {"max_seq_length": LENGTH},
        "tokenizer_config.json": {"do_lower_case": True, "strip_accents": False},
    }
    _write(folder, files, shapes, seed)
    (folder / "vocab.txt").write_text("\n".join(TOKENS) + "\n", "utf-8")
    return folder


def image_encoder(folder, seed=0):
    """A ViT for images of 8 by 8, in the layout of transformers."""
    layer = "encoder.layer.0"
    shapes = {
        "embeddings.patch_embeddings.projection.weight": (WIDTH, 3, 4, 4),
        "embeddings.patch_embeddings.projection.bias": (WIDTH,),
        "embeddings.cls_token": (1, 1, WIDTH),
        "embeddings.position_embeddings": (1, 5, WIDTH),
        **_block(layer, "attention.attention"),
        **_norm(f"{layer}.layernorm_before"),
        **_norm(f"{layer}.layernorm_after"),
        **_norm("layernorm"),
    }
    sizes = {"image_size": SIDE, "patch_size": 4, "qkv_bias": True, "attention_probs_dropout_prob": 0.0}
    files = {
        "config.json": {"model_type": "vit", **_sizes(1), **sizes},
        "preprocessor_config.json": {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.25, 0.3]},
    }
    _write(folder, files, shapes, seed)
    return folder


def own_ids(text):
    """For words of letters and digits that `TOKENS` has, without the tokens at the ends."""
    words = text.lower().split()
    return [TOKENS.index("##" * bool(at) + letter) for word in words for at, letter in enumerate(word)]


def token_vectors(folder, ids, segments=None):
    """BERT's last hidden states for one sequence, in NumPy."""
    weights = load_file(folder / "model.safetensors")
    values = weights["embeddings.word_embeddings.weight"][ids].astype(np.float64)
    values += weights["embeddings.position_embeddings.weight"][: len(ids)]
    values += weights["embeddings.token_type_embeddings.weight"][segments or [0] * len(ids)]
    values = _normalised(weights, "embeddings.LayerNorm", values)
    for index in range(json.loads((folder / "config.json").read_text())["num_hidden_layers"]):
        name = f"encoder.layer.{index}"
        values += _attended(weights, name, "attention.self", values)
        values = _normalised(weights, f"{name}.attention.output.LayerNorm", values)
        values = _normalised(weights, f"{name}.output.LayerNorm", values + _fed(weights, name, values))
    return values


def image_vector(folder, pixels):
    """ViT's first hidden state for one image of bytes, in NumPy."""
    weights, name = load_file(folder / "model.safetensors"), "encoder.layer.0"
    scaled = (pixels / 255 - [0.4, 0.5, 0.6]) / [0.2, 0.25, 0.3]
    projection = "embeddings.patch_embeddings.projection"
    patches = np.einsum("aybxc,wcyx->abw", scaled.reshape(2, 4, 2, 4, 3), weights[f"{projection}.weight"])
    patches = patches.reshape(4, WIDTH) + weights[f"{projection}.bias"]
    values = np.vstack([weights["embeddings.cls_token"][0], patches])
    values += weights["embeddings.position_embeddings"][0]
    before = _normalised(weights, f"{name}.layernorm_before", values)
    values += _attended(weights, name, "attention.attention", before)
    values += _fed(weights, name, _normalised(weights, f"{name}.layernorm_after", values))
    return _normalised(weights, "layernorm", values)[0]


def _sizes(layers):
    sizes = {"hidden_size": WIDTH, "num_attention_heads": HEADS, "intermediate_size": 2 * WIDTH}
    return sizes | {"num_hidden_layers": layers, "hidden_act": "gelu", "hidden_dropout_prob": 0.1}


def _norm(name):
    return {f"{name}.weight": (WIDTH,), f"{name}.bias": (WIDTH,)}


def _block(name, attention):
    square = [*(f"{attention}.{part}" for part in ("query", "key", "value")), "attention.output.dense"]
    kernels = dict.fromkeys(square, (WIDTH, WIDTH))
    kernels |= {"intermediate.dense": (2 * WIDTH, WIDTH), "output.dense": (WIDTH, 2 * WIDTH)}
    return {
        f"{name}.{part}.{kind}": shape if kind == "weight" else shape[:1]
        for part, shape in kernels.items()
        for kind in ("weight", "bias")
    }


def _write(folder, files, shapes, seed):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    random = np.random.default_rng(seed)
    weights = {name: random.normal(0, 0.3, shape).astype(np.float32) for name, shape in shapes.items()}
    for name in weights:
        weights[name] += "norm" in name.lower() and name.endswith("weight")
    save_file(weights, folder / "model.safetensors")


def _dense(weights, name, values):
    return values @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]


def _normalised(weights, name, values):
    standard = (values - values.mean(-1, keepdims=True)) / values.std(-1, keepdims=True)
    return standard * weights[f"{name}.weight"] + weights[f"{name}.bias"]


def _attended(weights, name, attention, values):
    query, key, value = (
        _dense(weights, f"{name}.{attention}.{part}", values).reshape(len(values), HEADS, -1)
        for part in ("query", "key", "value")
    )
    shares = softmax(np.einsum("ahd,bhd->hab", query, key) / np.sqrt(WIDTH / HEADS), axis=-1)
    mixed = np.einsum("hab,bhd->ahd", shares, value).reshape(len(values), WIDTH)
    return _dense(weights, f"{name}.attention.output.dense", mixed)


def _fed(weights, name, values):
    wide = _dense(weights, f"{name}.intermediate.dense", values)
    return _dense(weights, f"{name}.output.dense", wide * (1 + erf(wide / np.sqrt(2))) / 2)
