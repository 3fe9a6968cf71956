import json
from xml.etree import ElementTree

import numpy as np
import pytest
from sklearn import metrics

from orchestrator.config.compose import compose
from orchestrator.errors import UserError
from tests.targets.used import picture, served, trained

SEVERAL = ["+experiment=table", "data.path=rows.csv", "data.target=[등급,price (won)]"]
PRICE = "price (won)"


@pytest.fixture
def rows(table):
    table["등급"], table[PRICE] = np.digitize(table.a, [-0.5, 0.5]).astype(object), 5000 + 1000 * table.b
    table.loc[::4, "등급"], table.loc[1::4, PRICE] = None, None
    table.to_csv("rows.csv", index=False)
    return table


def test_classes_and_numbers_are_learned_together_and_scored_where_they_are_given(rows, workdir):
    model, logged = trained(*SEVERAL, "task.loss_weights={등급:2}")
    predicted, scores = model.predict(rows), model.evaluate("rows.csv")
    graded, priced = rows["등급"].notna(), rows[PRICE].notna()
    grades, prices = rows["등급"][graded].astype(int), rows[PRICE][priced]
    guesses = predicted[f"prediction_{PRICE}"][priced]
    accuracy = metrics.accuracy_score(grades.astype(str), predicted["prediction_등급"][graded])
    assert scores["등급_accuracy"] == pytest.approx(accuracy) and accuracy > 0.85
    assert scores["price_won__rmse"] == pytest.approx(
        metrics.root_mean_squared_error(prices, guesses), rel=1e-3
    )
    assert scores["price_won__mae"] == pytest.approx(metrics.mean_absolute_error(prices, guesses), rel=1e-3)
    assert scores["price_won__rmse"] < 300
    chances = np.column_stack([predicted[f"probability_등급_{grade}"] for grade in range(3)])[graded]
    assert scores["등급_loss"] == pytest.approx(metrics.log_loss(grades, chances) * graded.mean(), rel=1e-3)
    assert scores["loss"] == pytest.approx(2 * scores["등급_loss"] + scores["price_won__loss"], rel=1e-4)
    assert "val/등급_accuracy" in logged
    assert list(served(model, rows[["a", "b"]])["prediction_등급"]) == list(
        map(int, predicted["prediction_등급"])
    )
    assert len(ElementTree.fromstring(picture(workdir, "outputs.svg")).findall("{*}g/{*}svg")) == 2


@pytest.mark.slow
def test_a_model_may_give_a_dict_with_its_own_activations(rows, workdir):
    (workdir / "heads.py").write_text(
        "import keras\n"
        "def model(output_sizes, last=None):\n"
        "    x = keras.Input([2])\n"
        "    ends = zip(output_sizes.items(), ['softmax', last])\n"
        "    return keras.Model(x, {name: keras.layers.Dense(size, end)(x) for (name, size), end in ends})\n"
    )
    model, _ = trained(*SEVERAL, "model._target_=heads.model", "optimizer.learning_rate=0.1")
    scores = model.evaluate("rows.csv")
    assert scores["등급_accuracy"] > 0.8 and scores["price_won__rmse"] < 300
    with pytest.raises(UserError, match="which needs any number"):
        trained(*SEVERAL, "model._target_=heads.model", "model.last=sigmoid")


def test_data_kinds_says_which_targets_are_numbers(rows, cli):
    done = cli("prepare", *SEVERAL, "data.kinds=[등급:number]")
    assert "등급: number" in done.stderr + done.stdout
    assert json.loads(cli("prepare", *SEVERAL, "--json").stdout)["target"] == ["등급", PRICE]


@pytest.mark.parametrize(
    ("cells", "message"),
    [((None, None), "every target is missing"), ((1, "dear"), "'dear', which is no number")],
)
def test_a_row_without_a_usable_target_is_named(rows, cli, cells, message):
    rows = rows.astype(object)
    rows.loc[10, ["등급", PRICE]] = cells
    rows.to_csv("rows.csv", index=False)
    done = cli("prepare", *SEVERAL)
    assert done.returncode == 2
    assert "line 12" in done.stderr and message in done.stderr


@pytest.mark.parametrize(
    ("overrides", "task", "model"),
    [
        (["+experiment=regression", "data.target=[a,b]"], "SeveralOutputs", "mlp"),
        (["data.target=[a,b]", "data.target_kind=labels", "task.threshold=auto"], "MultiLabel", "mlp"),
        (["+experiment=text", "data.target_kind=tags", "model.width=8"], "Tagging", "Tagger"),
        (["+experiment=images", "data.target_kind=mask", "model=cnn"], "Segmentation", "cnn"),
        (["data.target_kind=array", "task=pairs"], "Pairs", "mlp"),
    ],
)
def test_the_task_and_the_model_follow_from_the_target_unless_chosen(workdir, overrides, task, model):
    config = compose(overrides)
    assert (config.task["_target_"].rpartition(".")[2], config.model["_target_"].rpartition(".")[2]) == (
        task,
        model,
    )


@pytest.mark.parametrize("name", ["Price, USD", "2020", "1.50", "[kg] net", "[kg]"])
def test_one_target_is_taken_as_it_is_typed(workdir, name):
    assert compose([f"data.target={name}"]).data.target == name
