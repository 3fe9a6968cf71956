"""Learns statistics, categories and the vocabulary, from the training rows alone."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orchestrator.data.build.job import TEST, TRAIN, BuildJob, marked_chunks, summed, with_rows
from orchestrator.data.cache.arrays import mixed, offsets_of
from orchestrator.data.columns.base import Column
from orchestrator.data.columns.numeric import Standardised
from orchestrator.data.columns.target import Target
from orchestrator.data.columns.text import AnyTokenizer, TextColumn, Tokenizer, count_words, train_tokenizer
from orchestrator.data.read.tables.arrays import as_text
from orchestrator.data.read.tables.pieces import CountedPiece

VOCABULARY_ROWS = 100_000
# Of large data, the vocabulary's rows come from the starts of this many pieces, so that little is read twice.
VOCABULARY_PIECES = 32
VOCABULARY_CHARACTERS_PER_ROW = 1000


def fit_columns(
    job: BuildJob, columns: Sequence[Column], inherited: Collection[str], vocabulary: AnyTokenizer | None
) -> list[Column]:
    """Complete the planned columns. Those that are `inherited` from an earlier run stay as they are."""
    measured = {}
    for index, column in enumerate(columns):
        is_rescaled = job.settings.refit_scaling and isinstance(column, Standardised)
        if column.measured and (column.name not in inherited or is_rescaled):
            measured[index] = column
    totals = {}
    if measured:
        totals = summed(job.run_on_rows("Measuring", _measure, job.roles == TRAIN, measured))
    fitted = list(columns)
    for index, column in measured.items():
        new: Any = column.fitted(totals[index])
        if column.name in inherited and isinstance(column, Standardised):
            # The earlier run's weights expect as many numbers as they had.
            new = replace(column, mean=new.mean, scale=new.scale)
        fitted[index] = new

    texts = {column.name: column for column in columns if isinstance(column, TextColumn)}
    for index, column in enumerate(columns):
        if isinstance(column, TextColumn):
            vocabulary = vocabulary or _train_vocabulary(job, list(texts.values()))
            fitted[index] = replace(column, tokenizer=vocabulary)
    return fitted


def with_labels(job: BuildJob, target: Target) -> Target:
    """Give the target the labels of all splits, so that no score leaves out a label that training lacks."""
    total = Counter(summed(job.run_on_rows("Finding the labels", _count_labels, job.roles <= TEST, target)))
    labelled = target.with_labels(total)
    job.warnings.extend(labelled.label_warnings(total))
    if target.classes and labelled.classes != target.classes:
        job.remarks.append(
            "This data has labels that the earlier run lacks, so its labels are numbered anew."
        )
    return labelled


def _count_labels(piece: CountedPiece, used: np.ndarray, target: Target) -> dict[Any, int]:
    return summed(map(target.count_labels, marked_chunks(piece, used, target.sources)))


def _measure(piece: CountedPiece, training: np.ndarray, columns: dict[int, Column]) -> dict[int, Any]:
    names = [name for column in columns.values() for name in column.sources]
    return summed(
        {index: column.measure(column.cells(chunk)) for index, column in columns.items()}
        for chunk in marked_chunks(piece, training, names)
    )


def _train_vocabulary(job: BuildJob, columns: Sequence[Column]) -> Tokenizer:
    # In this process: the workers are still importing.
    counts = [_count_words(piece, columns, rows) for piece, rows in _vocabulary_rows(job)]
    return train_tokenizer(counts, job.settings.vocabulary_size)


def _vocabulary_rows(job: BuildJob) -> list[tuple[CountedPiece, np.ndarray]]:
    """Choose the rows that the vocabulary is trained on. Each piece's marks end at its last such row."""
    training = job.marked_pieces(job.roles == TRAIN)
    ordinals = offsets_of(np.array([rows.sum() for _, rows in training]))
    if len(training) > VOCABULARY_PIECES / 2 and ordinals[-1] > 10 * VOCABULARY_ROWS:
        spread = np.unique(np.linspace(0, len(training) - 1, VOCABULARY_PIECES).round().astype(int))
        share = VOCABULARY_ROWS // len(spread)
        training = [training[index] for index in spread]
        for _, rows in training:
            rows &= rows.cumsum() <= share
    else:
        fraction = VOCABULARY_ROWS / ordinals[-1]
        for (_, rows), first, last in zip(training, ordinals, ordinals[1:], strict=False):
            rows[rows] = mixed(np.arange(first, last)) / 2**64 <= fraction
    return [(piece, np.trim_zeros(rows, "b")) for piece, rows in training if rows.any()]


def _count_words(piece: CountedPiece, columns: Sequence[Column], rows: np.ndarray) -> pa.Table:
    texts = []
    # The marks may end within a chunk.
    for chunk, taken in with_rows(piece.chunks([column.name for column in columns]), rows):
        for column in columns:
            text = as_text(column.cells(chunk).take(np.flatnonzero(taken)))
            # Composed before it is cut, so that both Unicode forms give the same vocabulary.
            if (pc.max(pc.binary_length(text)).as_py() or 0) > VOCABULARY_CHARACTERS_PER_ROW:
                text = pc.utf8_slice_codeunits(text, 0, 3 * VOCABULARY_CHARACTERS_PER_ROW)
                text = pc.utf8_normalize(text, "NFC")
                text = pc.utf8_slice_codeunits(text, 0, VOCABULARY_CHARACTERS_PER_ROW)
            texts.append(text)
    return count_words(pa.concat_arrays(texts))
