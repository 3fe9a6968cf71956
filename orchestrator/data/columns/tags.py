"""A tag for each word, and the column of those words. Each tag stands at its word's first subword."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orchestrator.data.cache.arrays import Ragged, id_type, offsets_of
from orchestrator.data.columns.base import Column, Encoded
from orchestrator.data.columns.items import lengths_of, read_items, with_label_names
from orchestrator.data.columns.kinds import Planner
from orchestrator.data.columns.labels import counted, spellings
from orchestrator.data.columns.target import (
    PREDICTION,
    Columns,
    Kinds,
    LabelledTarget,
    label_lists,
    side_by_side,
)
from orchestrator.data.columns.text import AnyTokenizer, TextColumn, Tokenizer
from orchestrator.data.fields import Field
from orchestrator.data.read.tables.arrays import reasons
from orchestrator.data.read.tables.names import folded
from orchestrator.data.read.tables.pieces import Chunk
from orchestrator.errors import UserError
from orchestrator.terminal import count, listed

_NAMES_OF_WORDS = ("words", "tokens", "word", "token", "text", "sentence", "단어", "토큰", "문장")
# A word that is empty, or holds what the tokenizer takes for a space, would not start exactly one word.
_NO_PART_OF_A_WORD = r"^$|[\x00-\x20\x7f\pZ▁]"


@dataclass(frozen=True)
class WordsColumn(TextColumn):
    """A sentence as a list of words, or as text with spaces between them. It is never cut short."""

    kind = "words"

    def cells(self, chunk: Chunk) -> pa.Array:
        return read_items(chunk.column(self.name))

    def encode(self, cells: pa.Array) -> Encoded:
        subwords, rejected, _ = _subwords(self, cells)
        return Encoded(subwords, rejected)


@dataclass(frozen=True)
class TagsTarget(LabelledTarget):
    """A row is as long as the subwords of `words`: a tag's index plus 1 where a word starts, and else 0."""

    words: str = ""
    max_tokens: int = 0
    tokenizer: AnyTokenizer = dataclasses.field(default=Tokenizer(b""), repr=False)

    kind = "tags"

    @classmethod
    def input_kinds(cls, names: Sequence[str], kinds: Kinds) -> Kinds:
        possible = [name for name, kind in kinds.items() if kind != "ignore"]
        named = [name for usual in _NAMES_OF_WORDS for name in possible if folded(name) == usual]
        if len(possible) != 1 and not named:
            raise UserError(
                f"Tags need one column of words, and the data has {listed(possible, 10) or 'none'}.\n"
                "Name it with data.inputs=[COLUMN]."
            )
        return {(named or possible)[0]: "text"}

    @classmethod
    def planned(cls, names: Sequence[str], inputs: Sequence[Column], planner: Planner) -> Self:
        settings = planner.settings
        if len(settings.inputs or ()) > 1 or not isinstance(inputs[0], TextColumn):
            raise UserError("Tags are learned from one column of words.\nName it with data.inputs=[COLUMN].")
        return cls(names[0], fold_case=settings.fold_case)

    def input_columns(self, inputs: list[Column]) -> list[Column]:
        return [
            WordsColumn(column.name, column.max_tokens) for column in inputs if isinstance(column, TextColumn)
        ]

    def count_labels(self, chunk: Chunk) -> Counter[Any]:
        return counted(*spellings(read_items(with_label_names(chunk, self.name)).flatten()))

    def label_warnings(self, counts: Counter[Any]) -> Iterator[str]:
        return self.warnings(counts, "tag those words O, or leave their sentences out", "word")

    def aligned_with(self, inputs: Sequence[Column]) -> Self:
        (words,) = inputs
        assert isinstance(words, WordsColumn)
        return replace(self, words=words.name, max_tokens=words.max_tokens, tokenizer=words.tokenizer)

    def cells(self, chunk: Chunk) -> pa.Array:
        return side_by_side(chunk.column(self.words), with_label_names(chunk, self.name))

    def field(self) -> Field:
        return Field("tags", (None,), "int32", (len(self.values),))

    def encode(self, cells: pa.Array) -> Encoded:
        words = read_items(cells.field(0))
        tags = read_items(cells.field(1))
        word_counts = lengths_of(words)
        tag_counts = lengths_of(tags)
        rejected = reasons(word_counts == 0, f"{self.words} has no words")
        for row in np.flatnonzero(word_counts != tag_counts).tolist():
            rejected[row] = (
                f"{self.name} has {count(tag_counts[row], 'tag')} for the {count(word_counts[row], 'word')} "
                f"of {self.words}"
            )
        labels, codes = spellings(tags.flatten())
        ids = self.indices(labels)[codes]
        rows = np.arange(len(cells)).repeat(tag_counts)
        for item in np.flatnonzero(ids < 0):
            reason = f"{self.name} has {labels[codes[item]]!r}, which is not one of the run's tags"
            rejected.setdefault(int(rows[item]), reason)

        column = WordsColumn(self.words, self.max_tokens, tokenizer=self.tokenizer)
        subwords, bad_sentences, starts = _subwords(column, words)
        usable = ~np.isin(np.arange(len(cells)), [*rejected, *bad_sentences])
        values = np.zeros(len(subwords.values), id_type(len(self.values)))
        values[starts[usable.repeat(word_counts)]] = ids[usable[rows]] + 1
        return Encoded(Ragged(values, subwords.offsets), rejected)

    def predictions(self, outputs: Columns) -> Columns:
        if "tags" not in outputs:
            return {}
        return {PREDICTION: label_lists(self.values, (row[row > 0] - 1 for row in outputs.pop("tags")))}

    def describe(self) -> str:
        return f"one of {len(self.values):,} tags for each word"


def _subwords(column: WordsColumn, sentences: pa.Array) -> tuple[Ragged, dict[int, str], np.ndarray]:
    """Return the sentences' subwords, the rejected rows, and where among all subwords each word starts."""
    tokenizer = column.tokenizer
    ids = tokenizer.encode(
        pc.replace_substring_regex(sentences.flatten().fill_null(""), _NO_PART_OF_A_WORD, "_")
    )
    word_counts = lengths_of(sentences)
    rows = np.arange(len(sentences)).repeat(word_counts)
    starts = ids.offsets[:-1]

    # A task finds the words by their first subwords, and a user's own vocabulary may not mark those.
    marks = offsets_of(tokenizer.word_starts[ids.values])
    has_one_mark = np.diff(marks[ids.offsets]) == 1
    starts_with_mark = marks[np.minimum(starts + 1, len(marks) - 1)] > marks[starts]
    rejected = dict.fromkeys(
        rows[~(has_one_mark & starts_with_mark)].tolist(),
        f"{column.name} has a word whose start the subwords of data.tokenizer do not mark",
    )

    offsets = ids.offsets[offsets_of(word_counts)]
    framed = tokenizer.framed(Ragged(ids.values, offsets))
    lengths = np.diff(framed.offsets)
    for row in np.flatnonzero(lengths > column.max_tokens).tolist():
        rejected[row] = (
            f"{column.name} has {lengths[row]:,} subwords, more than "
            f"data.max_tokens={column.max_tokens}, and cutting it would lose tags"
        )
    # Half of what a sentence gains stands before its words.
    shifts = framed.offsets - offsets + tokenizer.frame_tokens // 2
    return framed, rejected, starts + shifts[rows]
