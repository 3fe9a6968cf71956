import numpy as np
import pytest
import tensorflow as tf

from orchestrator.data import hard_negatives
from orchestrator.data.cache.arrays import ArrayRows, Ragged, offsets_of
from orchestrator.data.hard_negatives import WithHardNegatives, mine
from orchestrator.errors import UserError
from orchestrator.tasks import ranks
from orchestrator.tasks.ranks import Ranking, rank_scores

VECTORS = np.random.default_rng(0).normal(size=(61, 4)).astype(np.float32)
VECTORS /= np.linalg.norm(VECTORS, axis=1, keepdims=True)


def rows_of(pairs):
    """Text `n` is the id `n`, one to three times."""
    sides = {}
    for name, texts in zip("ab", np.transpose(pairs), strict=True):
        sides[name] = Ragged(texts.repeat(1 + texts % 3), offsets_of(1 + texts % 3))
    return ArrayRows(sides)


def test_the_mined_are_the_nearest_texts_that_are_no_positive_in_any_split(monkeypatch):
    monkeypatch.setattr(hard_negatives, "_QUERIES_AT_ONCE", 7)
    monkeypatch.setattr(hard_negatives, "_CANDIDATES_AT_ONCE", 5)
    pairs = np.random.default_rng(1).integers(1, 30, (300, 2))
    train, known = pairs[:150], set(map(tuple, pairs))
    splits = {"train": rows_of(train), "validation": rows_of(pairs[150:])}
    mined = mine(splits, ["a", "b"], lambda side, rows: VECTORS[train[rows, side]], 3)
    for (first, _), found in zip(train, mined, strict=True):
        allowed = [text for text in set(train[:, 1]) if text != first and (first, text) not in known]
        assert list(train[found, 1]) == sorted(allowed, key=lambda text: -VECTORS[first] @ VECTORS[text])[:3]

    rows = np.array([4, 0])
    batch = WithHardNegatives(splits["train"], "b", mined).take(rows, {"a": 4, "b": 4})
    assert batch["b"].shape == (2, 4, 4)
    np.testing.assert_array_equal(batch["b"][:, 0], train[np.column_stack([rows, mined[rows]]), 1])
    with pytest.raises(UserError, match="hard_negatives=28 is too many"):
        mine(splits, ["a", "b"], lambda side, rows: VECTORS[train[rows, side]], 28)


def test_ranks_leave_out_other_positives_and_count_each_text_once(monkeypatch):
    monkeypatch.setattr(ranks, "_SCORES_AT_ONCE", 200)
    first, second = np.random.default_rng(2).integers([[1], [31]], [[31], [61]], (2, 80))
    known, closeness = set(zip(first, second, strict=True)), VECTORS @ VECTORS.T
    expected = np.array(
        [
            1 + sum(closeness[a, text] >= closeness[a, b] for text in set(second) if (a, text) not in known)
            for a, b in zip(first, second, strict=True)
        ]
    )
    ranking = Ranking(*map(tf.constant, (VECTORS[first], VECTORS[second], first, second)))
    wanted = {"recall_at_1": expected == 1, "recall_at_10": expected <= 10, "mrr": 1 / expected}
    for found in (ranking.among_all(), ranking.among_candidates()):  # there are fewer than 100 texts
        scores = {name: float(value) for name, value in rank_scores(found).items()}
        assert scores == pytest.approx({name: values.mean() for name, values in wanted.items()})
