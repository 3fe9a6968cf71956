import json

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

from orchestrator.config.compose import compose
from orchestrator.data.prepare import prepare
from tests.targets.used import picture, served, trained

LABELS = ["+experiment=table", "data.target_kind=labels", "data.target=y"]
NAMES = ["<b>", "science fiction", "공포"]


@pytest.fixture
def marks(table):
    return np.column_stack([table.a > 0.5, table.b > 0, table.a + table.b > 1.5])


def lists_of(marks):
    return [[name for name, mark in zip(NAMES, row, strict=True) if mark] for row in marks]


def stored(*overrides):
    dataset = prepare(compose([*LABELS, "data.validation_fraction=0", *overrides]).data)
    return dataset.preprocessor.classes, dataset.splits["train"].take(np.arange(400))["target"].tolist()


@pytest.mark.parametrize(
    "written", ["|".join, ", ".join, ";".join, str, json.dumps, lambda row: str(np.array(row))]
)
def test_labels_are_read_from_text(table, marks, written):
    table.assign(y=list(map(written, lists_of(marks)))).to_csv("rows.csv", index=False)
    assert stored("data.path=rows.csv") == (NAMES, marks.tolist())


def test_labels_are_read_from_lists_columns_vectors_and_spaced_text(table, marks):
    table.assign(y=lists_of(marks)).to_json("rows.jsonl", orient="records", lines=True)
    assert stored("data.path=rows.jsonl") == (NAMES, marks.tolist())
    table.assign(p=marks[:, 0], q=marks[:, 1] * 1, r=marks[:, 2] * 1.0).to_csv("rows.csv", index=False)
    assert stored("data.path=rows.csv", "data.target=[p,q,r]") == (["p", "q", "r"], marks.tolist())
    np.savez("rows.npz", x=table.values, y=marks.astype("float32"))
    assert stored("data.path=rows.npz", "data.target=null") == (["0", "1", "2"], marks.tolist())
    table.assign(y=[" ".join(map(str, np.flatnonzero(row))) for row in marks]).to_csv("ids.csv", index=False)
    assert stored("data.path=ids.csv") == (["0", "1", "2"], marks.tolist())


def test_a_label_column_with_another_value_is_named(table, cli):
    table.assign(p=1, q=[0, 1, 2, *[0] * 397]).to_csv("rows.csv", index=False)
    done = cli("prepare", *LABELS, "data.path=rows.csv", "data.target=[p,q]")
    assert done.returncode == 2
    assert "line 4: the label q is '2', not 0 or 1" in done.stderr


def test_labels_are_predicted_and_scored_as_by_scikit_learn(table, marks, workdir, cli):
    table.assign(y=list(map("|".join, lists_of(marks)))).to_csv("rows.csv", index=False)
    model, _ = trained(
        *LABELS,
        "data.path=rows.csv",
        "task.threshold=auto",
        "trainer.epochs=2",
        "task.metrics=[f1_score,recall]",
    )
    predicted, scores = model.predict(table), model.evaluate("rows.csv")
    chosen = np.column_stack([predicted[f"probability_{name}"] >= scores["threshold"] for name in NAMES])
    assert scores["threshold"] != 0.5
    assert list(predicted["prediction"]) == lists_of(chosen) == list(served(model, table).prediction)
    for average in ("micro", "macro"):
        assert scores[f"{average}_f1"] == pytest.approx(metrics.f1_score(marks, chosen, average=average))
    assert scores["f1_score"] == pytest.approx(scores["macro_f1"], abs=1e-5)
    assert scores["recall"] == pytest.approx(metrics.recall_score(marks, chosen, average="micro"))
    assert scores["exact_match"] == pytest.approx(metrics.accuracy_score(marks, chosen))
    assert scores["micro_f1"] > 0.85
    assert cli("predict", model.run_id, "rows.csv", "-o", "out.parquet").returncode == 0
    assert list(map(list, pd.read_parquet("out.parquet").prediction)) == lists_of(chosen)
    assert "&lt;b&gt;" in picture(workdir, "label_scores.svg")
