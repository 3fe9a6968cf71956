import json

import numpy as np
import pytest
import tensorflow as tf

import orchestrator
from orchestrator.devices import runtime
from orchestrator.devices.revision import FIRST, LATEST, revision_in_force
from orchestrator.diagnostics.graph import has_unordered_sums
from orchestrator.run.numerics import point_out_unordered_sums
from orchestrator.tracking.lookup import find_run
from orchestrator.tracking.session import open_store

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
    with revision_in_force(LATEST):
        assert traced_sum()(*TERMS).numpy().tolist() == [1] * 4
    with revision_in_force(FIRST):
        assert traced_sum()(*TERMS).numpy().tolist() != [1] * 4


def test_gradients_are_added_in_order_only_within_the_revision():
    with revision_in_force(LATEST):
        assert not has_unordered_sums(traced_gradient())
    assert has_unordered_sums(traced_gradient())


def test_a_graph_from_elsewhere_with_unordered_sums_is_pointed_out(monkeypatch, capsys):
    monkeypatch.setattr(runtime.state, "overlaps", True)
    point_out_unordered_sums(traced_gradient())
    assert "adds in no fixed order" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("overrides", "overlaps", "revision"),
    [
        ([], False, LATEST),
        (["trainer.fast_paths=false"], False, FIRST),
        (["trainer.fast_paths=false"], True, 2),
    ],
)
def test_a_run_records_its_revision(workdir, monkeypatch, overrides, overlaps, revision):
    monkeypatch.setattr(runtime.state, "overlaps", overlaps)
    orchestrator.train(["+experiment=digits", "trainer.max_steps=1", *overrides])
    recorded = next(workdir.rglob("numerics.json"))
    assert json.loads(recorded.read_text())["revision"] == revision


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
