import pytest

from orchestrator.config.schema import Config
from orchestrator.store.tracking import tags
from orchestrator.store.tracking.connection import open_store
from orchestrator.store.tracking.labels import follow_labels
from orchestrator.store.tracking.recorder import Recorder

KINDS = {
    "run": ({}, {}),
    "script": ({}, {"script.path": "train.py"}),
    "folds": ({}, {"data.folds": 3, "data.fold": None}),
    "sweep": ({tags.SWEEP: "0"}, {}),
}


def finished(run_tags, params):
    store = open_store()
    description = {tags.DESCRIPTION: "    first\n    notes\n\nHow to use it:\n\n    a command"}
    with Recorder.create(store, "birds", None, run_tags | description) as recorder:
        recorder.log_params(params)
    return store, recorder.id


@pytest.mark.parametrize("kind", KINDS)
def test_resume_gives_a_finished_run_its_labels(cli, monkeypatch, kind):
    monkeypatch.setenv("PYTHONHASHSEED", "0")
    store, run_id = finished(*KINDS[kind])
    done = cli("resume", run_id, "notes=good, but slow", "run_name=best so far")
    assert done.returncode == 0, done.stderr
    run = store.get_run(run_id)
    assert (run.name, run.status) == ("best so far", "FINISHED")
    assert run.tags[tags.DESCRIPTION] == "Notes:\n\n    good, but slow\n\nHow to use it:\n\n    a command"
    assert cli("resume", run_id, "notes=null").returncode == 0
    assert store.get_run(run_id).tags[tags.DESCRIPTION] == "How to use it:\n\n    a command"


@pytest.mark.parametrize("label", ["name=fish", "run_name=null"])
def test_a_label_that_cannot_be_applied_is_refused_with_the_others(cli, label):
    store, run_id = finished({}, {})
    assert cli("resume", run_id, "notes=second", label).returncode == 2
    assert "second" not in store.get_run(run_id).tags[tags.DESCRIPTION]


def test_a_parent_takes_the_labels_of_the_command_that_continues_it(workdir):
    store, run_id = finished({}, {})
    run = follow_labels(store, store.get_run(run_id), Config(run_name="again", notes="second"))
    assert run.name == "again"
    assert "    second\n" in run.tags[tags.DESCRIPTION]
