"""Text that looks like a number reaches a script as it was typed, alone and in a sweep."""

import pytest

from orchestrator.config.compose import compose
from orchestrator.config.overrides import script_overrides
from orchestrator.config.script import Script
from orchestrator.errors import UserError
from orchestrator.jobs.sweeps.plan import SweepPlan, widened
from orchestrator.jobs.sweeps.space import read_space

SOURCE = """
import argparse, os
RELEASE = "1.0"
RELEASES = ["1.0"]
BUILD: str | None = None
HOST = os.environ.get("HOST", "a")
RATE = 0.5
COUNT = 1
SHAPE = (8, 8)
parser = argparse.ArgumentParser()
parser.add_argument("--release")
parser.add_argument("--lr", type=float)
"""


@pytest.fixture(autouse=True)
def _script(workdir):
    (workdir / "job.py").write_text(SOURCE)


def config(*overrides):
    return compose(script_overrides([*overrides, "job.py"]))


def plan(*overrides):
    return SweepPlan.of(read_space(script_overrides([*overrides, "job.py"]), None), None)


@pytest.mark.parametrize(
    ("name", "typed", "expected"),
    [
        *[("RELEASE", text, text) for text in ("1.10", "007", "1e3", "1_000", "+1", "2")],
        ("RELEASES", "[1.10,2]", "['1.10', '2']"),
        ("BUILD", "1.10", "1.10"),
        ("HOST", "10", "10"),
        ("RATE", "1e-3", 0.001),
        ("COUNT", "007", 7),
        ("SHAPE", "(3, 4)", "(3, 4)"),
    ],
)
def test_a_constant_gets_text_or_a_number_like_the_one_it_had(name, typed, expected):
    script = Script(config(f"script.set.{name}={typed}").script)
    assert repr(script.constants()[name]) == repr(expected)


def test_half_a_tuple_is_refused():
    with pytest.raises(UserError, match=r"Write a list as \[3,4\]"):
        plan("script.set.SHAPE=(3,4)")


def test_two_spellings_of_a_number_are_one_config():
    assert config("script.args.lr=1e-3") == config("script.args.lr=0.001")
    assert config("script.args={release:1.10,lr:1e-3}").script.args == {"release": "1.10", "lr": 0.001}


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ("1.10,1.1,1e3,true", ["1.10", "1.1", "1e3", "true"]),
        ("choice(1.10,'a,b')", ["1.10", "a,b"]),
        ("sort(1.10,1.20,reverse=true)", ["1.20", "1.10"]),
        ("int(1.10,2.5)", ["1", "2"]),
    ],
)
def test_a_sweeps_labels_are_what_its_trials_get(values, expected):
    sweep = plan(f"script.args.release={values}")
    corners = list(sweep.space.corners())
    assert [sweep.space.name(choices) for choices in corners] == [f"release={text}" for text in expected]
    assert [Script(sweep.config_of(choices).script).command_line()[-1] for choices in corners] == expected


def test_a_sweep_tries_a_number_once_and_adds_text_as_typed():
    sweep = plan("script.args.lr=1e-3,0.001,1e-2", "script.set.RELEASE=1.1,1.2")
    wider = widened(sweep.space, ["script.set.RELEASE=1.10", "script.args.lr=10e-3"], None)
    assert [axis.values for axis in wider.space.axes.values()] == [("0.001", "0.01"), ("1.1", "1.2", "1.10")]
