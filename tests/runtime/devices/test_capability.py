from pathlib import Path

import pytest
import tensorflow as tf

from orchestrator.analysis.doctor import check_tensorflow
from orchestrator.runtime.devices.capability import built_capabilities
from orchestrator.runtime.devices.probe import Probe


def test_the_installed_tensorflow_says_which_cards_it_was_built_for():
    build = tf.sysconfig.get_build_info()
    built = built_capabilities(build, Path(tf.sysconfig.get_include()))
    assert ((8, 0) in built) == build["is_cuda_build"]
    older_build = {"cuda_compute_capabilities": ["sm_75", "sm_120", "compute_120"]}
    assert built_capabilities(older_build, Path("absent")) == [(7, 5), (12, 0)]


@pytest.mark.parametrize(
    ("card", "problem"),
    [((7, 5), None), ((8, 6), None), ((9, 0), None), ((5, 2), "cannot run"), ((12, 0), "on first use")],
)
def test_doctor_names_a_card_that_tensorflow_was_not_built_for(nvml, card, problem):
    nvml.cards, nvml.capability = [("RTX", 10)], card
    built = [[6, 0], [7, 0], [8, 0], [8, 9], [9, 0]]
    checks = check_tensorflow(Probe("2.22.0", {"is_cuda_build": True}, built, ["RTX"]))
    problems = [check.message for check in checks if check.status == "problem"]
    assert [problem in message for message in problems] == ([True] if problem else [])
