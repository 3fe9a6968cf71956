"""Make one answer of those of a model's members. Folds are averaged, and vote on tags and pixels."""

from collections.abc import Sequence

import numpy as np

from orchestrator.data.cache.arrays import ArrayRows
from orchestrator.data.columns.preprocessor import Preprocessor
from orchestrator.data.columns.records import Records
from orchestrator.data.columns.target import PREDICTION, Columns
from orchestrator.inference.outputs import holds_label_lists, in_user_terms, without_embeddings

_VOTED = {"tags", "mask"}  # outputs that hold a choice for each word or pixel


class NotAveraged(Exception):
    """The folds' outputs have no average. The message says why."""


def raw_kinds(preprocessors: Sequence[Preprocessor]) -> dict[str, str]:
    """Return the kind of each column that any member takes."""
    return {name: kind for each in preprocessors for name, kind in each.raw_kinds.items()}


def common_rows(pieces: Sequence[Records]) -> Records:
    """Return a piece of a file with each member's encoding of the rows that all of them keep.

    A fold refuses a stray cell unless its own training rows had one, so the folds may skip different rows.
    """
    kept = np.all([piece.kept for piece in pieces], axis=0)
    rows = [ArrayRows(piece.rows.arrays, np.flatnonzero(kept[piece.kept])) for piece in pieces]
    return Records(pieces[0].chunk, kept, rows)


def combined(outputs: Sequence[Columns], preprocessors: Sequence[Preprocessor], embeddings: bool) -> Columns:
    """Return the answer in the user's terms, from each member's outputs for the same rows.

    Raises:
        NotAveraged: There are several members, and their outputs are neither numbers nor choices.
    """
    if len(outputs) == 1:
        return in_user_terms(outputs[0], preprocessors[0], embeddings)
    if embeddings:
        raise NotAveraged("their embeddings cannot be averaged")
    outputs = list(map(without_embeddings, outputs))
    is_voted = outputs[0].keys() & _VOTED
    if not is_voted and "output" not in outputs[0]:
        return in_user_terms(_mean(outputs), preprocessors[0])
    # Each fold has its own scale for a standardised number, and its own subwords for the tags.
    answers = list(map(in_user_terms, outputs, preprocessors))
    if is_voted:
        return {PREDICTION: majority([answer[PREDICTION] for answer in answers])}
    return _mean(answers)


def majority(choices: Sequence[np.ndarray]) -> np.ndarray:
    """Return what most of the folds chose at each place. In a tie, the earliest fold among them decides."""
    if holds_label_lists(choices[0]):
        rows = ([np.array(labels, object) for labels in row] for row in zip(*choices, strict=True))
        return np.fromiter((majority(row).tolist() for row in rows), object)
    stacked = np.stack(choices)
    votes = np.stack([np.sum(stacked == own, axis=0, dtype=np.int16) for own in stacked])
    return np.take_along_axis(stacked, votes.argmax(axis=0)[None], axis=0)[0]


def _mean(outputs: Sequence[Columns]) -> Columns:
    first = outputs[0]
    if {values.dtype.kind for values in first.values()} != {"f"}:
        raise NotAveraged("only probabilities and numbers can be averaged")
    return {
        name: np.mean([each[name] for each in outputs], axis=0, dtype=np.float64).astype(values.dtype)
        for name, values in first.items()
    }
