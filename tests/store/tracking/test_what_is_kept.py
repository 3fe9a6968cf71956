"""What a store must get back, and what it must never get."""

import json
import math
import shutil
from pathlib import Path

import pytest

import orchestrator
from orchestrator.files import write_atomically
from orchestrator.jobs.sweeps.plan import SweepPlan
from orchestrator.jobs.sweeps.record import SweepRecord
from orchestrator.jobs.sweeps.space import space_of_command
from orchestrator.jobs.sweeps.trials import TrialRecord
from orchestrator.store.tracking import tags
from orchestrator.store.tracking.artifacts import Artifacts, stamps
from orchestrator.store.tracking.connection import open_store
from orchestrator.store.tracking.recorder import Recorder
from tests.runs import SMALL

TOKEN = "tok-0f3a9c1d"
ADDRESS = "postgresql://me:first/second@third?fourth#fifth@db.example/x"
SECRETS = [TOKEN, "first/", "second@", "third?", "fourth#", "fifth@"]


def leaks(*outputs):
    contents = {file: file.read_bytes() for file in Path().rglob("*") if file.is_file()}
    contents |= {f"output {number}": text.encode() for number, text in enumerate(outputs)}
    return [
        (where, word) for where, content in contents.items() for word in SECRETS if word.encode() in content
    ]


@pytest.mark.parametrize("extension", [[], ["trainer.epochs=3"]])
def test_resume_puts_back_deleted_artifacts(cli, workdir, extension):
    run_id, store = orchestrator.train(SMALL).id, open_store()
    shutil.rmtree("mlruns")
    assert cli("resume", "last", *extension).returncode == 0
    names = set(Artifacts(store, store.get_run(run_id).artifact_uri).names())
    newest = store.client.search_logged_models([store.get_run(run_id).experiment_id])[0]
    names |= {f"model/{name}" for name in Artifacts(store, newest.artifact_location).names()}
    assert names == set(stamps(workdir / ".orchestrator/runs" / run_id / "files"))
    assert {name.partition("/")[0] for name in names} >= {"graph", "preprocessor", "numerics.json"}


@pytest.mark.parametrize("lost", ["artifacts", "files"])
def test_a_reopened_run_restores_either_copy_of_its_files_from_the_other(workdir, lost):
    store = open_store()
    with Recorder.create(store, "x", None, {}) as recorder:
        write_atomically(recorder.files / "a.txt", "a")
    run = store.get_run(recorder.id)
    copies = {"artifacts": Path(run.artifact_uri), "files": recorder.files}
    shutil.rmtree(copies[lost])
    with Recorder.reopen(store, run):
        pass
    assert [(folder / "a.txt").read_text() for folder in copies.values()] == ["a", "a"]


def test_an_infinite_metric_is_read_as_infinite(cli):
    store, logged = open_store(), {"up": math.inf, "down": -math.inf, "large": 1.5e308}
    with Recorder.create(store, "x", None, {}) as recorder:
        recorder.log_metrics(1, logged)
    run = store.get_run(recorder.id)
    assert run.metrics == logged
    assert store.curves([run], "down")[run.id][0].value == -math.inf
    assert json.loads(cli("runs", "--json").stdout)[0]["metrics"] == logged | {"up": None, "down": None}
    assert "1.797" not in cli("runs", "--csv").stdout


def test_no_credential_is_recorded_or_printed_but_files_stay_as_they_are(cli, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", TOKEN)
    monkeypatch.setenv("DB_PASSWORD", "accuracy")
    store, text = open_store(), f"{TOKEN} {ADDRESS}"
    with pytest.raises(ValueError, match=TOKEN), Recorder.create(store, text, text, {"a": text}) as recorder:
        recorder.log_params({"b": [text]})
        recorder.set_tags({"c": text, tags.MAIN_METRIC: "val/accuracy"})
        raise ValueError(text)
    assert not leaks(cli("runs", "--json").stdout, cli("resume", text).stderr)
    assert store.get_run(recorder.id).tags[tags.MAIN_METRIC] == "val/accuracy"
    with Recorder.create(store, "x", None, {}) as recorder:
        write_atomically(recorder.files / "code/mine.py", text)
    assert Path(store.get_run(recorder.id).artifact_uri, "code/mine.py").read_text() == text


def test_a_credential_that_a_store_already_holds_is_not_shown(cli, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", TOKEN)
    store = open_store()
    store.client.create_run(store.experiment_id("x"), tags={"a": f"{TOKEN} {ADDRESS}"})
    (run,) = json.loads(cli("runs", "--json").stdout)
    assert run["tags"]["a"] == "${oc.env:MY_TOKEN} postgresql://db.example/x"


def test_a_waiting_trial_gets_its_credentials_back_from_the_command(workdir):
    plan = SweepPlan.of(space_of_command([*SMALL, f"notes='{ADDRESS}',plain"], None), None)
    record, choices = SweepRecord(workdir), {"notes": plan.space.axes["notes"].values[0]}
    record.save_plan(plan.space, [])
    record.save_trial(TrialRecord(0, choices))
    assert not leaks(plan.space.name(choices))
    assert plan.with_secrets(record.trials()[0].choices) == choices


@pytest.mark.slow
def test_no_byte_of_a_sweep_holds_a_credential(cli, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", TOKEN)
    notes = f"notes='${{oc.env:MY_TOKEN}} {ADDRESS}'"
    commands = [
        ["-m", *SMALL, "seed=0,1", "search.parallel=1", notes],
        ["compare", "last", "--html", "page.html"],
        ["runs", "--json"],
        ["runs", "--csv"],
    ]
    done = [cli(*command) for command in commands]
    assert [one.returncode for one in done] == [0] * 4
    assert list(Path().rglob("report.html"))
    assert not leaks(*(one.stdout + one.stderr for one in done))
