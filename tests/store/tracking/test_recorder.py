import math
import shutil
import subprocess
import sys

import pytest

from orchestrator.errors import UserError
from orchestrator.files import write_atomically
from orchestrator.store.tracking import tags
from orchestrator.store.tracking.artifacts import fetch
from orchestrator.store.tracking.connection import open_store
from orchestrator.store.tracking.lookup import find_run, find_trained_run
from orchestrator.store.tracking.recorder import Recorder
from orchestrator.store.tracking.run_folder import RunFolder


@pytest.fixture
def store(workdir):
    return open_store()


def curve(store, run_id, key="loss"):
    return sorted((point.step, point.value) for point in store.client.get_metric_history(run_id, key))


def test_a_step_logged_again_after_a_restart_is_delivered_once(store):
    with pytest.raises(KeyboardInterrupt), Recorder.create(store, "x", None, {}) as recorder:
        recorder.log_metrics(1, {"loss": 1.0})
        recorder.log_metrics(2, {"loss": 0.5})
        raise KeyboardInterrupt
    assert store.get_run(recorder.id).status == "KILLED"
    with Recorder.reopen(store, store.get_run(recorder.id)) as again:
        again.log_metrics(2, {"loss": 0.5})
        again.log_metrics(3, {"loss": 0.25})
    assert curve(store, recorder.id) == [(1, 1.0), (2, 0.5), (3, 0.25)]
    assert store.get_run(recorder.id).status == "FINISHED"


def test_a_send_that_arrived_but_seemed_to_fail_is_not_repeated(store, monkeypatch):
    log_batch = store.client.log_batch

    def arrives_then_fails(*arguments, **options):
        log_batch(*arguments, **options)
        raise ConnectionError

    with Recorder.create(store, "x", None, {}) as recorder, monkeypatch.context() as patch:
        patch.setattr(store.client, "log_batch", arrives_then_fails)
        for step in range(2000):
            recorder.log_metrics(step, {"loss": step})
        assert not recorder.flush()
    assert curve(store, recorder.id) == [(step, step) for step in range(2000)]


def test_the_next_command_marks_a_dead_run_and_delivers_its_journal(store):
    script = """
import os
from orchestrator.store.tracking.connection import open_store
from orchestrator.store.tracking.recorder import Recorder
recorder = Recorder.create(open_store(), "x", "doomed", {})
recorder.flush()
recorder.log_metrics(7, {"loss": 0.5})
os._exit(9)
"""
    subprocess.run([sys.executable, "-c", script], check=False)
    run = find_run(store, "doomed")
    assert run.status == "RUNNING"
    with RunFolder(store, run.id).journal.open("a") as journal:
        journal.write('{"time": 1, "step": 8, "metr')
    open_store()
    assert store.get_run(run.id).status == "KILLED"
    assert curve(store, run.id) == [(7, 0.5)]


def test_a_live_run_is_left_alone_and_has_one_writer(store):
    with Recorder.create(store, "x", None, {}) as recorder:
        open_store()
        assert store.get_run(recorder.id).status == "RUNNING"
        with pytest.raises(UserError, match=r"x-1 is being trained by process \d+"):
            Recorder.reopen(store, store.get_run(recorder.id))


def test_odd_names_and_long_values_arrive_and_never_merge(store):
    names = [
        "recall@1",
        "recall#1",
        "recall_1",
        "손실 (평균)",
        "a//b",
        "a/b",
        "../up",
        "",
        "x" * 300,
        "x" * 301,
    ]
    with Recorder.create(store, "x", "이름 'q' " * 99, {}) as recorder:
        recorder.log_metrics(1, {name: index for index, name in enumerate(names)} | {"nan": math.nan})
        recorder.log_params(dict.fromkeys(names, "v" * 9000) | {f"p{index}": index for index in range(150)})
    run = store.get_run(recorder.id)
    assert math.isnan(run.metrics.pop("nan"))
    assert sorted(run.metrics.values()) == list(range(len(names)))
    assert len(run.params) == len(names) + 150
    assert find_run(store, run.name).id == run.id


def test_a_deleted_experiments_name_does_not_stop_a_run(store, capsys):
    store.client.delete_experiment(store.experiment_id("x"))
    with Recorder.create(store, "x", None, {}) as recorder:
        pass
    assert store.client.get_experiment(store.get_run(recorder.id).experiment_id).name == "x-2"
    assert "deleted" in capsys.readouterr().err


def test_files_become_artifacts_without_a_second_copy(store):
    with Recorder.create(store, "x", None, {}) as recorder:
        write_atomically(recorder.files / "a/old.txt", "old")
        recorder.flush()
        write_atomically(recorder.files / "a/new.txt", "new")
        (recorder.files / "a/old.txt").unlink()
    assert [entry.path for entry in store.client.list_artifacts(recorder.id, "a")] == ["a/new.txt"]
    assert (recorder.files / "a/new.txt").stat().st_nlink == 2


@pytest.mark.parametrize("new_name", ["새 폴더", "100%25 #1"])
@pytest.mark.parametrize("relocate", [shutil.move, shutil.copytree])
def test_a_moved_or_copied_store_follows_its_folder(tmp_path, monkeypatch, relocate, new_name):
    old, new = tmp_path / "old", tmp_path / new_name
    old.mkdir()
    monkeypatch.chdir(old)
    with Recorder.create(open_store(), "x", None, {}) as recorder:
        write_atomically(recorder.files / "first.txt", "1")
    relocate(old, new)
    before = sorted(old.rglob("*"))
    monkeypatch.chdir(new)
    store = open_store()
    with Recorder.reopen(store, find_run(store, "last")) as again:
        write_atomically(again.files / "second.txt", "2")
    with Recorder.create(store, "x", None, {}) as other:
        write_atomically(other.files / "third.txt", "3")
    shutil.rmtree(new / ".orchestrator/runs")
    assert fetch(store, store.get_run(recorder.id), "first.txt").is_relative_to(new)
    assert [entry.path for entry in store.client.list_artifacts(other.id)] == ["third.txt"]
    assert sorted(old.rglob("*")) == before


def test_runs_are_found_by_id_prefix_name_last_and_best(store):
    def add(name, score, **more):
        scored = {tags.BEST_SCORE: score, tags.MAIN_METRIC: "val/loss", tags.DIRECTION: "minimize"}
        with Recorder.create(store, "x", name, scored | more) as recorder:
            return recorder.id

    good = add("good", 0.1)
    add("nan", 0.0, **{tags.DIVERGED: 3})
    sweep = add("sweep", None, **{tags.SWEEP: "1"})
    trial = add("trial", 0.5, **{tags.PARENT: sweep})
    assert {find_run(store, reference).id for reference in (good, good[:10], "good", "best")} == {good}
    assert find_run(store, "last").id == sweep
    assert find_trained_run(store, "last").id == trial
    with pytest.raises(UserError, match="Did you mean good"):
        find_run(store, "god")
    with pytest.raises(UserError, match="There is no run"):
        find_run(store, "' OR name LIKE '%")
