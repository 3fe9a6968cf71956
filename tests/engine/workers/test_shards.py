"""What shards compute, in one process."""

import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf

import orchestrator
from orchestrator.config.compose import compose
from orchestrator.config.placement import DeviceSettings
from orchestrator.data.batches import Batches, Draw
from orchestrator.data.cache.arrays import ArrayRows, map_array
from orchestrator.engine.evaluation import as_tensors, batch_signature
from orchestrator.engine.fast_paths.layers import fast_layers
from orchestrator.engine.learning_rates import LearningRates
from orchestrator.engine.progress import Progress
from orchestrator.engine.sharding.divided_step import DividedStep
from orchestrator.engine.sharding.readers import DrawnBatches, ShardReader, TurnReader
from orchestrator.engine.sharding.team import Alone
from orchestrator.engine.stepper import Stepper
from orchestrator.engine.steps.base import StepParts
from orchestrator.engine.workers.portable import PortableFunction, pickled
from orchestrator.errors import UserError
from orchestrator.runtime.placement.trials import Node, demand_of
from orchestrator.tasks.gradients import descend, mean_gradients
from orchestrator.tasks.sums import Sum
from tests.runs import SMALL, curves

NUMBERS = np.random.default_rng(0)
ROWS = {"x": NUMBERS.normal(3, 2, (13, 3)).astype("f"), "counts": NUMBERS.integers(0, 4, 13).astype("f")}


def stepped(model, measure, optimizer, steps, shards=4, batch_size=10):
    """A batch of 10 has uneven shards, and the next, of 3, has an empty one."""
    batches = DrawnBatches(Batches(ArrayRows(ROWS), {}, batch_size, seed=0))
    optimizer.build(model.trainable_variables)

    def differentiate(batch, seed, micro_batches):
        return mean_gradients(measure, [model], optimizer, batch, seed, micro_batches)

    parts = StepParts(differentiate, optimizer, batch_signature(ROWS, {}), fast_paths=fast_layers)
    reader = ShardReader(ArrayRows(ROWS), shards)
    stepper = Stepper(DividedStep(parts, reader, Alone(shards), LearningRates([optimizer]), 5))
    progress = Progress(total_steps=steps)
    while not progress.finished:
        stepper.run(stepper.load(batches.take(progress.step, 1)), progress)
    return progress


def test_shards_give_the_update_of_the_whole_batch_when_rows_weigh_differently():
    def parts():
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input([3]), keras.layers.Dense(1, kernel_regularizer="l2")])

        def measure(batch, seed, training):
            return {"loss": Sum.of(tf.square(model(batch["x"])[:, 0]), batch["counts"])}

        return model, measure, keras.optimizers.SGD(0.01, global_clipnorm=10.0)

    (sharded, *rest), (whole, measure, optimizer) = parts(), parts()
    progress, total = stepped(sharded, *rest, steps=4), np.zeros(2)
    for step in range(4):
        block = Batches(ArrayRows(ROWS), {}, 10, seed=0).take(step, 1)
        batch = as_tensors({name: values[0] for name, values in block.arrays.items()})
        total += descend(measure, [whole], optimizer, batch, None, 1)["loss"]
    np.testing.assert_allclose(progress.sums["loss"], total, rtol=1e-5)
    for found, expected in zip(sharded.get_weights(), whole.get_weights(), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_batch_normalisation_sees_a_shard_and_its_averages_are_weighted_by_rows():
    model = keras.Sequential([keras.Input([3]), keras.layers.BatchNormalization(momentum=0.0)])
    measure = lambda batch, seed, training: {"loss": model(batch["x"], training=True)}  # noqa: E731
    stepped(model, measure, keras.optimizers.SGD(), steps=1)
    x = Batches(ArrayRows(ROWS), {}, 10, seed=0).take(0, 1).arrays["x"][0]
    within = sum(part.var(axis=0) * len(part) for part in np.split(x, [2, 5, 7])) / 10
    np.testing.assert_allclose(model.get_weights()[2:], [x.mean(axis=0), within], rtol=1e-4)


def test_each_shard_of_each_step_draws_other_numbers():
    model, seen = keras.Sequential([keras.Input([3]), keras.layers.Dense(1)]), []
    generator = [
        keras.random.SeedGenerator(1),
        keras.random.SeedGenerator(2),
        tf.random.Generator.from_seed(3),
    ]

    def measure(batch, seed, training):
        draws = [*(keras.random.normal([], seed=each) for each in generator[:2]), generator[2].normal([])]
        tf.numpy_function(
            lambda *values: seen.extend(values), [*draws, tf.random.stateless_normal([], seed)], []
        )
        return {"loss": model(batch["x"])}

    stepped(model, measure, keras.optimizers.SGD(), steps=3, shards=2)
    assert len(set(map(float, seen))) == len(seen) == 4 * 2 * 3


def test_workers_read_each_row_once_and_no_other():
    rows = ArrayRows({"row": np.arange(23)})
    shares = [ShardReader(rows, 4).read(Draw(0, np.arange(10)[None]), rank, 2) for rank in range(2)]
    assert [[share[f"{j}/row"][0].tolist() for j in range(2)] for share in shares] == [
        [[0, 1], [2, 3, 4]],
        [[5, 6], [7, 8, 9]],
    ]
    turns = [TurnReader(rows).read((first, 5), rank, 3) for first in (0, 3) for rank in range(3)]
    assert np.concatenate([turn["0/row"] for turn in turns if turn]).tolist() == list(range(23))


def test_a_mapped_array_is_sent_as_its_path_only_where_all_see_it(tmp_path):
    np.arange(6000.0).tofile(tmp_path / "values")
    array = map_array(tmp_path / "values", "float64", (3,))
    for is_shared, value, size in [(True, array, 0), (False, array, 48_000), (True, array[1:], 47_976)]:
        content, buffers = pickled(value, lambda *_, answer=is_shared: answer)
        assert sum(map(len, buffers)) == size
        np.testing.assert_array_equal(pickle.loads(content, buffers=buffers), value)


def test_a_run_with_shards_has_the_curves_of_one_without(workdir):
    plain = [*SMALL, "model.dropout=0", "trainer.log_every=4", "trainer.accumulate=2"]
    whole, sharded = (curves(orchestrator.train([*plain, f"trainer.shards={k}"]).id) for k in ("null", 3))
    assert whole.keys() == sharded.keys()
    for name, curve in whole.items():
        np.testing.assert_allclose(sharded[name], curve, rtol=1e-4, err_msg=name)


def compiled(**options):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input([3]), keras.layers.Dense(1, "sigmoid")])
    model.compile(**{"optimizer": "adam", "loss": "binary_crossentropy"} | options)
    return model


def test_a_fit_with_shards_has_the_history_of_keras(workdir):
    y = (ROWS["x"][:, 0] > 3).astype("f")
    call = {"batch_size": 10, "epochs": 2, "shuffle": False, "verbose": 0, "sample_weight": ROWS["counts"]}
    call["validation_data"] = ROWS["x"], y
    models = [compiled(weighted_metrics=[keras.metrics.AUC(name="auc")]) for _ in range(2)]
    expected = models[0].fit(ROWS["x"], y, **call).history
    found = orchestrator.fit(models[1], ROWS["x"], y, overrides="trainer.shards=4", **call).history
    assert found == {name: pytest.approx(values, rel=1e-5) for name, values in expected.items()}


class Largest(keras.Metric):
    def __init__(self):
        super().__init__()
        self.value = self.add_variable((), "zeros", name="largest")

    def update_state(self, y, output, sample_weight=None):
        self.value.assign(tf.maximum(self.value, tf.reduce_max(output)))

    def result(self):
        return self.value


@pytest.mark.parametrize(
    ("options", "data", "cause"),
    [
        ({"loss": keras.losses.MeanSquaredError(reduction="sum")}, None, "reduction=sum"),
        ({"metrics": [Largest()]}, None, "is no sum over rows"),
        ({"run_eagerly": True}, None, "runs eagerly"),
        ({}, lambda arrays: [tf.data.Dataset.from_tensors(arrays)], "not arrays"),
    ],
)
def test_a_fit_that_cannot_be_divided_is_refused(workdir, options, data, cause):
    arrays = ROWS["x"], ROWS["counts"]
    with pytest.raises(UserError, match=cause):
        orchestrator.fit(
            compiled(**options), *(data(arrays) if data else arrays), overrides="trainer.shards=2"
        )


def test_steps_that_cannot_be_divided_are_refused():
    model = keras.Sequential([keras.Input([3]), keras.layers.Dense(1)])
    noisy = lambda batch, seed, training: {"loss": model(batch["x"]) * tf.random.normal([])}  # noqa: E731
    with pytest.raises(UserError, match="stateful random ops"):
        stepped(model, noisy, keras.optimizers.SGD(), steps=1)
    calls_python = tf.function(lambda: tf.py_function(lambda: 1.0, [], tf.float32), autograph=False)
    with pytest.raises(UserError, match=r"calls Python through tf\.py_function"):
        PortableFunction.of(calls_python.get_concrete_function())


@pytest.mark.parametrize(
    ("overrides", "rule"),
    [
        (["trainer.shards=4", "device.workers=3"], "a divisor of trainer.shards=4"),
        (["trainer.shards=33"], "at most trainer.batch_size"),
        (["device.workers=33"], "at most trainer.batch_size"),
        (["device.workers=2", "device.gpus=0.5"], "one whole GPU"),
        (["trainer.shards=2", "device=multi_gpu"], "use device.workers"),
    ],
)
def test_impossible_numbers_are_refused(overrides, rule):
    with pytest.raises(UserError, match=rule):
        compose(["+experiment=digits", "trainer.batch_size=32", *overrides])


def test_a_trial_takes_the_gpus_of_all_its_workers_on_one_machine():
    nodes = [Node(cores=16, gpus=4, memory=10**11)] * 2
    demand = demand_of(DeviceSettings(workers=2), nodes, trials=9, parallel=None)
    assert (demand.gpus, demand.threads, demand.slots(nodes)) == (2, 4, 4)
    with pytest.raises(UserError, match="a GPU for each of a trial's 8 workers"):
        demand_of(DeviceSettings(workers=8), nodes, trials=9, parallel=None)
