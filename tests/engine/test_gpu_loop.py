"""The loop for a GPU reports what the CPU's does. Both run here on the CPU."""

import numpy as np
import pytest
import tensorflow as tf

from orchestrator.engine.compiled_loop import Sums, SumsOnGpu, compiled_loop

CAPACITY = 6
BATCH = {"x": tf.TensorSpec([None], tf.float32)}


def run_loop(values, uses_xla, tally):
    """Return the steps done, and the sums of the loss and of all else that a step is given."""
    calls = tf.Variable(0.0)

    def step(batch, seed, rates):
        given = tf.cast(seed[0] * seed[1], tf.float32) + rates[0] * calls.assign_add(1)
        return tf.stack([[tf.reduce_sum(batch["x"]), 1.0], [given, 1.0]])

    specs = BATCH, tf.TensorSpec([2], tf.int32), tf.TensorSpec([1])
    traced = tf.function(step, autograph=False).get_concrete_function(*specs)
    done, sums = compiled_loop(traced, CAPACITY, uses_xla, tally)(
        {"x": tf.constant(values, tf.float32)[:, None]},
        tf.constant([-3, 10, len(values)]),
        tf.range(CAPACITY, dtype=tf.float32)[:, None],
        tf.ones([2, 2]),
    )
    return int(done), sums.numpy()


@pytest.mark.parametrize("uses_xla", [False, True])
def test_each_step_gets_its_own_batch_seed_and_rates(uses_xla):
    done, sums = run_loop([1, 2, 3, 4], uses_xla, SumsOnGpu)

    assert done == 4
    np.testing.assert_array_equal(sums, run_loop([1, 2, 3, 4], False, Sums)[1])


@pytest.mark.parametrize(
    ("values", "step"), [([np.nan, 1, 1], 1), ([1, np.inf, -np.inf], 2), ([1, np.nan], 2)]
)
def test_the_steps_done_end_with_the_first_loss_that_is_not_finite(values, step):
    done, sums = run_loop(values, False, SumsOnGpu)

    assert done == step
    assert not np.isfinite(sums[0, 0])
