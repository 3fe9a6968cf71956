"""A value of `script.args` reaches the script's parser as it was asked for, or the script is stopped."""

import sys
import types

import pytest

from orchestrator.config.compose import compose
from orchestrator.config.overrides import script_overrides
from orchestrator.config.script import Script
from orchestrator.errors import UserError
from orchestrator.store.tracking.connection import open_store
from orchestrator.store.tracking.lookup import find_run
from orchestrator.workloads.script.arguments import passing_settings
from tests.workloads.script.launch import command

ARGPARSE = """
import argparse, json
parser = argparse.ArgumentParser()
add_argument = parser.add_argument
{}
SEEN = vars(parser.{}())
"""
FLAGS = """
add_argument("--flip", dest="flip", action="store_true")
add_argument("--no-flip", dest="flip", action="store_false")
parser.set_defaults(flip=True)
add_argument("--no-cache", dest="cache", action="store_false")
add_argument("--crop", action="store_false")
add_argument("--ema", action=argparse.BooleanOptionalAction, default=True)
add_argument("--sgd", dest="optimizer", action="store_const", const="sgd", default="adam")
add_argument("--wide", action="store_const", const=256, default=64)
add_argument("-v", "--verbose", action="count")
add_argument("--tag", action="append")
add_argument("--skip", action="append", default=["a"])
add_argument("--size", type=int, nargs=2)
add_argument("--bounds", type=float, nargs="+")
add_argument("--lr", dest="rate", type=float, default=0.1)
add_argument("--steps", type=int)
add_argument("--release")
add_argument("--shuffle", type=bool, default=True)
add_argument("--mix", default=True)
add_argument("--plot", nargs="?", const=True, default=False)
add_argument("--exact", type=lambda text: text == "yes")
add_argument("--extra", type=json.loads)
add_argument("--model.depth", type=int)
add_argument("files", nargs="*")
"""
COMMANDS = """
add_argument("--units", type=int, default=8)
add_argument("--note")
add_argument("--seed", type=int, default=0)
add_argument("--epochs", type=int, default=1)
commands = parser.add_subparsers(dest="command")
fit = commands.add_parser("fit", aliases=["train"])
fit.add_argument("--lr", type=float, required=True)
fit.add_argument("--seed", type=int, default=0)
fit.set_defaults(epochs=3)
commands.add_parser("score")
"""
CLICK = """
import click
SEEN = {}
@click.group()
@click.option("--flip/--no-flip", default=True)
@click.option("--units", "-u", "width", default=8)
def main(**values):
    SEEN.update(values)
@main.command()
@click.option("--release")
@click.option("--tag", multiple=True)
@click.option("--quick", is_flag=True)
@click.option("--size", type=(int, int))
@click.option("-v", "--verbose", count=True)
@click.option("--sgd", "optimizer", flag_value="sgd")
def fit(**values):
    SEEN.update(values)
main(standalone_mode=False)
"""
ABSL = """
import sys
from absl import flags
FLAGS = flags.FlagValues()
flags.DEFINE_bool("flip", True, "", flag_values=FLAGS)
flags.DEFINE_string("release", "", "", flag_values=FLAGS)
flags.DEFINE_list("layers", [], "", flag_values=FLAGS)
flags.DEFINE_multi_integer("size", [1], "", flag_values=FLAGS)
FLAGS(sys.argv)
SEEN = FLAGS.flag_values_dict()
"""
OPTPARSE = """
import optparse
parser = optparse.OptionParser()
parser.add_option("--no-flip", dest="flip", action="store_false", default=True)
parser.add_option("-n", type="int")
SEEN = vars(parser.parse_args()[0])
"""
TWO_STAGES = """
import argparse
first = argparse.ArgumentParser(add_help=False)
first.add_argument("--lr-decay", type=float, default=1.0)
early, rest = first.parse_known_args()
second = argparse.ArgumentParser()
for name, default in {"lr": 0.1, "flip": True}.items():
    options = {"action": argparse.BooleanOptionalAction} if default is True else {"type": float}
    second.add_argument(f"--{name}", default=default, **options)
SEEN = vars(early) | vars(second.parse_args(rest))
"""


def with_argparse(declarations, method="parse_args"):
    return ARGPARSE.format(declarations, method)


SCRIPTS = {
    "flags": with_argparse(FLAGS),
    "intermixed": with_argparse(FLAGS, "parse_intermixed_args"),
    "commands": with_argparse(COMMANDS),
    "remainder": with_argparse('add_argument("--lr", type=float)\nadd_argument("rest", nargs="...")'),
    "click": CLICK,
    "absl": ABSL,
    "optparse": OPTPARSE,
    "stages": TWO_STAGES,
    "argv": "import sys\nSEEN = {'quick': '--quick' in sys.argv}",
    "notebook": with_argparse(FLAGS).replace("parse_args()", "parse_args([])"),
    "unused": "import argparse\nargparse.ArgumentParser().add_argument('--lr')\nSEEN = {}",
}


@pytest.fixture
def execute(tmp_path, monkeypatch):
    """Execute a script in this process, and return what it saw and its params."""
    monkeypatch.chdir(tmp_path)

    def execute(text, settings, typed=""):
        (tmp_path / "job.py").write_text(text)
        overrides = [f"script.args.{setting}" for setting in settings.split()]
        config = compose(script_overrides([*overrides, "job.py", *typed.split()]))
        source = Script(config.script)
        code = compile(source.syntax_tree(), "job.py", "exec")
        params = {}
        recorder = types.SimpleNamespace(id="run", log_params=lambda new: params.update(new | params))
        script = types.SimpleNamespace(run=types.SimpleNamespace(config=config, recorder=recorder))
        monkeypatch.setattr(sys, "argv", source.command_line())
        variables = {}
        with passing_settings(script, source, code) as arguments:
            exec(code, variables)
        arguments.require_parsed()
        return variables["SEEN"], {key.removeprefix("script.args."): value for key, value in params.items()}

    return execute


@pytest.mark.parametrize(
    ("script", "settings", "typed", "expected"),
    [
        ("flags", "flip=false", "", {"flip": False}),
        ("flags", "flip=false", "--flip", {"flip": False}),
        ("flags", "no_flip=true", "", {"flip": False}),
        ("flags", "cache=false", "", {"cache": False}),
        ("flags", "no-cache=false", "--no-cache", {"cache": True}),
        ("flags", "crop=false ema=false", "", {"crop": False, "ema": False}),
        ("flags", "crop=true", "", {"crop": True}),
        ("flags", "optimizer=sgd wide=true", "", {"optimizer": "sgd", "wide": 256}),
        ("flags", "optimizer=adam wide=false", "--sgd", {"optimizer": "adam", "wide": 64}),
        ("flags", "verbose=3", "-v", {"verbose": 3}),
        ("flags", "tag=[1.10,b]", "--tag c", {"tag": ["1.10", "b"]}),
        (
            "flags",
            "size=[3,4] bounds=[-1e-5,2]",
            "a",
            {"size": [3, 4], "bounds": [-1e-5, 2.0], "files": ["a"]},
        ),
        ("flags", "lr=1e-3", "--lr=5", {"rate": 0.001}),
        ("flags", "rate=-1e-3", "-- --lr", {"rate": -0.001, "files": ["--lr"]}),
        ("flags", "steps=1e3", "--ste 5", {"steps": 1000}),
        ("flags", "steps=null", "--steps 5", {"steps": None}),
        ("flags", "release=1.10", "", {"release": "1.10"}),
        ("flags", "release=007 steps=007", "", {"release": "007", "steps": 7}),
        ("flags", "release=1_000", "", {"release": "1_000"}),
        ("flags", "release=false", "", {"release": "false"}),
        ("flags", "release=[1e3,2]", "", {"release": "[1e3,2]"}),
        ("flags", "shuffle=0 mix=true plot=true", "", {"shuffle": False, "mix": True, "plot": True}),
        ("flags", "plot=false extra=[1,2]", "", {"plot": False, "extra": [1, 2]}),
        ("flags", "model.depth=3", "", {"model.depth": 3}),
        ("intermixed", "flip=false tag=a", "x --lr 2", {"flip": False, "tag": ["a"], "files": ["x"]}),
        ("commands", "units=16 lr=0.5", "fit", {"units": 16, "lr": 0.5, "command": "fit"}),
        ("commands", "units=16 seed=4", "--note fit train --lr 1", {"units": 16, "seed": 4, "note": "fit"}),
        ("remainder", "lr=0.5", "a --b", {"lr": 0.5, "rest": ["a", "--b"]}),
        ("click", "flip=false units=3 release=1.10", "fit", {"flip": False, "width": 3, "release": "1.10"}),
        ("click", "tag=[a,b] size=[1,2] verbose=2", "fit", {"tag": ("a", "b"), "size": (1, 2), "verbose": 2}),
        ("click", "quick=false optimizer=sgd", "fit --quick", {"quick": False, "optimizer": "sgd"}),
        ("absl", "flip=false release=1e3", "--flip", {"flip": False, "release": "1e3"}),
        ("absl", "layers=[a,1.10] size=[2,3]", "", {"layers": ["a", "1.10"], "size": [2, 3]}),
        ("optparse", "flip=false n=-2", "", {"flip": False, "n": -2}),
        ("stages", "lr=0.5 flip=false", "", {"lr_decay": 1.0, "lr": 0.5, "flip": False}),
        ("argv", "quick=false", "", {"quick": False}),
    ],
)
def test_the_script_gets_the_value_and_its_params_show_that(execute, script, settings, typed, expected):
    seen, params = execute(SCRIPTS[script], settings, typed)
    assert repr({name: seen[name] for name in expected}) == repr(expected)
    for name, value in expected.items():
        assert params[name] == (list(value) if isinstance(value, tuple) else value)


@pytest.mark.parametrize(
    ("script", "settings", "typed", "message"),
    [
        ("flags", "lr=null", "", "would get rate=0.1"),
        ("flags", "optimizer=lion", "", "would get optimizer='adam'"),
        ("flags", "skip=[b]", "", r"would get skip=\['a', 'b'\]"),
        ("flags", "mix=false", "", "would get mix='False'"),
        ("flags", "exact=true", "", "would get exact=False"),
        ("flags", "shuffle=no", "", "true or false"),
        ("flags", "flip=2", "", "true or false"),
        ("flags", "relea=1", "", "Did you mean release"),
        ("commands", "epochs=5 lr=1", "fit", "would get epochs=3"),
        ("notebook", "lr=0.5", "", "has not parsed it"),
        ("unused", "lr=0.5", "", "has not parsed it"),
    ],
)
def test_a_value_that_cannot_take_effect_is_refused(execute, script, settings, typed, message):
    with pytest.raises(UserError, match=message):
        execute(SCRIPTS[script], settings, typed)


def test_a_value_that_a_lenient_parser_leaves_over_is_refused(execute):
    lenient = with_argparse(COMMANDS).replace("parse_args()", "parse_known_args()[0]")
    with pytest.raises(UserError, match=r"script\.args\.lr has no effect"):
        execute(lenient, "lr=0.5", "score")


def test_the_script_cannot_catch_a_refusal(execute):
    parser = "import argparse\nparser = argparse.ArgumentParser()\nparser.add_argument('--lr', default=1)\n"
    with pytest.raises(UserError, match="cannot take effect"):
        execute(f"{parser}try:\n    parser.parse_args()\nexcept:\n    SEEN = 0", "lr=null")


def test_the_params_are_those_of_the_last_parse(execute):
    twice = with_argparse(f"{FLAGS}\nparser.parse_args()\nparser.set_defaults(steps=9)")
    _, params = execute(twice, "lr=2")
    assert (params["steps"], params["lr"]) == (9, 2.0)


@pytest.mark.slow
def test_a_parser_in_another_module_gets_the_text_in_a_run_its_resume_and_its_rerun(workdir):
    (workdir / "options.py").write_text(with_argparse(FLAGS))
    (workdir / "job.py").write_text(
        "import os, options\nprint(options.SEEN['release'], options.SEEN['flip'])\n"
        "assert os.path.exists('ready')\nimport orchestrator\norchestrator.log(loss=1)"
    )
    settings = ["script.args.release=1.10", "script.args.flip=false", "script.args.lr=1"]
    failed = command(workdir, "run", *settings, "job.py")
    assert (failed.returncode, failed.stdout) == (1, "1.10 False\n"), failed.stderr
    (workdir / "ready").touch()
    assert command(workdir, "resume", "last").stdout == "1.10 False\n"
    params = find_run(open_store(), "job-1").params
    assert [params[f"script.args.{name}"] for name in ("release", "flip", "lr")] == ["1.10", "False", "1.0"]
    rerun = command(workdir, "rerun", "last")
    assert "1.10 False\n" in rerun.stdout + rerun.stderr


def test_a_script_that_ignores_a_value_is_stopped_before_its_results(workdir):
    (workdir / "job.py").write_text(
        f"{SCRIPTS['notebook']}import orchestrator\norchestrator.log(a=1)\nprint(1)"
    )
    done = command(workdir, "run", "script.args.lr=0.5", "job.py")
    assert (done.returncode, done.stdout) == (2, "")
    assert "script.args.lr has no effect" in done.stderr
    assert "script.args.lr" not in find_run(open_store(), "job-1").params


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.slow
def test_a_parser_that_runs_only_in_a_child_gets_the_value(workdir, method):
    (workdir / "options.py").write_text(TWO_STAGES)
    (workdir / "job.py").write_text(f"""
import multiprocessing
def main():
    import options
    print(options.SEEN["flip"], flush=True)
if __name__ == "__main__":
    child = multiprocessing.get_context("{method}").Process(target=main)
    child.start()
    child.join()
""")
    done = command(workdir, "run", "script.args.flip=false", "job.py")
    assert (done.returncode, done.stdout) == (0, "False\n"), done.stderr
    assert find_run(open_store(), "job-1").params["script.args.flip"] == "False"
