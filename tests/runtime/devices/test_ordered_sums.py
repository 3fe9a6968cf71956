import numpy as np
import pytest
import tensorflow as tf

import orchestrator
from orchestrator.analysis.graph import has_unordered_sums
from orchestrator.config.compose import compose
from orchestrator.engine.stepper import StepPlan
from orchestrator.runs.arithmetic import has_sums_that_vary, workers_with_numerics
from orchestrator.runs.numerics import Numerics
from orchestrator.runtime.devices import runtime
from orchestrator.runtime.devices.ordered_sums import apply_sums, sums_in_force
from orchestrator.store.tracking.connection import open_store
from orchestrator.store.tracking.lookup import find_run

# In float32 their sum is 0, 1 or 2, by the order.
TERMS = [np.full(4, value, np.float32) for value in (1, 1e8, -1e8, 1)]


def traced_sum():
    def add(*terms):
        # Only the third is AddN's own, so that is where it would start.
        return tf.add_n([terms[0], terms[1], -(-2 * terms[2]) / 2, terms[3]])

    return tf.function(add, autograph=False).get_concrete_function(*[tf.TensorSpec([4])] * 4)


def traced_gradient():
    def gradient(value):
        with tf.GradientTape() as tape:
            tape.watch(value)
            total = tf.sin(value) * tf.cos(value) + tf.exp(value)
        return tape.gradient(total, value)

    return tf.function(gradient, autograph=False).get_concrete_function(tf.TensorSpec([4]))


def test_sums_go_from_left_to_right_whichever_buffer_is_free():
    with sums_in_force(ordered_sums=True):
        assert traced_sum()(*TERMS).numpy().tolist() == [1] * 4
    with sums_in_force(ordered_sums=False):
        assert traced_sum()(*TERMS).numpy().tolist() != [1] * 4


def test_gradients_are_added_in_order_only_while_that_is_in_force():
    with sums_in_force(ordered_sums=True):
        assert not has_unordered_sums(traced_gradient())
    assert has_unordered_sums(traced_gradient())


def test_a_script_cannot_have_the_sums_merged_again():
    with sums_in_force(ordered_sums=True):
        tf.config.optimizer.set_experimental_options({"arithmetic_optimization": True})
        apply_sums(tf)
        assert not tf.config.optimizer.get_experimental_options()["arithmetic_optimization"]
    assert tf.config.optimizer.get_experimental_options()["arithmetic_optimization"]


@pytest.mark.parametrize(("threads", "varies"), [(0, True), (2, True), (1, False)])
def test_a_graph_from_elsewhere_varies_unless_operations_run_in_turn(monkeypatch, threads, varies):
    monkeypatch.setattr(tf.config.threading, "get_inter_op_parallelism_threads", lambda: threads)
    from_elsewhere = traced_gradient()
    with sums_in_force(ordered_sums=True):
        assert has_sums_that_vary(from_elsewhere) == varies


@pytest.mark.parametrize(
    ("overrides", "recorded", "overlaps", "expected"),
    [
        ([], None, False, (True, True)),
        (["trainer.jit=true"], None, False, (True, False)),
        (["trainer.fast_paths=false"], None, False, (False, False)),
        (["trainer.shards=2"], None, False, (False, False)),
        (["trainer.fast_paths=false"], None, True, (True, False)),
        ([], {"ordered_sums": False}, False, (False, False)),
        ([], {"ordered_sums": True}, False, (True, False)),
    ],
)
def test_a_run_takes_its_recorded_sums_or_the_quickest(
    monkeypatch, capsys, overrides, recorded, overlaps, expected
):
    monkeypatch.setattr(runtime.state, "overlaps", overlaps)
    earlier = (
        None
        if recorded is None
        else Numerics("", 1, 2, False, 1, "", 1, "", skips_rows=False, deterministic=True, **recorded)
    )
    with workers_with_numerics(compose(["+experiment=digits", "device=cpu", *overrides]), earlier) as (
        device,
        _,
    ):
        numerics = Numerics.of(device, StepPlan(), 1)
    assert (numerics.ordered_sums, numerics.skips_rows) == expected
    assert ("bits will differ" in capsys.readouterr().err) == overlaps


def test_shards_are_refused_in_a_process_that_overlaps_operations(cli, monkeypatch):
    monkeypatch.setattr(runtime.state, "overlaps", True)
    refused = cli("+experiment=digits", "trainer.shards=2")
    assert refused.returncode == 2
    assert "Start a new process" in refused.stderr


@pytest.mark.slow
def test_overlapping_operations_give_the_bits_of_one_at_a_time(workdir, cli_process):
    """The table is used three times, so its gradient is a sum of three."""
    settings = ["+experiment=chatbot", "trainer.max_steps=30", "task.samples=0", "resume=never"]
    here = orchestrator.train(settings)
    assert not runtime.state.overlaps
    done = cli_process(*settings)
    assert done.returncode == 0, done.stderr
    there = find_run(open_store(), "last")
    assert there.id != here.id
    assert there.tags["weights_sha256"] == here.weights_sha256
