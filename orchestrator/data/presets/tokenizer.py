"""A pretrained encoder's own tokenizer, in the format of the `tokenizers` library.

Our ids are its ids plus 1, because a batch is padded with 0 and its 0 may be a token. In a column of words
the first subword of each word has the vocabulary's size added, as nothing else shows where words start.
"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orchestrator.data.cache.arrays import Ragged, id_type, offsets_of
from orchestrator.data.presets.files import require_libraries
from orchestrator.runtime.devices.heap import trim_heap

_TEXTS_AT_ONCE = 4096


@dataclass(frozen=True)
class PresetTokenizer:
    """A tokenizer's file, and the tokens that it puts around texts.

    `opening` and `closing` stand around each text. Where two texts are joined, the second starts with
    `joint` instead, or with nothing if that is 0, and is of the segment `second_segment`.
    """

    model: bytes = field(repr=False)
    tokens: int
    opening: int
    closing: int
    unknown: int
    joint: int = 0
    second_segment: int = 0
    lowercases: bool = False
    needs_space: bool = False  # whether a word is marked by the space before it
    marks_words: bool = False

    frame_tokens: ClassVar[int] = 2

    @property
    def size(self) -> int:
        if self.marks_words:
            return 1 + 2 * self.tokens
        return 1 + self.tokens

    @cached_property
    def word_starts(self) -> np.ndarray:
        """For each id, whether it is the first subword of a word."""
        return np.arange(self.size) > self.tokens

    def encode(self, text: pa.Array) -> Ragged:
        """Encode each text without `opening` and `closing`. With `marks_words` each is one word."""
        if self.lowercases:
            text = pc.utf8_lower(text)
        values = [np.zeros(0, np.int32)]
        lengths = [np.zeros(0, np.int64)]
        for start in range(0, len(text), _TEXTS_AT_ONCE):
            texts = text[start : start + _TEXTS_AT_ONCE].to_pylist()
            if self.marks_words and self.needs_space:
                texts = [f" {word}" for word in texts]
            rows = [row.ids for row in compiled(self.model).encode_batch(texts, add_special_tokens=False)]
            if self.marks_words:  # a word that the normaliser removes still has a tag
                rows = [row or [self.unknown - 1] for row in rows]
            values.append(np.fromiter(itertools.chain.from_iterable(rows), np.int32) + 1)
            lengths.append(np.fromiter(map(len, rows), np.int64))
        ids = Ragged(np.concatenate(values).astype(id_type(self.size)), offsets_of(np.concatenate(lengths)))
        if self.marks_words:
            ids.values[ids.offsets[:-1]] += self.tokens
        return ids

    def framed(self, ids: Ragged) -> Ragged:
        """Put each row between `opening` and `closing`."""
        places = np.stack([ids.offsets[:-1], ids.offsets[1:]], axis=1).ravel()
        values = np.insert(ids.values, places, np.tile([self.opening, self.closing], len(ids)))
        return Ragged(values, ids.offsets + 2 * np.arange(len(ids) + 1))

    def own_ids(self, ids: np.ndarray) -> np.ndarray:
        """Return the publisher's numbers for ids that are not padding."""
        return (ids.astype(np.int64) - 1) % self.tokens

    def decode(self, rows: Iterable[Sequence[int]]) -> list[str]:
        ids = map(np.asarray, rows)
        return [compiled(self.model).decode(self.own_ids(row[row > 0]).tolist()) for row in ids]


@lru_cache(maxsize=1)
def compiled(model: bytes) -> Any:
    """Compile a tokenizer, without the padding and the truncation that its file may ask for."""
    require_libraries("tokenizers")
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_str(model.decode())
    tokenizer.padding = tokenizer.truncation = None
    return tokenizer.compile()


def release_tokenizer() -> None:
    """Free the compiled tokenizer, which may take hundreds of megabytes. Training does not use it."""
    if compiled.cache_info().currsize:
        compiled.cache_clear()
        trim_heap()
