import os
import shutil
import subprocess
import sys
import time
import uuid
from pathlib import Path

import psutil
import pytest

from tests.samples import PHRASES, write_csv


class Commands:
    """Runs commands in a network of their own, and knows every process that they start."""

    def __init__(self, prefix):
        self.prefix, self._mark = prefix, uuid.uuid4().hex

    def start(self, *arguments, fault=""):
        """`fault` is a line of Python that `mine.hook` runs once, at step 12."""
        Path("fault.txt").write_text(fault)
        command = [*self.prefix, sys.executable, "-m", "orchestrator", *map(str, arguments)]
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "encoding": "utf-8"}
        return subprocess.Popen(
            command, env=os.environ | {"MARK": self._mark}, start_new_session=True, **output
        )

    def __call__(self, *arguments, fault="", status=0):
        process = self.start(*arguments, fault=fault)
        output = process.communicate(timeout=800)[0]
        assert process.returncode == status, output
        deadline = time.monotonic() + 60
        while left := self.processes():
            assert time.monotonic() < deadline, [each.cmdline() for each in left]
            time.sleep(0.2)
        return output

    def processes(self):
        found = psutil.process_iter(["environ", "status"])
        return [
            each
            for each in found
            if (each.info["environ"] or {}).get("MARK") == self._mark and each.info["status"] != "zombie"
        ]


@pytest.fixture
def command(workdir):
    shutil.copy(Path(__file__).with_name("mine.py"), workdir)
    # Texts of many lengths. 5 full batches of 10, and one of 3, which leaves one of 4 shards empty.
    rows = [{"text": " ".join([PHRASES[row % 29][0]] * (1 + row % 7)), "label": row % 3} for row in range(94)]
    write_csv("rows.csv", rows[:53])
    write_csv("new.csv", rows[3:])
    holder = ["unshare", "-rn", "sh", "-c", "ip link set lo up && echo && exec cat"]
    if not shutil.which("unshare") or subprocess.run(holder, input=b"", capture_output=True).returncode:
        pytest.skip("needs ip and the right to make a network namespace")
    with subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as network:
        network.stdout.readline()
        commands = Commands(["nsenter", "-t", str(network.pid), "-U", "-n", "--preserve-credentials"])
        yield commands
        for process in commands.processes():
            process.kill()
