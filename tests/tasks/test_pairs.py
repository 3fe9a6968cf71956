import numpy as np
import pytest
import tensorflow as tf
from scipy.stats import spearmanr

import orchestrator
from orchestrator.errors import UserError
from orchestrator.tasks.ranks import Ranking, rank_scores
from orchestrator.tasks.towers import spearman
from tests.runs import assert_resumes_exactly
from tests.samples import OVERRIDES, PHRASES, write_csv

PAIRS = OVERRIDES["pairs"]
SEED = tf.constant([0, 0])


def recall(first, second, first_keys=None, second_keys=None):
    keys = [
        tf.constant(range(len(first)) if given is None else given, tf.int64)
        for given in (first_keys, second_keys)
    ]
    ranking = Ranking(tf.constant(first, tf.float32), tf.constant(second, tf.float32), *keys)
    return float(rank_scores(ranking.among_candidates())["recall_at_1"])


def test_spearman_matches_scipy_with_ties():
    rng = np.random.default_rng(0)
    true = rng.integers(6, size=500).astype(np.float32)
    predicted = (true + rng.normal(size=500)).round(1).astype(np.float32)
    assert float(spearman(predicted, true)) == pytest.approx(spearmanr(predicted, true).statistic)
    assert float(spearman(np.ones_like(true), true)) == 0


def test_each_pair_meets_exactly_99_rivals():
    # One second text is nearer than the true one to every first text, and so beats the 99 that meet it.
    first = np.eye(301)[:300] + 2 * np.eye(301)[300]
    second = np.eye(301)[:300]
    second[17] = np.eye(301)[300]
    assert recall(first, second) == pytest.approx(1 - 99 / 300)


def test_copies_and_known_positives_are_no_rivals_and_a_tie_is_a_miss():
    x, y = np.eye(2)
    assert recall([x, x, y], [x, x, y], second_keys=[5, 5, 9]) == 1
    assert recall([x, x, y], [x, x / 2, y], first_keys=[5, 5, 9]) == 1
    assert recall([x, x, y], [x, x / 2, y]) == pytest.approx(2 / 3)
    assert recall([x, x], [x, x]) == 0


def test_pairs_learns_from_positives_alone(samples):
    run = orchestrator.train(
        [*PAIRS, "trainer.batch_size=64", "trainer.epochs=30", "model.width=32", "trainer.eval_every=90"]
    )
    assert run.best_score > 0.9
    (question, answer), (_, unrelated) = PHRASES[0], PHRASES[-1]
    assert list(
        orchestrator.load("last").predict([[question, answer], [question, unrelated]])["prediction"]
    ) == ["1", "0"]


@pytest.mark.slow
def test_labelled_pairs_keep_their_labels_and_get_no_negatives(samples, capsys):
    rows = [
        {"질문": question, "answer": PHRASES[index - 7 * wrong][1], "label": ["같음", "다름"][wrong]}
        for index, (question, _) in enumerate(PHRASES)
        for wrong in (0, 1)
    ]
    write_csv("rows.csv", rows), write_csv("new.csv", rows)
    labelled = [*PAIRS, "data.target=label", "trainer.epochs=20", "trainer.eval_every=80"]
    with pytest.raises(UserError, match=r"task\.match.*같음 or 다름"):
        orchestrator.train(labelled)
    run = orchestrator.train([*labelled, "task.match=같음"])
    assert "data.negatives adds none" in capsys.readouterr().err
    predicted = orchestrator.load("last", "last").predict(rows)["prediction"]
    assert np.mean(predicted == [row["label"] for row in rows]) == pytest.approx(run.metrics["val/accuracy"])
    assert run.metrics["val/accuracy"] > 0.8


def test_a_batch_with_no_match_has_a_finite_loss_and_temperature_changes_one_with_a_match(built):
    (task, batch), (warmer, _) = (
        built([*PAIRS, "model.dropout=0"]),
        built([*PAIRS, "model.dropout=0", "task.temperature=1"]),
    )

    def loss(of, rows):
        return float(
            of.measure({name: values[rows] for name, values in batch.items()}, SEED, True)["loss"].total
        )

    assert 0 < loss(task, slice(1, 6)) == loss(warmer, slice(1, 6)) < np.inf
    assert loss(task, slice(0, 6)) != loss(warmer, slice(0, 6))


@pytest.mark.parametrize("experiment", ["pairs", "similarity"])
def test_the_towers_share_their_weights_unless_told_not_to(built, experiment):
    for shared in (True, False):
        task, batch = built([*OVERRIDES[experiment], f"task.shared={shared}"])
        cosines = task.predict(batch | {"text_1": batch["text_0"]})["cosine"]
        assert np.allclose(cosines, 1) == shared


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([*PAIRS, "data.negatives=0"], "data.negatives=6"),
        ([*PAIRS, "data.target=price"], "experiment=similarity"),
        ([*OVERRIDES["similarity"], "data.inputs=[질문]"], "two text columns"),
    ],
)
def test_data_that_does_not_suit_is_refused(built, overrides, message):
    with pytest.raises(UserError, match=message):
        built(overrides)


@pytest.mark.slow
@pytest.mark.parametrize("experiment", ["pairs", "similarity", "regression"])
def test_a_killed_run_resumes_bit_for_bit(samples, experiment):
    assert_resumes_exactly(OVERRIDES[experiment])
