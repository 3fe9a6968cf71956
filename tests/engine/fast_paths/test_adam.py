import keras
import numpy as np
import pytest
import tensorflow as tf

from orchestrator.engine.fast_paths import embedding_rows
from orchestrator.engine.fast_paths.adam import fuse_adam
from orchestrator.runtime.devices.ordered_sums import sums_in_force

ROWS = 200
# Few rows at first, each several times in a batch. Then so many that the whole table is updated.
BATCHES = [
    np.random.default_rng(step).integers(0, top, 24) for step, top in enumerate([6, 9, 4] + [ROWS] * 3)
]


@pytest.fixture(autouse=True)
def _small_tables_count(monkeypatch):
    monkeypatch.setattr(embedding_rows, "LEAST_VALUES", 100)


class Doubled(keras.optimizers.Adam):
    def update_step(self, gradient, variable, learning_rate):
        super().update_step(gradient, variable, 2 * learning_rate)


def trained(optimizer, is_fused, is_dense=False, may_skip=True, xla=False, start=None):
    """The variables after each step, and the traced step."""
    table = keras.Variable(np.random.default_rng(0).normal(size=(ROWS, 3)).astype("float32"))
    optimizer.build([table])
    if start:
        start(optimizer)

    def step(ids):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.sin(keras.ops.take(table, ids, axis=0) * tf.range(24.0)[:, None] / 8))
        gradient = tape.gradient(loss, table)
        optimizer.apply([tf.convert_to_tensor(gradient) if is_dense else gradient], [table])

    with sums_in_force(ordered_sums=True, skips_rows=may_skip):
        if is_fused:
            fuse_adam(optimizer, asks_for_xla=xla)
        traced = tf.function(step, autograph=False, jit_compile=xla).get_concrete_function(BATCHES[0])
        states = []
        for ids in BATCHES:
            traced(ids)
            states.append([each.numpy() for each in (table, *optimizer.variables[-2:])])
    return np.array(states), traced


def with_moments(optimizer):
    for moment in optimizer.variables[-2:]:
        moment.assign(np.eye(ROWS, 3, -150) / 10)


@pytest.mark.parametrize("is_dense", [False, True])
@pytest.mark.parametrize(
    ("make", "options", "skips_rows"),
    [
        (lambda: keras.optimizers.Adam(0.1), {}, True),
        (lambda: keras.optimizers.Adam(0.1), {"start": with_moments}, True),
        (lambda: keras.optimizers.Adam(0.1), {"xla": True}, False),
        (lambda: keras.optimizers.AdamW(0.1, 0.5, beta_1=0.3, beta_2=0.6, epsilon=0.01), {}, True),
        (lambda: keras.optimizers.Adam(0.1), {"may_skip": False}, False),
        (lambda: keras.optimizers.Adam(0.1, beta_2=0.5), {}, False),
        (lambda: keras.optimizers.Adam(0.1, amsgrad=True), {}, False),
        (lambda: Doubled(0.1), {}, False),
    ],
)
def test_adam_gives_kerass_weights_and_moments(make, options, skips_rows, is_dense):
    found, step = trained(make(), True, is_dense, **options)
    expected, _ = trained(make(), False, is_dense, start=options.get("start"))
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)
    assert embedding_rows.skips_rows(step) == skips_rows


@pytest.mark.parametrize("is_dense", [False, True])
@pytest.mark.parametrize("options", [{"clipnorm": 0.5}, {"global_clipnorm": 0.5}, {"clipvalue": 0.1}])
def test_clipped_gradients_give_kerass_result(options, is_dense):
    found, expected = (trained(keras.optimizers.Adam(0.1, **options), fuse, is_dense)[0] for fuse in (1, 0))
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


def test_a_row_that_is_used_very_often_keeps_kerass_second_moment():
    """As a padding id is, in a table whose rows are all in use."""
    uses = 20_000
    gradient = tf.IndexedSlices(
        tf.fill([uses, 3], 2.0**-7), tf.zeros([uses], tf.int32), tf.constant([ROWS, 3])
    )

    def second_moment(skips_rows):
        optimizer, table = keras.optimizers.Adam(beta_2=0.9999), keras.Variable(np.ones((ROWS, 3), "float32"))
        optimizer.build([table])
        optimizer.variables[-1].assign(np.full((ROWS, 3), 1e-9))
        with sums_in_force(ordered_sums=True, skips_rows=skips_rows):
            if skips_rows:
                fuse_adam(optimizer)
            tf.function(lambda gradient: optimizer.apply([gradient], [table]), autograph=False)(gradient)
        return optimizer.variables[-1].numpy()

    np.testing.assert_allclose(second_moment(True), second_moment(False), rtol=0.01)
