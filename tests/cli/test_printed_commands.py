"""Each command that is printed, or shown in a report or a run's description, is accepted."""

import html
import json
import re
import shlex
import signal
from pathlib import Path

import pytest

import orchestrator
from orchestrator.store.tracking import tags
from orchestrator.store.tracking.connection import open_store
from orchestrator.store.tracking.lookup import find_run, find_trained_run
from tests.workloads.script import launch

pytestmark = pytest.mark.slow

# A store that is not the default one, with a space in its name, which each command has to carry along.
_STORE = "my runs/runs.db"
_WHERE = f"tracking.uri={_STORE}"
_TABLE = ["+experiment=regression", "data.path=내 표.csv", "data.target=y", "trainer.epochs=1", _WHERE]
_MODEL = """
import sys, keras, numpy as np, orchestrator
keras.utils.set_random_seed(0)  # importing Keras draws numbers, which a preloaded process has done already
x = np.linspace(0, 1, 64, dtype="float32")[:, None]
y = x * float(sys.argv[1] if sys.argv[1:] else 2)
model = keras.Sequential([keras.layers.Dense(1)])
model.compile("sgd", "mse")
"""
_OPTIONS = "epochs=2, batch_size=8, validation_split=0.25, verbose=0"


@pytest.fixture
def store(workdir):
    Path("내 표.csv").write_text("x,y\n" + "".join(f"{row}.5,{row}\n" for row in range(40)))
    Path("new.csv").write_text("x\n0.5\n")
    Path("new.jsonl").write_text('{"x": [0.5]}\n')
    Path("my script.py").write_text(f"{_MODEL}model.fit(x, y, {_OPTIONS})")
    Path(_STORE).parent.mkdir()
    return open_store(_STORE)


def in_new_process(*words, **options):
    return launch.command(Path.cwd(), *words, **options)


def output_of(done):
    assert done.returncode == 0, (done.args, done.stderr)
    return done.stdout + done.stderr


def offered_for(cli, store, run):
    """Return the run's description and its report."""
    output_of(cli("compare", run.id, "--html", "page.html", _WHERE))
    description = store.get_run(run.id).tags.get(tags.DESCRIPTION, "")
    return description + "\n" + html.unescape(Path("page.html").read_text("utf-8"))


def _needs_a_process(store, words):
    """Scripts change the process that they run in, and a sweep and its trials choose their own threads."""
    if words[0] not in ("resume", "rerun"):
        return words[0] == "--config-dir"
    run = find_run(store, words[1])
    return run.script or run.is_sweep


def run_all(cli, store, text, rows="new.csv"):
    """Run the commands in `text`, and return their first words."""
    commands = [shlex.split(line) for line in re.findall(r"python -m orchestrator ([^\n<]*)", text)]
    for words in commands:
        filled = [{"INPUT": rows, "DIR": "exported"}.get(word, word) for word in words]
        if words[0] == "ui":  # it would serve until it is stopped, which the tests of `ui` cover
            output_of(cli("compare", *filled[1:]))
        elif _needs_a_process(store, words):
            output_of(in_new_process(*filled))
        else:
            output_of(cli(*filled))
    return [words[0] for words in commands]


def test_those_of_a_config(cli, store):
    closing = output_of(cli(*_TABLE, "data.validation_fraction=0"))
    first = find_run(store, "last")
    ran = run_all(cli, store, closing + offered_for(cli, store, first), rows="내 표.csv")
    assert ran == ["ui", "resume", "evaluate", "predict", "export", "+experiment=regression"]
    assert find_run(store, "last").tags[tags.WEIGHTS_SHA256] == first.tags[tags.WEIGHTS_SHA256]


@pytest.mark.parametrize(
    "words", [["fork", "last", "trainer.epochs=2"], ["rerun", "last"], ["init_from=last"]]
)
def test_the_report_repeats_a_run_that_came_from_another(cli, store, words):
    output_of(cli(*_TABLE))
    output_of(cli(*words, *(_TABLE if "=" in words[0] else [_WHERE])))
    run = find_run(store, "last")

    run_all(cli, store, json.loads(cli("compare", "last", "--json", _WHERE).stdout)["best"]["command"])

    again = find_run(store, "last")
    assert again.id != run.id
    assert again.tags[tags.WEIGHTS_SHA256] == run.tags[tags.WEIGHTS_SHA256]


def test_those_of_a_script(cli, store):
    stopped = in_new_process("run", _WHERE, "my script.py", "3", kill_at=6, by=signal.SIGTERM)
    assert run_all(cli, store, stopped.stderr) == ["resume"]
    run = find_run(store, "last")
    ran = run_all(cli, store, offered_for(cli, store, run), rows="new.jsonl")
    assert ran == ["resume", "rerun", "predict", "export", "rerun"]

    # With other targets, the lower loss of the same script is no better.
    output_of(in_new_process("run", _WHERE, "my script.py", "300"))
    assert find_run(store, "best").id == find_run(store, "last").id


def test_those_of_a_call_of_fit(cli, store):
    Path("call.py").write_text(f"{_MODEL}orchestrator.fit(model, x, y, {_OPTIONS}, overrides=[{_WHERE!r}])")
    output_of(launch.python(Path.cwd(), "call.py"))
    text = offered_for(cli, store, find_run(store, "last"))
    assert run_all(cli, store, text, rows="new.jsonl") == ["compare", "predict", "export"]


def test_those_of_folds(cli, store):
    orchestrator.train([*_TABLE, "data.folds=2"])
    closing = output_of(cli("resume", "last", _WHERE))
    assert run_all(cli, store, closing) == ["predict"]


def test_the_hints_before_a_run_and_in_errors(cli, store):
    output_of(cli(*_TABLE))
    hints = [cli(*_TABLE).stderr]
    hints.append(cli(*_TABLE, "trainer.epochs=2").stderr)
    hints.append(cli("resume", "last", "optimizer.learning_rate=0.5", _WHERE).stderr)
    assert run_all(cli, store, "\n".join(hints)) == ["evaluate", "resume", "fork"]


def test_those_of_a_sweep_with_a_folder_of_configs(cli, store):
    Path("my conf/optimizer").mkdir(parents=True)
    Path("my conf/optimizer/own.yaml").write_text("_target_: keras.optimizers.SGD\nlearning_rate: 0.01\n")
    sweep = ["-m", "--config-dir", "my conf", *_TABLE, "optimizer=own", "seed=0,1", "search.parallel=1"]
    closing = output_of(in_new_process(*sweep))
    best = find_trained_run(store, "last")

    ran = run_all(cli, store, closing + offered_for(cli, store, find_run(store, "last")))

    assert ran == ["compare", "compare", "resume", "--config-dir"]
    assert find_run(store, "last").tags[tags.WEIGHTS_SHA256] == best.tags[tags.WEIGHTS_SHA256]
