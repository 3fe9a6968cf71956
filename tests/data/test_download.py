import hashlib
import http.server
import threading
from pathlib import Path

import numpy as np
import pytest

from orchestrator.config.data import DataSettings
from orchestrator.data.prepare import prepare
from orchestrator.data.read.sources import builtin
from orchestrator.data.read.sources.source import with_own_downloads
from orchestrator.redaction import redact
from tests.data.preparing import counts, numbers_csv, prepared, refusal, write

ALL = {"target": "y", "validation_fraction": 0}


@pytest.fixture
def server(monkeypatch):
    """Serves the working folder on loopback. A path under /cut/ breaks off half way."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            served.requests.append(self.headers)
            if self.path.startswith("/export?"):
                self.path = f"/{self.path.partition('sheet=')[2][0]}.csv"
            if not self.path.startswith("/cut/"):
                return super().do_GET()
            self.send_response(200)
            self.send_header("Content-Length", "1000")
            self.end_headers()
            return self.wfile.write(b"x,y\n1,a\n2,b\n")

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as served:
        served.requests, served.host = [], f"127.0.0.1:{served.server_port}"
        threading.Thread(target=served.serve_forever, args=(0.01,), daemon=True).start()
        yield served
        served.shutdown()


def sha256(path):
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


def test_an_address_is_fetched_once_and_checked(server):
    address, checksum = f"http://{server.host}/data.csv", sha256(numbers_csv())
    assert counts(prepared(address, checksum=checksum, **ALL)) == (40, 0, 0)
    assert prepared(address, checksum=checksum, **ALL).cached and len(server.requests) == 1
    assert checksum in refusal(address, checksum="0" * 64, **ALL)
    assert f"has the checksum {checksum}" in refusal("data.csv", checksum="0" * 64, **ALL)


def test_a_download_that_breaks_off_is_never_taken_for_the_file(server):
    for _ in range(2):
        assert "the connection broke off" in refusal(f"http://{server.host}/cut/data.csv", **ALL)


def test_credentials_are_sent_but_never_stored_or_shown(server, capsys):
    write("data.csv", "x,y\n1,a\n2,b\nbad\n")
    address = f"http://user:hunter2@{server.host}/data.csv?token=hunter2"
    dataset = prepared(address, on_bad_row="skip", **ALL)
    assert server.requests[0]["Authorization"].startswith("Basic ")
    said = [
        refusal(address.replace("data.csv", "gone.csv")),
        refusal(address.replace("hunter2@", "hunter2/x@")),
    ]
    said += [refusal(address, **ALL), capsys.readouterr().err, str(dataset.summary())]
    stored = [bytes(path) + path.read_bytes() for path in Path(".orchestrator").rglob("*") if path.is_file()]
    assert "hunter2" not in "".join(said) and b"hunter2" not in b"".join(stored)
    assert prepared(redact(address), on_bad_row="skip", **ALL).cached


def test_a_failed_download_says_which_file_to_put_where(server, monkeypatch):
    np.savez("local.npz", x_train=np.zeros((4, 2, 2), np.uint8), y_train=np.arange(4) % 2)
    monkeypatch.setattr(builtin, "MIRROR", f"http://{server.host}/")
    monkeypatch.setitem(builtin.DOWNLOADS, "mnist", {"mnist.npz": sha256("local.npz")})
    place = Path.cwd() / ".orchestrator/cache/downloads/mnist/mnist.npz"
    message = refusal(source="mnist")
    assert f"http://{server.host}/mnist.npz: the server answered with status 404" in message
    assert f"put it at {place}" in message
    Path("local.npz").rename(place)
    assert sum(counts(prepared(source="mnist"))) == 4
    place.rename("mnist.npz")
    assert prepared(source="mnist").cached and place.exists()


def test_a_query_that_picks_other_bytes_is_other_data_and_a_new_signature_is_not(server):
    numbers_csv("a.csv"), numbers_csv("b.csv", start=1)
    queries = ("sheet=a&sig=1", "sheet=a&sig=2", "sheet=b&sig=1")
    first, renewed, other = (prepared(f"http://{server.host}/export?{query}", **ALL) for query in queries)
    assert first.fingerprint == renewed.fingerprint != other.fingerprint
    stored = DataSettings(path=f"http://{server.host}/export?***", **ALL)
    for dataset in (first, other):
        assert prepare(with_own_downloads(stored, dataset.fingerprint)).fingerprint == dataset.fingerprint
