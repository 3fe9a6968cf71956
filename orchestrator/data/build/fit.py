"""Learns statistics, categories and the vocabulary, from the training rows alone."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orchestrator.data.build.job import TEST, TRAIN, Job, with_rows
from orchestrator.data.build.plan import Plan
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
    job: Job, columns: Sequence[Column], plan: Plan, vocabulary: AnyTokenizer | None
) -> list[Column]:
    kept = plan.settled - plan.rescaled
    measured = [column for column in columns if column.measured and column.name not in kept]
    calls = [(piece, measured, rows) for piece, rows in _training_rows(job)] if measured else []
    totals: dict[int, Any] = {}
    for part in job.run("Measuring", _measure, calls):
        _add(totals, part)
    fitted = {id(column): column.fitted(totals[index]) for index, column in enumerate(measured)}
    for column in measured:
        if column.name in plan.rescaled and isinstance(column, Standardised):
            # The earlier run's weights expect as many numbers as they had.
            fitted[id(column)] = column.scaled_like(fitted[id(column)])
    texts = [column for column in columns if isinstance(column, TextColumn)]
    if texts:
        distinct = list({column.name: column for column in texts}.values())
        vocabulary = vocabulary or _train_vocabulary(job, distinct)
        fitted |= {id(column): replace(column, tokenizer=vocabulary) for column in texts}
    return [fitted.get(id(column), column) for column in columns]


def with_labels(job: Job, target: Target) -> Target:
    """The target with the labels of all splits, so that no score leaves out a label that training lacks."""
    calls = [(piece, target, roles <= TEST) for piece, roles in job.pieces_with_roles()]
    total = Counter[Any]()
    for counts in job.run("Finding the labels", _count_labels, calls):
        total.update(counts)
    labelled = target.with_labels(total)
    job.warnings.extend(labelled.label_warnings(total))
    if target.classes and labelled.classes != target.classes:
        job.remarks.append(
            "This data has labels that the earlier run lacks, so its labels are numbered anew."
        )
    return labelled


def _count_labels(piece: CountedPiece, target: Target, used: np.ndarray) -> Counter[Any]:
    counts = Counter[Any]()
    for chunk, rows in with_rows(piece.chunks(target.sources), used):
        if rows.any():
            counts.update(target.count_labels(chunk.where(rows)))
    return counts


def _training_rows(job: Job) -> list[tuple[CountedPiece, np.ndarray]]:
    pieces = ((piece, roles == TRAIN) for piece, roles in job.pieces_with_roles())
    return [(piece, rows) for piece, rows in pieces if rows.any()]


def _measure(piece: CountedPiece, columns: Sequence[Column], training: np.ndarray) -> dict[int, Any]:
    totals: dict[int, Any] = {}
    for chunk, rows in with_rows(
        piece.chunks([name for column in columns for name in column.sources]), training
    ):
        if rows.any():
            chunk = chunk.where(rows)
            measures = (column.measure(column.cells(chunk)) for column in columns)
            _add(totals, dict(enumerate(measures)))
    return totals


def _add(totals: dict[int, Any], part: dict[int, Any]) -> None:
    for index, value in part.items():
        if index in totals:
            totals[index] += value
        else:
            totals[index] = value


def _train_vocabulary(job: Job, columns: Sequence[Column]) -> Tokenizer:
    # In this process: the workers are still importing.
    counts = [_count_words(piece, columns, rows) for piece, rows in _vocabulary_rows(job)]
    return train_tokenizer(counts, job.settings.vocabulary_size)


def _vocabulary_rows(job: Job) -> list[tuple[CountedPiece, np.ndarray]]:
    """Pieces, each with the rows to take from it, up to its last such row."""
    training = _training_rows(job)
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
