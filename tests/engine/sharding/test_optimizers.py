"""Two replicas train as one device does, whatever the optimizer's options."""

import json
import subprocess
import sys

import numpy as np
import pytest

import orchestrator
from tests.engine.sharding import on_two_cpus
from tests.runs import SMALL, curve, run_ids

pytestmark = pytest.mark.slow
OVERFLOWS = [name for name in on_two_cpus.CASES if name.startswith("overflow")]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Gives a case's results on one device and on two."""
    file = tmp_path_factory.mktemp("replicas") / "results.json"
    subprocess.run([sys.executable, on_two_cpus.__file__, file], check=True, timeout=600)
    results = json.loads(file.read_text())

    def of(name):
        assert not isinstance(results[name], str), results[name]
        return results[name]

    return of


@pytest.mark.parametrize("name", on_two_cpus.CASES)
def test_weights_and_optimizer_state_on_two_replicas_are_those_of_one_device(trained, name):
    one, two = trained(name)
    first, second = two["replicas"]
    assert first == second
    assert one["updates"] > 0
    # In half precision, each replica rounds its share of the gradient.
    tolerance = 1e-3 if name in OVERFLOWS else 1e-5
    np.testing.assert_allclose(first, one["replicas"][0], atol=tolerance, rtol=0, equal_nan=False)


@pytest.mark.parametrize("name", OVERFLOWS)
def test_an_overflow_on_the_second_replica_skips_the_step_and_halves_the_loss_scale(trained, name):
    _, two = trained(name)
    assert two["loss_scale"] == 64
    assert two["updates"] == (1 if name == "overflow while accumulating" else on_two_cpus.STEPS - 1)


def test_a_run_that_clips_and_accumulates_has_the_same_curve_on_two_replicas(cli_process):
    overrides = [*SMALL, "device=cpu", "model.dropout=0", "optimizer=sgd", "optimizer.learning_rate=0.5"]
    overrides += ["optimizer.global_clipnorm=0.05", "optimizer.gradient_accumulation_steps=2"]
    done = cli_process(*overrides, "device.cpu_replicas=2")
    assert done.returncode == 0, done.stderr
    (mirrored,) = run_ids()
    single = orchestrator.train([*overrides, "resume=never"])
    assert dict(curve(mirrored, "val/loss")) == pytest.approx(dict(curve(single.id, "val/loss")), abs=1e-5)
