import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own_steps")
    shutil.copy(Path(__file__).with_name("own_steps.py"), folder)
    program = "import own_steps; own_steps.main('results.json')"
    subprocess.run([sys.executable, "-c", program], cwd=folder, check=True, timeout=600)
    return json.loads((folder / "results.json").read_text())


def test_a_step_that_differentiates_its_share_trains_a_model_without_an_input(results):
    assert len(results["fixed"]) == 64, results["fixed"]


@pytest.mark.parametrize(
    ("name", "length"),
    [("mean", "2.00 times"), ("noisy mean", "times as long"), ("noisy, divided twice", "about 0.")],
)
def test_a_step_whose_gradient_depends_on_the_replicas_is_refused(results, name, length):
    assert results[name].startswith("refused: The train_step of OwnStep would train otherwise on 2 replicas")
    assert length in results[name]


def test_a_right_step_with_random_numbers_is_compared_and_resumed_with_no_bit_changed(results):
    assert len(results["unchecked"]) == 64, results["unchecked"]
    assert results["stopped, then resumed"] == ["stopped", results["unchecked"]]


def test_a_replicas_share_of_the_loss_is_logged_as_the_whole_loss(results):
    assert results["logged"]["train/loss"] == pytest.approx(results["logged"]["train/mean"], rel=1e-5)
