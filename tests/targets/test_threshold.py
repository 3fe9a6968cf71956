import numpy as np
import pytest
from sklearn import metrics

from orchestrator.tasks.thresholds import best_threshold
from tests.runs import assert_resumes_exactly
from tests.targets.used import served, trained

RARE = ["+experiment=table", "data.path=train.csv", "data.target=y"]


@pytest.fixture
def rare(table):
    noise = np.random.default_rng(1).normal(size=len(table))
    table["y"] = np.where(table.a + noise > 1.3, "yes", "no")
    for name, rows in {"train": table[:200], "valid": table[200:300], "test": table[300:]}.items():
        rows.to_csv(f"{name}.csv", index=False)
    return table


def test_the_best_threshold_has_the_highest_f1_of_all():
    generator = np.random.default_rng(0)
    probabilities = generator.random(60, np.float32).round(1)
    true = generator.random(60) < probabilities**3
    best = max(metrics.f1_score(true, probabilities >= each) for each in np.unique(probabilities))
    assert metrics.f1_score(true, probabilities >= best_threshold(probabilities, true)) == best


def test_an_automatic_threshold_comes_from_validation_and_decides_everywhere(rare):
    model, logged = trained(
        *RARE,
        *("data.validation_path=valid.csv", "data.test_path=test.csv", "task.threshold=auto"),
        "task.metrics=[auc,true_positives]",
    )
    validation, test = rare[200:300], rare[300:]
    threshold = best_threshold(model.predict(validation)["probability_yes"], (validation.y == "yes").values)
    assert logged["test/threshold"] == pytest.approx(threshold, abs=1e-5)
    predicted, true = model.predict(test), test.y == "yes"
    chosen = predicted["prediction"] == "yes"
    assert list(chosen) == list(predicted["probability_yes"] >= threshold)
    assert list(chosen) != list(predicted["probability_yes"] >= 0.5)
    assert list(served(model, test).prediction) == list(predicted["prediction"])
    expected = {
        "accuracy": metrics.accuracy_score(true, chosen),
        "precision": metrics.precision_score(true, chosen),
        "recall": metrics.recall_score(true, chosen),
        "f1": metrics.f1_score(true, chosen),
        "true_positives": (true & chosen).sum(),
    }
    scores = model.evaluate("test.csv")
    for name, value in expected.items():
        assert scores[name] == pytest.approx(value) == logged[f"test/{name}"]
    assert scores["auc"] == pytest.approx(metrics.roc_auc_score(true, predicted["probability_yes"]), abs=0.01)


def test_a_given_threshold_decides_and_the_probability_is_that_of_the_decision(rare):
    predicted = trained(*RARE, "task.threshold=0.1")[0].predict(rare)
    chosen = predicted["probability_yes"] >= 0.1
    assert list(predicted["prediction"] == "yes") == list(chosen)
    assert list(predicted["probability"][chosen]) == list(predicted["probability_yes"][chosen])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["task.threshold=1.5"], "between 0 and 1"),
        (["task.threshold=auto", "data.validation_fraction=0"], "there are none"),
        (["task.threshold=0.3", "data.path=three.csv"], "the data has 3"),
    ],
)
def test_a_threshold_that_cannot_be_used_is_refused(rare, cli, overrides, message):
    rare.assign(y=np.arange(len(rare)) % 3).to_csv("three.csv", index=False)
    done = cli(*RARE, *overrides)
    assert done.returncode == 2
    assert message in done.stderr


@pytest.mark.slow
def test_a_run_with_an_automatic_threshold_resumes_exactly(rare):
    assert_resumes_exactly([*RARE, "task.threshold=auto", "trainer.epochs=6"])
