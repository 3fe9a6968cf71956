"""A store on a drive, where links fail, every lock is granted, and the last writes may never arrive."""

import errno
import fcntl
import os
import shutil
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from orchestrator import mounts
from orchestrator.errors import UserError
from orchestrator.files import write_atomically, write_versioned
from orchestrator.store.tracking import presence
from orchestrator.store.tracking.connection import open_store
from orchestrator.store.tracking.recorder import Recorder
from orchestrator.store.tracking.run_folder import RunBusy, RunFolder
from orchestrator.store.tracking.store import Query
from tests.runs import curve


@pytest.fixture
def move(tmp_path, monkeypatch):
    """Work on a drive. Calling this mounts a copy of it on a new machine, and returns that folder."""
    drives = tmp_path / "drives"
    flock = fcntl.flock

    def grant_on_drive(file, operation):
        descriptor = file if isinstance(file, int) else file.fileno()
        if not os.readlink(f"/proc/self/fd/{descriptor}").startswith(str(drives)):
            flock(file, operation)

    def no_link(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    def mount():
        host = f"machine-{len(list(drives.iterdir()))}"
        shutil.copytree(Path.cwd(), drives / host, copy_function=shutil.copyfile)
        monkeypatch.setattr(socket, "gethostname", lambda: host)
        monkeypatch.chdir(drives / host)
        return drives / host

    monkeypatch.setattr(fcntl, "flock", grant_on_drive)
    monkeypatch.setattr(os, "link", no_link)
    monkeypatch.setattr(mounts, "machine_folder", lambda: tmp_path / socket.gethostname())
    (drives / "first").mkdir(parents=True)
    monkeypatch.chdir(drives / "first")
    return mount


def finished_run(store):
    with Recorder.create(store, "digits", None, {"kind": "small"}) as recorder:
        recorder.log_params({"rate": 0.5})
        recorder.log_metrics(1, {"loss": 2.0})
        recorder.log_metrics(2, {"loss": 1.0})
        write_atomically(recorder.files / "weights.npz", b"weights")
    return recorder.id


def make_stale(database, earlier):
    database.write_bytes(earlier)


def tear(database, _earlier):
    content = database.read_bytes()
    database.write_bytes(content[:8192] + bytes(len(content) - 8192))


def lose(database, _earlier):
    database.unlink()


@pytest.mark.parametrize("damage", [make_stale, tear, lose])
def test_runs_come_back_whole_from_their_journals(move, damage):
    store = open_store()
    first = finished_run(store)
    earlier = store.database.read_bytes()
    second = finished_run(store)
    folder = move()
    damage(folder / "mlflow.db", earlier)

    store = open_store()
    for run_id, name in [(first, "digits-1"), (second, "digits-2")]:
        run = store.get_run(run_id)
        assert (run.name, run.status, run.params, run.tags["kind"]) == (
            name,
            "FINISHED",
            {"rate": "0.5"},
            "small",
        )
        assert curve(run_id, "loss") == [(1, 2.0), (2, 1.0)]
        assert Path(run.artifact_uri).is_relative_to(folder)
        assert Path(run.artifact_uri, "weights.npz").read_bytes() == b"weights"
    assert store.get_run(finished_run(store)).name == "digits-3"


def test_edits_and_deletions_outlive_a_move_and_a_later_tear(move):
    store = open_store()
    kept = finished_run(store)
    store.client.set_tag(kept, "kind", "edited")
    store.client.delete_run(finished_run(store))
    move()
    open_store()
    tear(move() / "mlflow.db", None)
    assert [(run.id, run.tags["kind"]) for run in open_store().search(Query())] == [(kept, "edited")]


def test_a_run_whose_last_file_never_arrived_is_unfinished(move, capsys):
    store = open_store()
    half_lost = finished_run(store)
    lost = finished_run(store)
    folder = move()
    for file in folder.rglob("weights.npz"):
        if lost in file.parts or "files" in file.parts:
            file.unlink()

    store = open_store()
    assert store.get_run(half_lost).status == "FINISHED"
    assert (RunFolder(store, half_lost).files / "weights.npz").read_bytes() == b"weights"
    assert store.get_run(lost).status == "KILLED"
    assert "weights.npz did not reach the drive" in capsys.readouterr().err


def test_a_machine_that_comes_back_finds_the_runs_of_one_whose_database_never_arrived(move, monkeypatch):
    store = open_store()
    finished_run(store)
    earlier = store.database.read_bytes()
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(socket, "gethostname", lambda: "another")
        theirs = finished_run(open_store())
    make_stale(store.database, earlier)

    assert open_store().get_run(theirs).status == "FINISHED"


def test_seals_and_receipts_of_a_later_release_are_refused(move):
    store = open_store()
    finished_run(store)
    assert store.client.get_experiment("0").tags["orchestrator.drive_format"] == "1"
    store.client.set_experiment_tag("0", "orchestrator.drive_format", "2")
    for _ in ("on this machine", "on the next"):
        with pytest.raises(UserError, match="has format version 2"):
            open_store()
        move()


def test_a_run_has_one_writer_though_the_drive_grants_every_lock(move):
    store = open_store()
    with Recorder.create(store, "digits", None, {}) as recorder, pytest.raises(RunBusy):
        Recorder.reopen(open_store(), store.get_run(recorder.id))


def test_writers_take_turns_at_the_database(move):
    store = open_store()
    with ThreadPoolExecutor(4) as pool:
        run_ids = list(pool.map(finished_run, [store] * 4))
    move()
    assert [curve(run_id, "loss") for run_id in run_ids] == [[(1, 2.0), (2, 1.0)]] * 4
    assert not list(Path().glob("*.damaged-*"))


def test_a_store_that_another_machine_trains_in_is_refused(move):
    store = open_store()
    RunFolder(store, finished_run(store)).mark_pending()
    is_over = threading.Event()

    def beat():
        heartbeat = {"host": "elsewhere", "time": time.time()}
        write_versioned(presence.heartbeat_file(store.pending_folder), presence.FORMAT, heartbeat)

    def keep_beating():
        while not is_over.wait(0.05):
            beat()

    beat()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(keep_beating)
        try:
            with pytest.raises(UserError, match="elsewhere is training in"):
                open_store()
        finally:
            is_over.set()


def test_the_ui_is_refused_without_locks(move, capsys):
    from orchestrator.cli.main import dispatch

    finished_run(open_store())
    assert dispatch(["ui", "--no-browser"]) == 2
    assert "needs file locks" in capsys.readouterr().err
