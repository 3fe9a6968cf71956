"""A script's unseeded random numbers repeat from start to start, and are still random within one."""

import numpy as np
import pytest
import tensorflow as tf

from orchestrator.analysis.graph import stateful_random_ops
from orchestrator.compat.patches import Patches
from orchestrator.workloads.script.pipelines import make_repeatable
from orchestrator.workloads.script.random_counters import RandomCounters
from orchestrator.workloads.script.seeds import Seeds


@pytest.fixture
def start():
    """Seeds as a script's run does, and undoes that after the test."""
    patches = Patches()

    def started(seed):
        patches.close()
        seeds = Seeds(seed)
        seeds.apply(patches)
        seeds.apply_to_tensorflow(patches)
        make_repeatable(patches, seeds)

    with patches:
        yield started


def test_numpys_unseeded_generators_differ_from_each_other_and_repeat_with_the_seed(start):
    def draws(seed):
        start(seed)
        return [
            np.random.default_rng().random(),
            np.random.default_rng().random(),
            np.random.RandomState().rand(),
        ]

    assert draws(0) == draws(0)
    assert len({*draws(0), *draws(1)}) == 6


def test_unseeded_random_maps_differ_between_passes_and_maps_and_repeat_with_the_seed(start):
    def draws():
        start(0)
        noise = [tf.data.Dataset.range(50).map(lambda _: tf.random.normal([]), 4) for _ in range(2)]
        return [float(value) for dataset in noise * 2 for value in dataset]

    first = draws()
    assert len(set(first)) == 200
    assert draws() == first


def test_two_unseeded_functions_draw_different_numbers(start):
    def draws():
        start(0)
        return [float(tf.function(lambda: tf.random.normal([]), autograph=False)()) for _ in range(2)]

    first = draws()
    assert first[0] != first[1]
    assert draws() == first


def test_an_operation_with_a_seed_of_its_own_draws_what_it_does_under_python(start):
    def draws():
        shuffled = tf.data.Dataset.range(20).shuffle(20, seed=42)
        return [int(each) for each in shuffled], float(tf.random.normal([], seed=3))

    tf.random.set_seed(None)
    under_python = draws()
    for seed in (0, 1):
        start(seed)
        assert draws() == under_python


def test_seeded_operations_draw_what_tensorflows_own_do_with_a_state_that_can_be_restored():
    def draw():
        normal, uniform = tf.random.normal([3]), tf.random.uniform([2, 5], seed=4)
        return normal, uniform, tf.random.truncated_normal([4]), tf.random.uniform([3], 0, 99, tf.int32)

    def values(function):
        return [[part.numpy().tolist() for part in function()] for _ in range(2)]

    tf.random.set_seed(7)
    counters = RandomCounters(Seeds(0), lambda: 0)
    with counters.tracing("draw"):
        ours = tf.function(draw, autograph=False).get_concrete_function()
    assert not stateful_random_ops(ours)
    assert values(ours) == values(tf.function(draw, autograph=False))
    state, following = counters.state(), values(ours)
    counters.restore(state)
    assert values(ours) == following
