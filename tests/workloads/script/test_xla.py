"""What Keras trains under XLA, as it does by default on a GPU, our engine trains too."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import orchestrator
from tests.runs import run_info
from tests.workloads.script import launch
from tests.workloads.script.programs.control_flow import MODELS, X, Y, build

FIT = {"batch_size": 8, "epochs": 2, "shuffle": False, "verbose": 0, "validation_data": (X[:3], Y[:3])}
CASES = [name if name == "logs" else pytest.param(name, marks=pytest.mark.slow) for name in MODELS]


@pytest.mark.filterwarnings("ignore:Layer .* with a mask")
@pytest.mark.parametrize("name", CASES)
def test_a_step_trains_under_xla_to_the_weights_that_keras_gives(workdir, capsys, name):
    reference = build(name)
    expected = reference.fit(X, Y, **FIT).history
    model = build(name)

    history = orchestrator.fit(model, X, Y, **FIT, overrides=["trainer.fast_paths=false"])

    assert run_info(history.run.id).tags["jit"] == "true"
    assert "own loop" not in capsys.readouterr().err
    for ours, theirs in zip(model.get_weights(), reference.get_weights(), strict=True):
        np.testing.assert_array_equal(ours, theirs)
    assert history.history.keys() == expected.keys()
    for key in expected:
        np.testing.assert_array_equal(history.history[key], expected[key])


@pytest.mark.slow
def test_a_killed_script_with_a_loop_and_a_branch_resumes_bit_for_bit(tmp_path):
    command = ["run", "checkpoint.every_steps=2", launch.PROGRAMS / "control_flow.py"]
    whole = launch.command(tmp_path, *command)
    launch.command(tmp_path, *command, kill_at=4)

    resumed = launch.command(tmp_path, *command)

    assert "from step 4" in resumed.stderr
    assert "bit-exact" not in resumed.stderr
    assert launch.result_of(resumed) == launch.result_of(whole)


def test_a_step_that_keras_cannot_compile_fails_with_the_cause(workdir):
    class Prints(keras.layers.Layer):
        def call(self, x):
            return x + tf.strings.to_number(tf.strings.as_string(x))

    model = keras.Sequential([keras.Input([1]), Prints(), keras.layers.Dense(1)])
    model.compile("sgd", "mse", jit_compile=True)

    with pytest.raises(tf.errors.InvalidArgumentError, match="AsString"):
        orchestrator.fit(model, Y, Y, verbose=0)
