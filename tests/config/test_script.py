"""What `script.args` and `script.set` do to a script, as read from its source."""

import pytest

from orchestrator.config.compose import compose
from orchestrator.config.overrides import script_overrides
from orchestrator.config.script import Script
from orchestrator.errors import UserError

SOURCE = """
import argparse
import helper
RATE, SIZE = 0.5, (8, 8)
LABEL: str = "a"
epochs = 5
epochs = 10
if __name__ == "__main__":
    STEPS = 10
    parser = argparse.ArgumentParser()
    parser.add_argument("--batch-size", "-b")
    parser.add_argument("--augment", action="store_true")
    parser.add_argument("--shuffle", type=bool)
    parser.add_argument("--units", nargs="+")
"""


def script(*words):
    return Script(compose(script_overrides(words)).script)


@pytest.fixture(autouse=True)
def _files(workdir):
    (workdir / "학습.py").write_text(SOURCE)
    (workdir / "helper.py").write_text("from absl import flags\nflags.DEFINE_boolean('quick', True, '')")
    (workdir / "conf").mkdir()
    (workdir / "conf/config.yaml").write_text("the_scripts_own: config")


def test_constants_are_replaced_by_values_of_their_own_type():
    overrides = ["script.set.RATE=1", "script.set.SIZE=[4,4]", "script.set.LABEL=7", "script.set.STEPS=1e3"]
    constants = script(*overrides, "학습.py").constants()
    assert repr(constants) == "{'RATE': 1.0, 'SIZE': '(4, 4)', 'LABEL': '7', 'STEPS': 1000}"


def test_a_name_that_is_assigned_twice_is_refused_with_its_lines():
    with pytest.raises(UserError, match="assigns epochs in lines 6, 7"):
        script("script.set.epochs=1", "학습.py")


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("batch_size=-1", ["--batch-size=-1"]),
        ("augment=true", ["--augment"]),
        ("augment=false", []),
        ("shuffle=false", ["--shuffle", ""]),
        ("units=[3,4]", ["--units", "3", "4"]),
        ("quick=false", ["--quick=False"]),
    ],
)
def test_an_argument_is_passed_as_the_script_declares_it(override, words):
    assert script(f"script.args.{override}", "학습.py").command_line() == ["학습.py", *words]


def test_what_follows_the_scripts_name_reaches_it_as_typed():
    typed = ["-m", "a=b,c", "${HOME}", "it's \\${x}", "한 글\\", "", "other.py"]
    assert script("seed=1", "./학습.py", *typed).command_line() == ["학습.py", *typed]


def test_the_scripts_modules_are_its_code():
    assert list(script("학습.py").modules()) == ["학습.py", "helper.py"]
