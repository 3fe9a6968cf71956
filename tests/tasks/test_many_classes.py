"""Metrics over many outputs are scored batch by batch, and give what the whole split at once would."""

import numpy as np
import pytest
import tensorflow as tf

import orchestrator
from orchestrator.engine.evaluation import trace_scorer
from orchestrator.tasks import metric_totals
from orchestrator.tasks.classification import Classification
from tests.tasks.small_tasks import ROWS, build, dense, scores

CLASSES = 150
METRICS = [
    "F1Score",
    "AUC",
    "CategoricalCrossentropy",
    "R2Score",
    {"_target_": "keras.metrics.Precision", "top_k": 30},
    {"_target_": "keras.metrics.MeanIoU", "num_classes": CLASSES},
    {"_target_": "keras.metrics.sparse_top_k_categorical_accuracy", "k": 60},
]


def test_no_output_of_each_row_and_class_is_kept_and_the_scores_are_the_same(monkeypatch):
    model = dense(CLASSES)
    labels = np.append(np.arange(ROWS - 1) * 5, CLASSES - 1)
    task = Classification(metrics=METRICS)
    batch = build(task, model, labels)
    signature = {name: tf.TensorSpec([None, *each.shape[1:]], each.dtype) for name, each in batch.items()}
    parts = [{name: each[start : start + 10] for name, each in batch.items()} for start in (0, 10, 20)]
    scored = trace_scorer(task, signature)(parts)
    assert {each.shape for each in scored.rows.values() if len(each) != 1} == {(ROWS,)}

    monkeypatch.setattr(metric_totals, "MOST_GATHERED_OUTPUTS", CLASSES)
    whole = Classification(metrics=METRICS)
    assert scored.scores == pytest.approx(scores(whole, build(whole, model, labels)), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["class", "labels"])
def test_a_divided_run_and_its_stored_graph_give_those_scores_too(workdir, monkeypatch, kind):
    generator = np.random.default_rng(0)
    labels = np.arange(2400) % CLASSES
    x = generator.normal(size=(CLASSES, 4))[labels].astype("float32")
    np.savez("rows.npz", x=x, y=labels if kind == "class" else np.eye(CLASSES, dtype="float32")[labels])
    overrides = [
        "+experiment=table",
        "data.path=rows.npz",
        f"data.target_kind={kind}",
        "data.validation_fraction=0.5",
        "task.metrics=[AUC,F1Score,Recall]",
        "trainer.max_steps=10",
        "trainer.shards=2",
    ]
    result = orchestrator.train(overrides)
    stored = orchestrator.load(result.id).evaluate()
    monkeypatch.setattr(metric_totals, "MOST_GATHERED_OUTPUTS", CLASSES)
    whole = orchestrator.train([*overrides, "resume=never"])
    for name in ("val/auc", "val/f1_score", "val/recall"):
        assert result.metrics[name] == pytest.approx(whole.metrics[name], rel=1e-5)
        assert stored[name] == pytest.approx(whole.metrics[name], rel=1e-5)
