import gc
import io
import json

import numpy as np
import pytest

from orchestrator.config.compose import compose
from orchestrator.data.cache import cache
from orchestrator.data.prepare import prepare
from orchestrator.store.checkpoints.file import Checkpoint
from orchestrator.store.checkpoints.folder import Checkpoints, load_choice
from orchestrator.store.tracking import tags
from orchestrator.store.tracking.artifacts import Artifacts, fetch
from orchestrator.store.tracking.recorder import Recorder


@pytest.fixture
def record(store):
    """A run with checkpoints at steps 1 to 4, of which 2 is the best. Without a status it stays live."""

    def run(status, run_tags=None):
        recorder = Recorder.create(store, "digits", None, run_tags or {})
        checkpoints = Checkpoints(recorder.files, keep=4)
        for step in range(1, 5):
            progress = {"best_step": min(step, 2)}
            checkpoints.save(Checkpoint(step, {"model/m": [np.full(1000, step)]}, {}, progress))
        checkpoints.wait()
        checkpoints.close()
        recorder.flush()
        if status:
            recorder.end(status)
        return recorder

    return run


def steps(store, recorder):
    """Of the checkpoints that the run has, which must be the same in its folder and in MLflow."""
    folders = recorder.files, Artifacts(store, store.get_run(recorder.id).artifact_uri).folder
    ours, mlflows = (sorted(int(path.stem[5:]) for path in one.glob("checkpoints/*.npz")) for one in folders)
    for folder in folders:
        index = json.loads((folder / "checkpoints/index.json").read_bytes())
        assert [entry["step"] for entry in index["kept"]] == ours == mlflows
    return ours


def test_an_ended_run_keeps_its_best_and_last_checkpoints_and_others_keep_all(cli, store, record):
    finished, killed, failed, live = (record(status) for status in ("FINISHED", "KILLED", "FAILED", None))
    size = (finished.files / "checkpoints/step-000000001.npz").stat().st_size

    report = json.loads(cli("clean", "--yes", "--json").stdout)

    assert report["freed_bytes"] == report["spare_bytes"] == 2 * size
    assert steps(store, finished) == [2, 4]
    assert steps(store, killed) == steps(store, failed) == steps(store, live) == [1, 2, 3, 4]
    run = store.get_run(finished.id)
    assert run.status == "FINISHED"
    assert load_choice(lambda name: fetch(store, run, name), "best").step == 2
    assert "nothing to free" in cli("clean").stdout
    live.end("KILLED")


@pytest.mark.parametrize(("answer", "left"), [("y\n", [2, 4]), ("\n", [1, 2, 3, 4]), ("", [1, 2, 3, 4])])
def test_nothing_goes_without_a_yes(cli, store, record, monkeypatch, answer, left):
    finished = record("FINISHED")
    assert json.loads(cli("clean", "--json").stdout)["freed_bytes"] == 0
    monkeypatch.setattr("sys.stdin", io.StringIO(answer))

    result = cli("clean")

    assert "older ones of ended runs" in result.stdout
    assert steps(store, finished) == left


def test_a_run_that_is_resumed_while_the_question_waits_is_left_alone(cli, store, record, monkeypatch):
    finished, reopened = record("FINISHED"), []

    class ResumesThenAgrees(io.StringIO):
        def readline(self):
            reopened.append(Recorder.reopen(store, store.get_run(finished.id)))
            return "y\n"

    monkeypatch.setattr("sys.stdin", ResumesThenAgrees())

    assert "Freed 0 B" in cli("clean").stdout
    assert steps(store, finished) == [1, 2, 3, 4]
    reopened[0].end("KILLED")


def test_the_checkpoint_that_an_unfinished_fork_starts_from_stays(cli, store, record):
    parent = record("FINISHED")
    record("KILLED", {tags.FORKED_FROM: parent.id, tags.FORKED_AT: 3})

    cli("clean", "--yes")

    assert steps(store, parent) == [2, 3, 4]


def test_older_checkpoints_stay_when_the_last_is_damaged(cli, store, record):
    finished = record("FINISHED")
    with (finished.files / "checkpoints/step-000000004.npz").open("r+b") as file:
        file.truncate(100)

    cli("clean", "--yes")

    assert steps(store, finished) == [1, 2, 3, 4]


def test_prepared_data_goes_unless_it_is_in_use_or_an_unfinished_run_needs_it(cli, record, workdir):
    def prepared(name):
        rows = "".join(f"{row},{name}{row % 2}\n" for row in range(40))
        (workdir / f"{name}.csv").write_text(f"x,y\n{rows}", encoding="utf-8")
        overrides = [
            "+experiment=table",
            f"data.path={name}.csv",
            "data.target=y",
            "data.cache_dir=elsewhere",
        ]
        return prepare(compose(overrides).data)

    in_use = prepared("used")
    record("KILLED", {tags.DATA_FINGERPRINT: (needed := prepared("needed").fingerprint)})
    record("FINISHED", {tags.DATA_FINGERPRINT: prepared("spare").fingerprint})
    (workdir / "elsewhere/mine.txt").write_text("the user's own file", encoding="utf-8")
    gc.collect()

    assert cli("clean", "--yes", "data.cache_dir=elsewhere").returncode == 0

    assert {entry.fingerprint for entry in cache.entries("elsewhere")} == {in_use.fingerprint, needed}
    assert (workdir / "elsewhere/mine.txt").exists()


def test_an_empty_folder_has_nothing_to_free_and_stays_empty(cli, workdir):
    assert cli("clean", "--yes").stdout == "There is nothing to free.\n"
    assert list(workdir.iterdir()) == []
