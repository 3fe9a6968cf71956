"""A preset's tokenizer, from its `tokenizer.json` or from the vocabulary of an older layout."""

import json
from pathlib import Path
from typing import Any

from orchestrator.data.presets.files import PresetFiles
from orchestrator.data.presets.tokenizer import PresetTokenizer, compiled
from orchestrator.errors import UserError

_ASSETS = "assets/tokenizer"
_LONGEST_TOKEN = 1000
_BERT_SPECIALS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
# The settings of transformers' BERT tokenizers that win over their files, by the normaliser's names.
_BERT_SETTINGS = {
    "lowercase": "do_lower_case",
    "strip_accents": "strip_accents",
    "handle_chinese_chars": "tokenize_chinese_chars",
}


def transformers_tokenizer(files: PresetFiles, tokens: int, lowercases: bool) -> PresetTokenizer:
    """Read the tokenizer of a preset whose encoder has this many `tokens` in its embeddings."""
    settings = files.settings("tokenizer_config.json")
    told = {ours: settings[theirs] for ours, theirs in _BERT_SETTINGS.items() if theirs in settings}
    kind = settings.get("tokenizer_class") or "BertTokenizer"
    is_berts = kind.removesuffix("Fast") in ("BertTokenizer", "DistilBertTokenizer")
    if path := files.find("tokenizer.json"):
        model = path.read_bytes()
        if is_berts and told and b"BertNormalizer" in model:
            content = files.settings("tokenizer.json")
            if content["normalizer"]["type"] == "BertNormalizer":
                model = _as_bytes(content | {"normalizer": content["normalizer"] | told})
    elif is_berts and (path := files.find("vocab.txt")):
        model = _word_pieces(path, **told)
    else:
        raise UserError(f"{files.name} has no tokenizer.json, and its tokenizer cannot be read without one.")
    return _described(files.name, model, tokens, lowercases)


def keras_tokenizer(files: PresetFiles, tokens: int) -> PresetTokenizer:
    saved = files.settings("tokenizer.json", required=True)
    settings = saved.get("config", {})
    kind = saved.get("class_name")
    if kind in ("BertTokenizer", "DistilBertTokenizer"):
        told = {name: bool(settings.get(name)) for name in ("lowercase", "strip_accents")}
        model = _word_pieces(files.require(f"{_ASSETS}/vocabulary.txt"), **told)
    elif kind == "RobertaTokenizer":
        vocabulary = files.settings(f"{_ASSETS}/vocabulary.json", required=True)
        model = _byte_pairs(vocabulary, files.require(f"{_ASSETS}/merges.txt"))
    else:
        raise UserError(f"The {kind} of {files.name} is not supported. Use the model's hf:// name.")
    return _described(files.name, model, tokens, lowercases=False)


def _described(name: str, model: bytes, tokens: int, lowercases: bool) -> PresetTokenizer:
    """Learn what a tokenizer puts around texts from its answers, as its file can say that in many ways."""
    try:
        tokenizer = compiled(model)
        a, b, spaced, both = (
            tokenizer.encode(text, add_special_tokens=False).ids for text in ("a", "b", " b", "a b")
        )
        one = tokenizer.encode("a").ids
        two = tokenizer.encode(("a", "b"))
    except ValueError as error:
        raise UserError(f"The tokenizer of {name} cannot be read: {error}") from None
    joint = two.ids[len(one) : -len(b) - 1]
    if one[1:-1] != a or two.ids != [*one, *joint[:1], *b, one[-1]]:
        raise UserError(f"The tokenizer of {name} is not supported: it must put one token on each side.")
    if tokenizer.get_vocab_size() > tokens:
        raise UserError(
            f"The tokenizer of {name} has {tokenizer.get_vocab_size():,} tokens, and its model {tokens:,}."
        )
    unknown = [found for token in ("[UNK]", "<unk>") if (found := tokenizer.token_to_id(token)) is not None]
    return PresetTokenizer(
        model,
        tokens,
        opening=one[0] + 1,
        closing=one[-1] + 1,
        unknown=[*unknown, one[-1]][0] + 1,
        joint=joint[0] + 1 if joint else 0,
        second_segment=two.type_ids[-1],
        lowercases=lowercases,
        needs_space=both != a + b and both == a + spaced,
    )


def _word_pieces(vocabulary: Path, **told: Any) -> bytes:
    lines = vocabulary.read_bytes().decode(errors="replace").removesuffix("\n").split("\n")
    ids = {line.removesuffix("\r"): index for index, line in enumerate(lines)}
    # The tokenizers library ends the process at a token of some 20,000 letters.
    if max(map(len, ids)) > _LONGEST_TOKEN or not ids.keys() >= {"[CLS]", "[SEP]"}:
        raise UserError(f"{vocabulary} is no vocabulary of BERT's: one token a line, with [CLS] and [SEP].")
    usual = {"clean_text": True, "handle_chinese_chars": True, "strip_accents": None, "lowercase": True}
    pieces = {"unk_token": "[UNK]", "continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    ends = {"cls": ["[CLS]", ids["[CLS]"]], "sep": ["[SEP]", ids["[SEP]"]]}
    return _as_bytes(
        {
            "added_tokens": _specials(ids, _BERT_SPECIALS),
            "normalizer": {"type": "BertNormalizer", **usual, **told},
            "pre_tokenizer": {"type": "BertPreTokenizer"},
            "post_processor": {"type": "BertProcessing", **ends},
            "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
            "model": {"type": "WordPiece", "vocab": ids, **pieces},
        }
    )


def _byte_pairs(ids: dict[str, int], merges: Path) -> bytes:
    pairs = [
        line for line in merges.read_text("utf-8").split("\n") if line and not line.startswith("#version:")
    ]
    flags = {"add_prefix_space": False, "trim_offsets": True}
    ends = {"cls": ["<s>", ids.get("<s>", 0)], "sep": ["</s>", ids.get("</s>", 0)]}
    return _as_bytes(
        {
            "added_tokens": _specials(ids, ("<s>", "<pad>", "</s>", "<mask>")),
            "pre_tokenizer": {"type": "ByteLevel", **flags},
            "post_processor": {"type": "RobertaProcessing", **ends, **flags},
            "decoder": {"type": "ByteLevel", **flags},
            "model": {"type": "BPE", "vocab": ids, "merges": pairs},
        }
    )


def _specials(ids: dict[str, int], tokens: tuple[str, ...]) -> list[dict[str, Any]]:
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return [
        {"id": ids[token], "content": token, "special": True, **flags} for token in tokens if token in ids
    ]


def _as_bytes(content: dict[str, Any]) -> bytes:
    return json.dumps({"version": "1.0"} | content, ensure_ascii=False).encode()
