"""Serve the MLflow UI for a store, on loopback only."""

import contextlib
import http.client
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

import psutil

from orchestrator.errors import RunFailed, UserError
from orchestrator.redaction import redact
from orchestrator.store.tracking.store import RunInfo, Store

HOST = "127.0.0.1"
USUAL_PORT = 5000
_START_WITHIN_S = 180
_SERVER_SETTINGS = {
    # Left alone, the server reports its use and fetches a catalogue of language models.
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    # Training uses neither, and the job runner is several more processes.
    "MLFLOW_ENABLE_AI_GATEWAY": "false",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    # The user's own modules in the working folder must not shadow the server's.
    "PYTHONSAFEPATH": "1",
}


def page_address(server: str, run: RunInfo | None, whole_experiment: bool) -> str:
    page = ""
    if run is not None:
        page = f"/{run.experiment_id}/runs"
        if not whole_experiment:
            page += f"/{run.id}"
    # Without the last part, the side bar is the one for language-model applications.
    return f"{server.rstrip('/')}/#/experiments{page}?workflowType=machine_learning"


@contextlib.contextmanager
def running_server(store: Store, port: int | None) -> Iterator[tuple[str, subprocess.Popen[bytes]]]:
    """Start the server, and yield its address and its process once it answers."""
    port = _free_port(port)
    options = ["--host", HOST, "--port", str(port), "--workers", "1"]
    command = [sys.executable, "-P", "-m", "mlflow", "server", *options]
    # The address may hold a password, which a command line would show to every user of the machine.
    environment = os.environ | _SERVER_SETTINGS | {"MLFLOW_BACKEND_STORE_URI": store.uri}
    with tempfile.TemporaryFile() as log:
        server = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + _START_WITHIN_S
            while not _answers(port):
                if server.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    said = redact(log.read().decode(errors="replace"))[-2000:].strip()
                    raise RunFailed(f"The MLflow server did not start. It said:\n{said}")
                time.sleep(0.1)
            yield f"http://{HOST}:{port}", server
        finally:
            _stop(server)


def _free_port(wanted: int | None) -> int:
    if wanted is not None and not 0 < wanted < 65536:
        raise UserError(f"--port {wanted} is not possible: it must be between 1 and 65535.")
    candidates = [*range(USUAL_PORT, USUAL_PORT + 20), 0]
    if wanted:
        candidates = [wanted]
    for port in candidates:
        with contextlib.suppress(OSError), socket.create_server((HOST, port)) as probe:
            return int(probe.getsockname()[1])
    raise UserError(
        f"Port {wanted} is in use or not allowed.\nChoose another, or leave out --port for a free one."
    )


def _answers(port: int) -> bool:
    # Not urllib, which would go through a proxy from the environment.
    with contextlib.closing(http.client.HTTPConnection(HOST, port, timeout=2)) as connection:
        try:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        except (OSError, http.client.HTTPException):
            return False


def _stop(server: subprocess.Popen[bytes]) -> None:
    """Stop MLflow's command, and the web server that it has started as a child."""
    family: list[psutil.Process] = []
    if server.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            family = psutil.Process(server.pid).children(recursive=True)
    server.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        server.wait(5)
    for process in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    server.kill()
    server.wait()
