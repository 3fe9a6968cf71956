import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import orchestrator
from orchestrator.errors import UserError
from orchestrator.models.averaged_weight import AveragedWeight
from orchestrator.models.table_ensemble import TableEnsemble
from orchestrator.models.table_features import NumberEmbedding
from tests.runs import assert_resumes_exactly

SMALL = ["model=table_ensemble", "data.path=shops.csv", "model.hidden=[32]", "trainer.jit=false"]
CLASSES = ["+experiment=table", *SMALL, "data.target=label", "data.inputs=[shop,size,color]"]
NUMBER = ["+experiment=regression", *SMALL, "data.target=price", "data.inputs=[shop,size,color]"]


@pytest.fixture
def rows(workdir):
    """A price from a category of 30 values and a number, which has missing cells and one wild outlier."""
    random = np.random.default_rng(0)
    shop, size = random.integers(30, size=400), random.uniform(0, 10, 400)
    price = 100 + 10 * (shop % 3) + 4 * size
    table = pd.DataFrame(
        {
            "shop": [f"shop{index}" for index in shop],
            "size": size,
            "color": random.choice(["red", "blue"], 400),
            "remark": [f"it is row number {index} here" for index in range(400)],
            "price": price,
            "label": np.where(price > 130, "dear", "cheap"),
        }
    )
    table.loc[:9, "size"] = np.nan
    table.loc[10, "size"] = 1e7
    table.to_csv("shops.csv", index=False)
    return table


def test_it_learns_despite_an_outlier_and_predicts_evaluates_and_exports_alike(rows):
    result = orchestrator.train([*NUMBER, "trainer.max_steps=200"])
    model, clean = orchestrator.load(result.id), rows[11:]
    predicted = model.predict(clean)["prediction"]
    assert np.sqrt(np.mean((predicted - clean["price"]) ** 2)) < 0.2 * clean["price"].std()
    assert model.evaluate()["val/rmse"] == pytest.approx(result.best_score, rel=1e-4)
    model.export("exported")
    np.testing.assert_allclose(
        orchestrator.load("exported").predict(clean)["prediction"], predicted, rtol=1e-5
    )
    odd = {"shop": ["new", None], "size": [-1e35, None], "color": ["red", None]}
    assert np.all(np.abs(model.predict(odd)["prediction"] - 130) < 100)


@pytest.mark.slow
def test_it_resumes_bit_for_bit(rows):
    assert_resumes_exactly([*CLASSES, "trainer.max_steps=40", "trainer.eval_every=10"])


def test_training_gives_each_row_one_members_output_and_prediction_their_mean():
    model, same_rows = TableEnsemble(2, (3,), [], members=4, dropout=0.0), np.ones((200, 3), np.float32)
    mean = model(same_rows[:1])[0]
    members = np.unique(np.round(model(same_rows, training=True), 6), axis=0)
    assert len(members) == 4
    np.testing.assert_allclose(members.mean(axis=0), mean, atol=1e-5)


def test_a_rows_loss_moves_only_its_own_member():
    model = TableEnsemble(1, (3,), [], members=4)
    with tf.GradientTape() as tape:
        output = model(np.ones((1, 3), np.float32), training=True)
    assert np.count_nonzero(tape.gradient(output, model.head.biases.value)) == 1


def test_numbers_are_scaled_by_their_quartiles_and_clipped_smoothly():
    layer = NumberEmbedding(3, bins=4, width=2)
    layer.adapt(np.array([[1, 2, 3, 4, 1e9], [0, 0, 0, 0, 1], [7] * 5]).T)
    scaled = layer(np.array([[3, 0, 7], [11, 1, 8], [1e30, 0, 7]], np.float32))[:, :3]
    np.testing.assert_allclose(scaled, [[0, 0, 0], [2.4, 6 / 13**0.5, 0], [3, 0, 0]], atol=1e-5)


def test_prediction_reads_an_average_that_only_training_moves():
    weight = AveragedWeight((), "zeros", name="weight")
    weight.read(training=True)
    weight.value.assign(9.0)
    assert float(weight.read(training=False)) == 0
    assert float(weight.read(training=True)) == 9
    assert float(weight.read(training=False)) == pytest.approx(9 * 4 / 5)


def test_a_gain_leaves_a_weights_start_and_multiplies_its_changes():
    weight = AveragedWeight((), "ones", name="weight", gain=4)
    assert float(weight.read(training=False)) == 1
    weight.value.assign_add(0.5)
    assert float(weight.read(training=True)) == 3


def test_each_size_shapes_the_weights_and_only_a_large_category_is_embedded(built, rows):
    sizes = ["model.members=3", "model.bins=5", "model.number_width=2", "model.category_width=6"]
    task, _ = built([*CLASSES, *sizes])
    table = task.model.table
    assert [tuple(weight.value.shape) for weight in table.categories] == [(31, 6)]
    assert tuple(table.numbers.steps.value.shape) == (2, 5, 2)  # the size, and the mark of a missing one
    assert tuple(task.model.hidden[0].biases.value.shape) == (3, 32)


def test_the_scaling_is_fitted_to_numbers_as_the_model_gets_them(built, rows):
    task, _ = built([*CLASSES, "task.scale_numbers=false"])
    assert float(task.model.table.numbers.center[0]) == pytest.approx(rows["size"].median(), abs=0.5)


@pytest.mark.parametrize(
    "more", ["data.inputs=[shop]", "data.inputs=[size,remark]", "trainer.precision=mixed_bfloat16"]
)
def test_every_weight_is_trained_with_other_columns_or_precision(built, rows, more):
    task, batch = built([*CLASSES, more])
    with tf.GradientTape() as tape:
        loss = task.measure(batch, tf.zeros([2], tf.int32), True)["loss"].total
    assert np.isfinite(loss)
    assert all(gradient is not None for gradient in tape.gradient(loss, task.model.trainable_variables))


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ("data.inputs=[remark]", "needs columns"),
        ("model.members=0", "model.members"),
        ("model.hidden=[]", "model.hidden"),
    ],
)
def test_what_it_cannot_be_built_for_is_refused(built, rows, more, cause):
    with pytest.raises(UserError, match=cause):
        built([*CLASSES, more])
