"""Crashes at awkward moments, rivals, full disks and moved folders."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import orchestrator
from orchestrator.store.checkpoints import file as checkpoint_file
from tests.runs import SMALL, assert_same_run, curves, run_ids, run_info

QUICK = [*SMALL, "model.hidden=[8]", "checkpoint.every_steps=3", "trainer.log_every=2"]
COMMAND = [sys.executable, "-m", "orchestrator"]

# The real command, which does `action` just before the n-th call of a function.
INTERCEPTED = """
import os, pkgutil, signal, sys, time
from orchestrator.runtime.devices.quiet import import_tensorflow
owner, name, calls, action = (sys.argv.pop(1) for _ in range(4))
# With TensorFlow imported, a new store is created in this process.
if "training" in owner or ".run." in owner or "alembic" in owner:
    import_tensorflow()
owner, calls = pkgutil.resolve_name(owner), int(calls)
original = getattr(owner, name)

def intercepted(*arguments, **options):
    global calls
    calls -= 1
    if calls == 0:
        exec(action)
    return original(*arguments, **options)

setattr(owner, name, intercepted)
from orchestrator.cli.main import main
main()
"""


def intercepted(owner, name, calls, action):
    command = [sys.executable, "-c", INTERCEPTED, owner, name, str(calls), action, *QUICK]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, encoding="utf-8")


def wait_for(path, process):
    while not path.exists():
        assert process.poll() is None, process.communicate()[1]
        time.sleep(0.02)


@pytest.mark.slow
def test_kills_in_every_phase_end_in_one_uninterrupted_run(workdir):
    moments = [
        ("alembic.runtime.migration:HeadMaintainer", "update_to_step", 5),  # creating the store
        (
            "orchestrator.store.tracking.run_folder:RunFolder",
            "acquire",
            1,
        ),  # MLflow has the run, and we have no folder
        ("orchestrator.store.checkpoints.file", "_digest", 2),  # half a checkpoint
        ("orchestrator.engine.evaluation:Scorer", "gathered", 1),
        ("orchestrator.store.tracking.recorder:Recorder", "end", 1),
    ]
    for moment in moments:
        process = intercepted(*moment, "os.kill(os.getpid(), signal.SIGKILL)")
        errors = process.communicate()[1]
        assert process.returncode == -signal.SIGKILL, errors
    result = orchestrator.train(QUICK)
    assert run_ids() == [result.id]
    assert not list(workdir.rglob("*.unfinished*"))
    assert_same_run(result, orchestrator.train(QUICK))


@pytest.mark.slow
def test_a_rival_is_told_who_holds_the_run_and_a_signal_does_not_wait_for_a_compilation(workdir, cli):
    process = intercepted(
        "orchestrator.engine.stepper:Stepper", "_call", 1, "open('compiling', 'w'); time.sleep(9999)"
    )
    try:
        wait_for(workdir / "compiling", process)
        rival = cli(*QUICK)
        assert rival.returncode == 2
        assert f"process {process.pid}" in rival.stderr
        process.terminate()
        assert "To continue" in process.communicate(timeout=120)[1]
    finally:
        process.kill()
    assert (process.returncode, run_info(*run_ids()).status) == (143, "KILLED")


@pytest.mark.slow
def test_a_second_ctrl_c_leaves_at_once(workdir):
    process = intercepted(
        "orchestrator.engine.stepper:Stepper", "run", 6, "open('stuck', 'w'); time.sleep(9999)"
    )
    try:
        wait_for(workdir / "stuck", process)
        process.send_signal(signal.SIGINT)
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(timeout=3)  # it wants to finish the step and save
        process.send_signal(signal.SIGINT)
        assert process.wait(timeout=120) == 130
    finally:
        process.kill()
        process.communicate()


@pytest.mark.slow
def test_eight_first_runs_at_once_all_finish_and_lose_nothing(workdir):
    processes = [
        subprocess.Popen(
            [*COMMAND, *QUICK, f"seed={seed}", "device.threads=1"],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        for seed in range(8)
    ]
    outputs = [process.communicate()[0].decode() for process in processes]
    assert [process.returncode for process in processes] == [0] * 8, outputs
    runs = [run_info(run_id) for run_id in run_ids()]
    assert sorted((run.name, run.status) for run in runs) == [
        (f"digits-{n}", "FINISHED") for n in range(1, 9)
    ]
    assert all([step for step, _ in curves(run.id)["train/loss"]] == list(range(2, 17, 2)) for run in runs)


def test_a_save_that_finds_the_disk_full_fails_clearly_and_the_run_continues_later(workdir, cli, monkeypatch):
    digest, calls = checkpoint_file._digest, []

    def full_at_the_third(file):
        calls.append(file)
        if len(calls) >= 3:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return digest(file)

    with monkeypatch.context() as patch:
        patch.setattr(checkpoint_file, "_digest", full_at_the_third)
        done = cli(*QUICK)
    assert done.returncode == 1
    assert "the disk is full" in done.stderr
    assert not list(workdir.rglob("*.unfinished"))
    resumed = orchestrator.train(QUICK)
    assert run_info(resumed.id).tags["resumed_at_steps"] == "[6]"
    assert_same_run(resumed, orchestrator.train(QUICK))


@pytest.mark.slow
def test_a_really_full_disk(workdir):
    own_mounts = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*own_mounts, "true"], check=False).returncode:
        pytest.skip("this user cannot mount a small file system")
    overrides = [*QUICK, "model.hidden=[1024]", "checkpoint.every_steps=1", "checkpoint.keep=99"]
    script = """
        mkdir small && mount -t tmpfs -o size=8m tmpfs small && cd small || exit 99
        "$@" 2>../first.txt; echo "exit $?" >>../first.txt
        mount -t tmpfs -o remount,size=100m tmpfs "$PWD" && "$@" 2>../second.txt && cp -r . ../copy
    """
    subprocess.run([*own_mounts, "sh", "-c", script, "sh", *COMMAND, *overrides], check=True)
    first = (workdir / "first.txt").read_text()
    assert all(part in first for part in ("the disk is full", "exit 1")), first
    assert "Traceback" not in first
    assert "Continuing digits-1 from step" in (workdir / "second.txt").read_text()
    uri = "sqlite:///copy/mlflow.db"
    (run_id,) = run_ids(uri)
    reference = orchestrator.train(overrides)
    assert (run_info(run_id, uri).tags["weights_sha256"], curves(run_id, uri)) == (
        reference.weights_sha256,
        curves(reference.id),
    )


@pytest.mark.slow
def test_a_moved_project_resumes_and_predicts_and_changed_data_is_refused(
    workdir, cli, monkeypatch, stop_early
):
    old, new = workdir / "old", workdir / "새 곳"
    old.mkdir()
    monkeypatch.chdir(old)
    rng = np.random.default_rng(0)
    rows = "size,kind\n" + "".join(f"{size:.3f},{'ab'[int(size > 0)]}\n" for size in rng.normal(size=300))
    (old / "rows.csv").write_text(rows)
    overrides = [
        "+experiment=table",
        "data.path=rows.csv",
        "data.target=kind",
        "trainer.epochs=2",
        "checkpoint.every_steps=3",
    ]
    run_id = stop_early(overrides)
    monkeypatch.chdir(workdir)
    old.rename(new)
    monkeypatch.chdir(new)
    (new / "rows.csv").write_text(f"{rows}1.0,b\n")
    refused = cli("resume", "last")
    assert (refused.returncode, "The data has changed" in refused.stderr) == (2, True)
    (new / "renamed.csv").write_text(rows)
    assert cli("resume", "last", "data.path=renamed.csv").returncode == 0
    assert "prediction" in cli("predict", "last", "renamed.csv").stdout
    assert not old.exists()
    assert (
        run_info(run_id).tags["weights_sha256"]
        == orchestrator.train([*overrides, "data.path=renamed.csv"]).weights_sha256
    )
