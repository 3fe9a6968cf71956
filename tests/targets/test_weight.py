import keras
import numpy as np
import pytest
import tensorflow as tf

from orchestrator.config.compose import compose
from orchestrator.data.prepare import prepare
from orchestrator.engine.build import build_task
from orchestrator.engine.evaluation import as_tensors
from tests.targets.used import served, trained

WEIGHTED = ["+experiment=table", "data.path=rows.csv", "data.target=y", "data.weight=w"]


@pytest.mark.parametrize(
    ("experiment", "loss"),
    [("table", keras.losses.SparseCategoricalCrossentropy(from_logits=True)), ("regression", "mse")],
)
def test_a_step_with_weights_is_that_of_fit(table, experiment, loss):
    table.assign(y=(table.a > 0) * 1, w=np.arange(len(table)) % 5 / 2).to_csv("rows.csv", index=False)
    config = compose([f"+experiment={experiment}", *WEIGHTED[1:], "optimizer=sgd", "model.dropout=0"])
    dataset = prepare(config.data)
    batch = as_tensors(dataset.splits["train"].take(np.arange(16)))
    task = build_task(config, dataset.preprocessor, dataset.splits, batch, tf.distribute.get_strategy())
    before = task.model.get_weights()
    total, rows = task.train_step(batch, tf.zeros([2], tf.int32))["loss"]
    ours = task.model.get_weights()
    task.model.set_weights(before)
    task.model.compile(
        keras.optimizers.SGD.from_config(task.optimizers["optimizer"].get_config()), loss, run_eagerly=True
    )
    theirs = task.model.train_on_batch(task.inputs(batch), batch["target"], batch["sample_weight"])
    assert float(total / rows) == pytest.approx(float(theirs), rel=1e-5)
    for own, other in zip(ours, task.model.get_weights(), strict=True):
        np.testing.assert_allclose(own, other, atol=1e-6)


@pytest.mark.slow
def test_rows_of_weight_0_teach_nothing_and_prediction_needs_no_weights(table):
    is_flipped = np.arange(len(table)) % 3 > 0
    table.assign(y=(table.a > 0) ^ is_flipped, w=~is_flipped * 1).to_csv("rows.csv", index=False)
    model, _ = trained(*WEIGHTED, "task.threshold=0.5", "data.validation_fraction=0")
    assert model.inputs == ["a", "b"]
    assert (served(model, table).prediction.str.lower() == (table.a > 0).astype(str).str.lower()).mean() > 0.9
    clean = table.assign(y=table.a > 0)
    assert model.evaluate(clean.assign(w=3))["loss"] == pytest.approx(
        3 * model.evaluate(clean)["loss"], rel=1e-4
    )


@pytest.mark.parametrize(
    ("weight", "message"), [(-2, "'-2', which is negative"), ("much", "'much', which is no"), ("", "missing")]
)
def test_a_bad_weight_is_named_with_its_line(table, cli, weight, message):
    table.assign(y=table.a > 0, w=[1] * 7 + [weight] + [1] * 392).to_csv("rows.csv", index=False)
    done = cli("prepare", *WEIGHTED)
    assert done.returncode == 2
    assert f"line 9: the weight w is {message}" in done.stderr


def test_a_task_that_would_ignore_the_weights_is_refused(table, cli, workdir):
    table.assign(y=table.a > 0, w=1).to_csv("rows.csv", index=False)
    (workdir / "unweighted.py").write_text(
        "from orchestrator.tasks.classification import Classification\n"
        "class Own(Classification):\n"
        "    def measure(self, batch, seed, training):\n"
        "        return {'loss': self.model(self.inputs(batch)) ** 2}\n"
    )
    done = cli(*WEIGHTED, "task._target_=unweighted.Own")
    assert done.returncode == 2
    assert "does not apply data.weight" in done.stderr
