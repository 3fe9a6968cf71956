import os
import re
import shutil
import signal
import subprocess
import sys

import psutil
import pytest

from orchestrator.runtime.cluster.connection import connect

ONE_TASK = """
import sys
from orchestrator.runtime.cluster.connection import connect
with connect(cores=1) as ray:
    print(ray.get(ray.remote(lambda: 7).remote()), flush=True)
    sys.stdin.read()
"""
# Should Ray ever try to reach out, this test's own network has nothing to reach.
OWN_NETWORK = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def test_local_ray_listens_and_connects_on_loopback_only(tmp_path):
    trace = tmp_path / "trace"
    calls = "trace=bind,connect,sendto,sendmmsg,sendmsg"
    strace = ["strace", "-f", "--seccomp-bpf", "-o", str(trace), "-e", calls]
    if not shutil.which("unshare") or subprocess.run([*OWN_NETWORK, *strace, "true"], check=False).returncode:
        pytest.skip("needs strace, ip and the right to make a network namespace")
    home = tmp_path / "home"
    home.mkdir()
    command = [*OWN_NETWORK, *strace, sys.executable, "-c", ONE_TASK]
    done = subprocess.run(
        command, input="", capture_output=True, text=True, env={**os.environ, "HOME": str(home)}
    )
    assert (done.stdout, done.stderr) == ("7\n", "")
    addresses = set(re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', trace.read_text()))
    assert addresses
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert not list(home.iterdir())


@pytest.mark.slow
def test_no_process_outlives_a_killed_driver():
    with subprocess.Popen(
        [sys.executable, "-c", ONE_TASK], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as driver:
        driver.stdout.readline()
        started = psutil.Process(driver.pid).children(recursive=True)
        driver.kill()
    assert len(started) >= 3
    _, left = psutil.wait_procs(started, timeout=5)
    assert [process for process in left if process.status() != psutil.STATUS_ZOMBIE] == []


def test_connect_nests_finds_the_users_modules_and_leaves_nothing(workdir, monkeypatch):
    (workdir / "users_module.py").write_text("ANSWER = 42")
    # Ray's own variable must not turn a private Ray into somebody's cluster.
    monkeypatch.setenv("RAY_ADDRESS", "auto")
    handler, others = signal.getsignal(signal.SIGTERM), set(psutil.Process().children(recursive=True))
    with connect(cores=1) as ray:
        with connect():
            pass
        assert ray.get(ray.remote(lambda: __import__("users_module").ANSWER).remote()) == 42
        assert signal.getsignal(signal.SIGTERM) == handler
    assert not ray.is_initialized()
    assert set(psutil.Process().children(recursive=True)) <= others
    assert "RAY_AUTH_TOKEN" not in os.environ
