"""A real server behind a proxy that is slow, refuses and throttles."""

import base64
import collections
import json
import signal
import threading
import time
from pathlib import Path

import pytest

from orchestrator.files import write_atomically
from orchestrator.store.tracking import mirror
from orchestrator.store.tracking.artifacts import Artifacts, fetch
from orchestrator.store.tracking.connection import open_store
from orchestrator.store.tracking.recorder import Recorder
from orchestrator.store.tracking.store import Query
from tests.jobs.sweeps.processes import HELD, held_worker, start, trials_of_last_sweep

pytestmark = pytest.mark.slow


@pytest.fixture
def store(workdir, proxy, monkeypatch):
    monkeypatch.setattr(mirror, "SEND_EVERY_S", 0.1)
    return open_store(proxy.uri)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def on_server(store, recorder):
    return sorted(Artifacts(store, store.get_run(recorder.id).artifact_uri).names())


def save(recorder, step):
    recorder.log_metrics(step, {"loss": step})
    write_atomically(recorder.files / f"{step}.npz", "weights")
    write_atomically(recorder.files / "index.json", f"{step}.npz")
    (recorder.files / f"{step - 1}.npz").unlink(missing_ok=True)


def test_a_slow_upload_holds_up_no_metric_and_arrives_in_order(store, proxy, monkeypatch):
    held, release = threading.Event(), threading.Event()

    def hold(method, path):
        if path.endswith("1.npz") and method == "PUT":
            held.set()
            release.wait()
            time.sleep(3)  # longer than any other request may take

    with Recorder.create(store, "slow", None, {}) as recorder:
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "2")
        proxy.rule = hold
        save(recorder, 1)
        try:
            assert held.wait(60)
            save(recorder, 2)
            wait_until(lambda: store.get_run(recorder.id).metrics.get("loss") == 2)
            assert store.get_run(recorder.id).status == "RUNNING"
        finally:
            release.set()
    assert store.get_run(recorder.id).status == "FINISHED"
    present, logged = set(), set()
    for method, path, body, _ in proxy.passed:
        name = path.rpartition("/")[2]
        if name == "log-batch":
            logged |= {f"{metric['step']}.npz" for metric in json.loads(body).get("metrics", [])}
        elif method == "PUT":
            assert body.decode() in present if name == "index.json" else name in logged - present
            present.add(name)
        elif name == "update" and b"FINISHED" in body:
            assert present == {"1.npz", "2.npz", "index.json"}
    assert on_server(store, recorder) == ["2.npz", "index.json"]


@pytest.mark.parametrize("status", [403, 405, 500])
def test_a_run_finishes_though_deletes_are_refused(store, proxy, capsys, status):
    proxy.rule = lambda method, path: status if method == "DELETE" else None
    with Recorder.create(store, "refusing", None, {}) as recorder:
        for step in (1, 2, 3):
            save(recorder, step)
            assert recorder.flush()
    assert store.get_run(recorder.id).status == "FINISHED"
    assert on_server(store, recorder) == ["1.npz", "2.npz", "3.npz", "index.json"]
    assert capsys.readouterr().err.count("refuses to delete") == (status != 500)
    assert not list(store.pending_folder.iterdir())


@pytest.mark.parametrize("status", [429, 503])
def test_commands_work_when_every_other_request_is_throttled(store, proxy, cli, status):
    asked = collections.Counter()

    def throttle(method, path):
        asked[method, path] += 1
        return status if asked[method, path] % 2 else None

    proxy.rule = throttle
    with Recorder.create(open_store(proxy.uri), "throttled", f"throttled-{status}", {}) as recorder:
        recorder.set_tags({"passing": 1})
        assert recorder.flush()
        recorder.set_tags({"passing": None})
        save(recorder, 1)
    done = cli("runs", f"name={recorder.name}", "--json", f"tracking.uri={proxy.uri}")
    assert [run["metrics"] for run in json.loads(done.stdout)] == [{"loss": 1}]
    assert store.get_run(recorder.id).status == "FINISHED"
    (recorder.files / "1.npz").unlink()
    assert fetch(store, store.get_run(recorder.id), "1.npz").read_text() == "weights"


def test_a_run_whose_creation_arrived_but_seemed_to_fail_is_not_created_twice(store, proxy):
    proxy.forwards_refused = True
    proxy.rule = lambda method, path: 503 if path.endswith("/create") else None
    with Recorder.create(store, "created once", "created once", {}) as recorder:
        pass
    assert [run.id for run in store.search(Query(name="created once"))] == [recorder.id]


def test_a_password_with_a_slash_reaches_the_server_whole(workdir, proxy):
    with Recorder.create(open_store(proxy.uri.replace("//", "//me:a/b?c#d@e@")), "x", None, {}) as recorder:
        save(recorder, 1)
    sent = {headers["Authorization"] for *_, headers in proxy.passed}
    assert sent == {f"Basic {base64.b64encode(b'me:a/b?c#d@e').decode()}"}


def test_waiting_trials_outlast_an_outage_and_ctrl_c_ends_the_wait(workdir, proxy):
    def read_until_waiting(driver):
        assert any("Trials wait for it" in line for line in driver.stdout)

    def outage_in_trial(driver, rate):
        held_worker(driver)
        proxy.rule = lambda method, path: 503
        Path(f"hold-{rate}").unlink()
        read_until_waiting(driver)

    Path("hold-0.001").touch()
    Path("hold-0.002").touch()
    rates = "optimizer.learning_rate=0.001,0.002,0.003"
    command = ["-m", *HELD, rates, "search.parallel=1", f"tracking.uri={proxy.uri}"]
    for rate in ("0.001", "0.002"):
        with start(*command) as driver:
            try:
                outage_in_trial(driver, rate)
                if rate == "0.001":
                    driver.send_signal(signal.SIGINT)
                    driver.wait(120)
                proxy.rule = lambda method, path: None
                output, _ = driver.communicate(timeout=300)
            finally:
                driver.kill()
        assert driver.returncode == (130 if rate == "0.001" else 0), output
    parent, trials = trials_of_last_sweep(proxy.uri)
    assert [run.status for run in (parent, *trials)] == ["FINISHED"] * 4
