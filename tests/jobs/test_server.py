"""Runs that record on a tracking server which fails them."""

import os
import shutil
import signal
import socket
import uuid

import pytest

import orchestrator
from orchestrator.engine.stepper import Stepper
from orchestrator.errors import RunFailed, UserError
from orchestrator.store.tracking import mirror, recorder, tags
from orchestrator.store.tracking.connection import open_store
from orchestrator.store.tracking.recorder import Recorder
from tests.runs import SMALL, assert_same_run, curves, interrupted, run_ids, run_info
from tests.server import free_port

QUICK = [*SMALL, "checkpoint.every_steps=3", "trainer.log_every=2"]


def test_a_server_that_is_down_or_silent_at_the_start_is_an_error_without_credentials(cli, monkeypatch):
    monkeypatch.setattr("orchestrator.store.tracking.server._PROBE_TIMEOUT_S", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        for port in (free_port(), silent.getsockname()[1]):
            done = cli(*QUICK, f"tracking.uri=http://me:hunter2@127.0.0.1:{port}")
            assert done.returncode == 2
            assert f"http://127.0.0.1:{port} is not reachable" in done.stderr
            assert "hunter2" not in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(("fail", "recover"), [("kill", "start"), ("freeze", "thaw")])
def test_a_run_finishes_through_an_outage_and_the_next_command_delivers_it(
    workdir, server, monkeypatch, capsys, fail, recover
):
    overrides = [*QUICK, f"seed={len(fail)}"]
    reference = orchestrator.train(overrides)
    run = Stepper.run

    def fail_in_mid_run(self, load, *arguments):
        if load.block.step == 6:
            getattr(server, fail)()
        return run(self, load, *arguments)

    try:
        with monkeypatch.context() as patch:
            patch.setattr(Stepper, "run", fail_in_mid_run)
            patch.setattr(mirror, "SEND_EVERY_S", 0.05)
            patch.setattr(mirror, "LONGEST_SILENCE_S", 8)
            result = orchestrator.train([*overrides, f"tracking.uri={server.uri}"])
    finally:
        getattr(server, recover)()
    assert "The next command in this folder delivers it" in capsys.readouterr().err
    assert_same_run(result, reference, server.uri, "sqlite:///mlflow.db")
    assert open_store(server.uri).client.list_artifacts(result.id, "checkpoints")


@pytest.mark.slow
def test_records_are_delivered_when_the_server_comes_back_in_mid_run(workdir, server, monkeypatch, capsys):
    with Recorder.create(open_store(server.uri), "outage", None, {}) as writer:
        assert writer.flush()
        server.freeze()
        try:
            with monkeypatch.context() as patch:
                patch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "1")
                writer.log_metrics(1, {"loss": 1})
                assert not writer.flush()
        finally:
            server.thaw()
        writer.log_metrics(2, {"loss": 2})
    assert "MLflow is back" in capsys.readouterr().err
    assert curves(writer.id, server.uri) == {"loss": [(1, 1), (2, 2)]}


@pytest.mark.slow
def test_a_lost_machines_run_resumes_from_the_server_alone_and_holds_no_credential(
    project, server, cli, monkeypatch
):
    monkeypatch.setenv("SOME_API_TOKEN", secret := uuid.uuid4().hex)
    uri = server.uri.replace("//", "//me:hunter2@")
    overrides = [*QUICK, "model._target_=mine.Net", "notes=${oc.env:SOME_API_TOKEN}", f"tracking.uri={uri}"]
    stopped = interrupted(overrides, at_step=10, by=signal.SIGTERM)
    run_id = run_ids(uri)[0]
    reference = orchestrator.train([*overrides, "resume=never"])
    stored = [file for folder in (project, server.folder) for file in folder.rglob("*") if file.is_file()]
    assert not [
        file for file in stored if b"hunter2" in file.read_bytes() or secret.encode() in file.read_bytes()
    ]
    assert "hunter2" not in stopped.stderr

    for path in project.iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    open_store(uri).client.set_terminated(run_id, "RUNNING")  # as a power cut leaves it
    monkeypatch.setattr(recorder, "STALE_AFTER_S", 1)
    assert "--trust-code" in cli("resume", run_id, f"tracking.uri={uri}").stderr
    done = cli("resume", run_id, f"tracking.uri={uri}", "--trust-code")
    assert done.returncode == 0, done.stderr
    assert "from step 10" in done.stderr
    assert run_info(run_id, uri).tags["weights_sha256"] == reference.weights_sha256
    assert curves(run_id, uri) == curves(reference.id, uri)


@pytest.mark.slow
def test_another_machines_run_is_taken_over_only_by_resume_and_only_without_a_heartbeat(
    workdir, server, monkeypatch, stop_early, capsys
):
    monkeypatch.setattr(mirror, "HEARTBEAT_EVERY_S", 0.2)
    overrides = [*QUICK, "seed=77", f"tracking.uri={server.uri}"]
    run_id = stop_early(overrides, uri=server.uri)
    there = Recorder.reopen(open_store(server.uri), run_info(run_id, server.uri))
    assert there.flush()
    os.mkdir("here")
    monkeypatch.chdir("here")
    store = open_store(server.uri)
    assert not run_info(run_id, server.uri).is_stale
    with pytest.raises(UserError, match="is being trained on"):
        Recorder.reopen(store, run_info(run_id, server.uri))
    assert orchestrator.train(overrides).id != run_id
    assert "from another folder. To take it over" in capsys.readouterr().err

    with (
        Recorder.reopen(store, run_info(run_id, server.uri), is_known_dead=True),
        pytest.raises(RunFailed, match="taken over"),
        there,
    ):
        for step in range(100, 400):
            there.log_metrics(step, {})
            there.flush()
    assert run_info(run_id, server.uri).status == "FINISHED"
    store.client.set_terminated(run_id, "RUNNING")
    store.client.set_tag(run_id, tags.HEARTBEAT, "1000")
    assert run_info(run_id, server.uri).is_stale
