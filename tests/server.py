"""A real `mlflow server` on loopback, which a test can stop, freeze and start again, and a proxy to it."""

import contextlib
import http.client
import http.server
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import urllib.request


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class MlflowServer:
    def __init__(self, folder):
        self.folder, self.port = folder, free_port()
        self.uri = f"http://127.0.0.1:{self.port}"
        self._process = None

    def start(self):
        command = [
            sys.executable,
            "-m",
            "mlflow",
            "server",
            "--host",
            "127.0.0.1",
            "--port",
            str(self.port),
            "--workers",
            "1",
        ]
        offline = {"MLFLOW_MODEL_CATALOG_URI": "", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
        with (self.folder / "server.log").open("ab") as log:
            self._process = subprocess.Popen(
                command,
                cwd=self.folder,
                env=os.environ | offline,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        deadline = time.monotonic() + 240
        while time.monotonic() < deadline and self._process.poll() is None:
            with contextlib.suppress(OSError), urllib.request.urlopen(f"{self.uri}/version", timeout=5):
                return
            time.sleep(0.2)
        raise AssertionError((self.folder / "server.log").read_text())

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def freeze(self):
        os.killpg(self._process.pid, signal.SIGSTOP)

    def thaw(self):
        os.killpg(self._process.pid, signal.SIGCONT)


class Proxy(http.server.ThreadingHTTPServer):
    """Asks `rule(method, path)` about each request. It may wait, and may return a status to refuse with."""

    def __init__(self, server_port):
        super().__init__(("127.0.0.1", 0), _Forward)
        self.target, self.uri = server_port, f"http://127.0.0.1:{self.server_port}"
        self.rule = lambda method, path: None
        self.forwards_refused = False  # a refused request then takes effect all the same
        self.passed = []  # the method, path, body and headers of each request that the server answered
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Forward(http.server.BaseHTTPRequestHandler):
    def forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, content = self.server.rule(self.command, self.path), b"refused"
        if not status or self.server.forwards_refused:
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.server.target)) as onward:
                onward.request(self.command, self.path, body, dict(self.headers))
                reply = onward.getresponse()
                status, content = (status, content) if status else (reply.status, reply.read())
            self.server.passed.append((self.command, self.path, body, self.headers))
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = forward

    def log_message(self, *_):
        pass
