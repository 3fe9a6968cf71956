"""Real commands on a drive that `drive.c` imitates. Each machine has its own name, home and mount point."""

import json
import os
import shutil
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

from orchestrator.store.tracking import tags
from orchestrator.store.tracking.connection import open_store
from orchestrator.store.tracking.store import Query
from tests.runs import curves

pytestmark = pytest.mark.slow

# The made-up host names must not be looked up anywhere.
OWN_NETWORK = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
CONFIG = ["+experiment=digits", "data.limit=300", "trainer.epochs=4", "device=cpu", "trainer.jit=false"]
VANISHING = """
import os, pathlib, signal, time

def vanish():
    if "VANISH" in os.environ:
        while not list(pathlib.Path(os.environ["DRIVE_ROOT"]).rglob("step-*.npz")):
            time.sleep(0.05)
        os.killpg(int(pathlib.Path(os.environ["VANISH"]).read_text()), signal.SIGKILL)
        os.kill(os.getpid(), signal.SIGKILL)

def hook(evaluation):
    if evaluation.epoch == 3:
        vanish()
"""
SCRIPT = """
import keras, numpy as np
from vanishing import vanish

UNITS = 4
keras.utils.set_random_seed(3)
x = np.loadtxt("rows.txt")
model = keras.Sequential([keras.layers.Dense(UNITS), keras.layers.Dropout(0.2), keras.layers.Dense(1)])
model.compile("adam", "mse")
late = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, _: epoch == 2 and vanish())
model.fit(x, x.sum(1), epochs=4, batch_size=8, callbacks=[late], verbose=0)
np.savetxt("predictions.txt", model(x))
"""


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    if not (shutil.which("cc") and shutil.which("unshare")):
        pytest.skip("needs Linux and a C compiler")
    if subprocess.run([*OWN_NETWORK, "true"], check=False).returncode:
        pytest.skip("needs ip and the right to make a network namespace")
    built = tmp_path_factory.mktemp("drive") / "drive.so"
    source = Path(__file__).with_name("drive.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", built, source, "-ldl"], check=True)
    return built


class Machine:
    def __init__(self, folder, library, locks):
        self.host = f"machine-{uuid.uuid4().hex[:8]}"
        self.home = folder / self.host
        self.drive = self.home / "drive"
        self.drive.mkdir(parents=True)
        self._variables = {
            "LD_PRELOAD": str(library),
            "DRIVE_ROOT": str(self.drive),
            "DRIVE_LOCKS": locks,
            "DRIVE_HOST": self.host,
            "HOME": str(self.home),
        }

    def run(self, *arguments, vanishes=False):
        variables = os.environ | self._variables
        group = self.home / "group"
        if vanishes:
            variables["VANISH"] = str(group)
        command = [*OWN_NETWORK, sys.executable, "-m", "orchestrator", *arguments]
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with subprocess.Popen(command, cwd=self.drive, env=variables, process_group=0, **output) as process:
            group.write_text(str(process.pid))
            said = process.stdout.read()
        assert process.returncode == (-signal.SIGKILL if vanishes else 0), said
        return said

    def mount(self, other):
        """Every file gets a new inode and time, and the other's last heartbeat is long past."""
        options = {"copy_function": shutil.copyfile, "ignore": shutil.ignore_patterns("*.heartbeat")}
        shutil.copytree(other.drive, self.drive, dirs_exist_ok=True, **options)

    def runs(self):
        return list(open_store(str(self.drive)).search(Query()))


@pytest.fixture
def new_machine(library, tmp_path):
    machines = []

    def new(locks):
        machines.append(Machine(tmp_path, library, locks))
        write_project(machines[-1].drive)
        return machines[-1]

    yield new
    for machine in machines:
        for folder in Path("/tmp").glob(f"orchestrator-*-{machine.host}"):
            shutil.rmtree(folder)


def write_project(folder):
    (folder / "vanishing.py").write_text(VANISHING)
    (folder / "train.py").write_text(SCRIPT)
    (folder / "rows.txt").write_text("".join(f"{row % 7} {row % 5}\n" for row in range(64)))


def test_a_config_continues_on_a_new_machine_whose_database_is_torn(new_machine, cli, workdir):
    command = [*CONFIG, "hooks=[vanishing.hook]", "checkpoint.every_steps=4"]
    first = new_machine("fail")
    first.run(*command, vanishes=True)
    second = new_machine("fail")
    second.mount(first)
    database = second.drive / "mlflow.db"
    os.truncate(database, database.stat().st_size // 2)
    said = second.run(*command)

    write_project(workdir)
    assert cli(*command).returncode == 0
    [whole] = open_store().search(Query())
    [run] = second.runs()
    assert "is damaged" in said
    assert json.loads(run.tags[tags.RESUMED_AT])[0] > 0
    assert (run.name, run.status) == (whole.name, "FINISHED")
    assert run.tags[tags.WEIGHTS_SHA256] == whole.tags[tags.WEIGHTS_SHA256]
    assert curves(run.id, str(second.drive)) == curves(whole.id)


def test_a_script_continues_on_a_new_machine_and_a_sweep_repeats_it(new_machine):
    command = ["run", "device=cpu", "device.threads=1", "trainer.jit=false", "checkpoint.every_steps=4"]
    first = new_machine("grant")
    first.run(*command, "train.py", vanishes=True)
    second = new_machine("grant")
    second.mount(first)
    (second.drive / "mlflow.db").unlink()
    second.run(*command, "train.py")
    [run] = second.runs()
    assert json.loads(run.tags[tags.RESUMED_AT])[0] > 0
    assert run.status == "FINISHED"

    second.run(*command, "-m", "script.set.UNITS=4", "train.py")
    [trial] = [each for each in second.runs() if tags.PARENT in each.tags]
    assert trial.tags[tags.WEIGHTS_SHA256] == run.tags[tags.WEIGHTS_SHA256]
    kept = Path(trial.artifact_uri, "outputs", "predictions.txt")
    assert kept.read_text() == (second.drive / "predictions.txt").read_text()
