import json
import os
import socket

import pytest

from orchestrator.analysis import doctor
from orchestrator.runtime.devices.probe import Probe


@pytest.mark.slow
def test_doctor_finds_a_working_machine_well_and_leaves_no_files(cli, workdir, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    checks = {check["topic"]: check for check in json.loads(cli("doctor", "--json").stdout)["checks"]}
    assert {checks[topic]["status"] for topic in ("cpu", "memory", "product", "tracking", "ray")} == {"ok"}
    assert "GFLOP/s" in checks["product"]["message"]
    assert not list(workdir.iterdir())


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
def test_doctor_reports_a_crashing_tensorflow_a_dead_server_and_a_dead_cluster(cli, workdir, monkeypatch):
    (workdir / "tensorflow.py").write_text(
        "import os, resource, signal\nresource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
        "os.kill(os.getpid(), signal.SIGILL)"
    )
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unanswered.getsockname()[1]}"
        done = cli("doctor", f"tracking.uri=http://{address}", f"ray.address={address}")
    assert done.returncode == 1
    for words in ("SIGILL while importing TensorFlow", "AVX", "is not reachable", "No Ray cluster answers"):
        assert words in done.stdout


@pytest.mark.parametrize(
    "outcome", [{"error": 0.3, "gflops": 1}, {"error": float("nan"), "gflops": 1}, {"failure": "x"}]
)
def test_a_wrong_or_failed_product_is_a_problem(outcome):
    probe = Probe("2.22", gpus=["A100"], products=[{"device": "GPU 0", **outcome}])
    problems = [check.topic for check in doctor.check_tensorflow(probe) if check.status == "problem"]
    assert problems == ["product"]
