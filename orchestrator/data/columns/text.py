"""A column of text, as SentencePiece subwords: trained on the training rows, or supplied by the user.

Text is composed (NFC) and otherwise kept as written, so that decoding gives it back. NFKC, SentencePiece's
own default, would turn jamo such as ㅋㅋ into other characters.
"""

import dataclasses
import io
import itertools
import math
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import sentencepiece

from orchestrator.data.cache.arrays import Ragged, id_type, offsets_of
from orchestrator.data.columns.base import Column, Encoded
from orchestrator.data.columns.lists import cut_remark
from orchestrator.data.columns.words import WordMemory
from orchestrator.data.fields import END, PAD, START, UNKNOWN, Field
from orchestrator.data.presets.tokenizer import PresetTokenizer
from orchestrator.data.read.tables.arrays import as_text, reasons
from orchestrator.data.read.tables.pieces import MOST_FIELD_BYTES
from orchestrator.errors import UserError

# No subword is nearly this long, so the rest of a long text need not be tokenised just to be cut.
_CHARACTERS_PER_TOKEN = 64


# The special ids, one for each byte of a character without a subword, and the mark of a word's start.
_RESERVED = 4 + 256 + 1
_LONGEST_TRAINING_WORD = 256
_MOST_TRAINING_WORDS = 200_000


@dataclass(frozen=True)
class Tokenizer:
    """A SentencePiece model.

    A `foreign` model may number its special pieces otherwise, and may join words into one piece.
    """

    model: bytes
    foreign: bool = False

    frame_tokens: ClassVar[int] = 0

    @classmethod
    def read(cls, path: Path) -> "Tokenizer":
        try:
            model = path.read_bytes()
            if sentencepiece.SentencePieceProcessor(model_proto=model).vocab_size():
                return cls(model, foreign=not _is_like_ours(model))
        except (RuntimeError, ValueError):
            pass
        raise UserError(f"data.tokenizer={path} is not a SentencePiece model.\nName its .model file.")

    @property
    def size(self) -> int:
        return len(self._pieces)

    def encode(self, text: pa.Array) -> Ragged:
        if not self.foreign:
            return _word_memory(self).encode(text)
        ids = _processor(self.model).encode(pc.utf8_normalize(text, "NFC").to_pylist(), num_threads=1)
        pieces = np.fromiter(itertools.chain.from_iterable(ids), np.int64)
        return Ragged(self._ids[pieces], offsets_of(np.fromiter(map(len, ids), np.int64)))

    def framed(self, ids: Ragged) -> Ragged:
        """Return the ids as a model takes them. Ours need no tokens around a text."""
        return ids

    def decode(self, rows: Iterable[Sequence[int]]) -> list[str]:
        """Return each row's text, up to its first END."""
        texts = []
        for row in rows:
            ids = np.append(np.asarray(row, np.int64), END)
            ids = ids[: np.argmax(ids == END)]
            pieces = self._pieces[ids[(ids != PAD) & (ids != START)]]
            texts.append(_processor(self.model).decode(pieces.tolist()))
        return texts

    @cached_property
    def word_starts(self) -> np.ndarray:
        """Mark the ids that are the first subword of a word."""
        processor = _processor(self.model)
        return np.array(
            [at >= 0 and processor.id_to_piece(at).startswith("▁") for at in self._pieces.tolist()]
        )

    @cached_property
    def _pieces(self) -> np.ndarray:
        """Return the model's own number for each of our ids, and -1 for a special id that it lacks."""
        processor = _processor(self.model)
        special = [processor.pad_id(), processor.unk_id(), processor.bos_id(), processor.eos_id()]
        return np.concatenate([special, np.setdiff1d(np.arange(processor.vocab_size()), special)])

    @cached_property
    def _ids(self) -> np.ndarray:
        return np.argsort(self._pieces)[(self._pieces < 0).sum() :].astype(id_type(self.size))


AnyTokenizer = Tokenizer | PresetTokenizer


def _is_like_ours(model: bytes) -> bool:
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    proto = ModelProto.FromString(model)
    trainer = proto.trainer_spec
    normaliser = proto.normalizer_spec
    return (
        trainer.model_type == trainer.BPE
        and (trainer.pad_id, trainer.unk_id, trainer.bos_id, trainer.eos_id) == (PAD, UNKNOWN, START, END)
        and trainer.byte_fallback
        and not normaliser.precompiled_charsmap
        and normaliser.add_dummy_prefix
        and normaliser.remove_extra_whitespaces
        and not any("▁" in piece.piece[1:] for piece in proto.pieces)
    )


@lru_cache(maxsize=4)
def _processor(model: bytes) -> sentencepiece.SentencePieceProcessor:
    return sentencepiece.SentencePieceProcessor(model_proto=model)


@lru_cache(maxsize=2)
def _word_memory(tokenizer: Tokenizer) -> WordMemory:
    def encode_words(words: list[bytes]) -> list[list[int]]:
        composed = [unicodedata.normalize("NFC", word.decode(errors="replace")) for word in words]
        return _processor(tokenizer.model).encode(composed, num_threads=1)

    return WordMemory(encode_words, id_type(tokenizer.size))


def count_words(text: pa.Array) -> pa.Table:
    counts = pc.value_counts(pc.ascii_split_whitespace(text).flatten())
    return pa.table({"word": counts.field("values"), "count": counts.field("counts")})


def _default_size(words: int) -> int:
    """Choose a size that grows with the text, so that most subwords are met often enough to be learned."""
    return min(32_000, max(1000, 500 * round(math.sqrt(words) / 25)))


def train_tokenizer(word_counts: Sequence[pa.Table], size: int | None) -> Tokenizer:
    """Train a byte-pair encoding, which is ten times quicker than a unigram model."""
    table = pa.concat_tables(word_counts)
    words = pc.utf8_normalize(pc.utf8_slice_codeunits(table["word"], 0, _LONGEST_TRAINING_WORD), "NFC")
    table = table.set_column(0, "word", words)
    table = table.group_by("word", use_threads=False).aggregate([("count", "sum")])
    wanted = size or _default_size(pc.sum(table["count_sum"]).as_py() or 0)
    # Ties go by length, so that the cut favours no part of the alphabet.
    table = table.append_column("length", pc.binary_length(table["word"]))
    order = [("count_sum", "descending"), ("length", "ascending"), ("word", "ascending")]
    table = table.sort_by(order)[:_MOST_TRAINING_WORDS]
    words = table["word"].to_pylist()
    counts = table["count_sum"].to_pylist()
    letters = _letters_by_use(words, counts)
    if size is None:
        wanted = max(wanted, min(_RESERVED + 2 * len(letters), 32_000))
    # The rarest letters are left to their bytes when they would crowd out the subwords.
    dropped = dict.fromkeys([*range(33), *map(ord, letters[(wanted - _RESERVED) * 4 // 5 :])], " ")
    lines = [
        f"{kept}\t{count}"
        for word, count in zip(words, counts, strict=True)
        if (kept := word.translate(dropped).strip(" "))
    ]
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*lines, ".\t1"]),
        input_format="tsv",
        model_writer=model,
        model_type="bpe",
        vocab_size=wanted,
        hard_vocab_limit=False,
        character_coverage=1.0,
        byte_fallback=True,
        normalization_rule_name="identity",
        pad_id=PAD,
        unk_id=UNKNOWN,
        bos_id=START,
        eos_id=END,
        num_threads=1,
        minloglevel=2,
    )
    return Tokenizer(model.getvalue())


def _letters_by_use(words: Sequence[str], counts: Sequence[int]) -> list[str]:
    codes = np.frombuffer("".join(words).encode("utf-32-le"), np.uint32)
    uses = np.bincount(codes, np.repeat(counts, list(map(len, words))).astype(float))
    return list(map(chr, np.argsort(-uses, kind="stable")[: np.count_nonzero(uses)]))


@dataclass(frozen=True)
class TextColumn(Column):
    max_tokens: int
    is_target: bool = False
    tokenizer: AnyTokenizer = dataclasses.field(default=Tokenizer(b""), repr=False)

    kind = "text"

    def field(self) -> Field:
        return Field("tokens", (None,), "int32", (self.tokenizer.size,))

    def encode(self, cells: pa.Array) -> Encoded:
        text = as_text(cells)
        sizes = pc.binary_length(text).to_numpy()
        rejected = reasons(
            sizes > MOST_FIELD_BYTES,
            f"{self.name} is longer than the limit of {MOST_FIELD_BYTES:,} bytes",
        )
        enough = _CHARACTERS_PER_TOKEN * self.max_tokens
        if sizes.max(initial=0) > enough:
            text = pc.utf8_slice_codeunits(text, 0, enough)
        ids = self.tokenizer.encode(text)
        room = self.max_tokens - self.tokenizer.frame_tokens
        cut = (np.diff(ids.offsets) > room) | (pc.binary_length(text).to_numpy() < sizes)
        return Encoded(self.tokenizer.framed(ids.cut(room)), rejected, {cut_remark(self.max_tokens): cut})

    def describe(self) -> str:
        return f"{self.kind}, {self.tokenizer.size:,} subwords"
