"""A script's run that cannot be saved stops with a message, and the same command continues it."""

import errno
import sqlite3

import pytest

from orchestrator.errors import disk_full_error
from orchestrator.store.tracking.connection import open_store
from orchestrator.store.tracking.run_folder import RunFolder
from orchestrator.store.tracking.store import Query, describe
from tests.workloads.script.launch import command

# The limit on a file's size stands in for a full disk. It lets the records through, and no checkpoint.
TRAIN = """
import hashlib, os, resource, keras, numpy as np
class Fill(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        if epoch == 2 and not os.system("test -e ../full"):
            resource.setrlimit(resource.RLIMIT_FSIZE, (2_000_000, resource.RLIM_INFINITY))
keras.utils.set_random_seed(0)
x = np.random.rand(64, 100)
model = keras.Sequential([keras.Input([100]), keras.layers.Dense(3000), keras.layers.Dense(1)])
model.compile("adam", "mse")
try:
    model.fit(x, x[:, 0], epochs=6, verbose=0, callbacks=[Fill()])
except:
    pass
print(hashlib.sha256(model.get_weights()[0].tobytes()).hexdigest())
"""


@pytest.mark.slow
def test_a_full_disk_in_the_middle_of_fit_stops_a_script_that_ignores_errors(workdir):
    project = workdir / "project"
    project.mkdir()
    (project / "train.py").write_text(TRAIN)
    arguments = ["run", f"tracking.uri={workdir}", "checkpoint.every_steps=2", "train.py"]
    expected = command(project, *arguments).stdout
    (workdir / "full").touch()
    stopped = command(project, *arguments)
    assert stopped.returncode == 1
    assert "error: the disk is full" in stopped.stderr
    assert "Traceback" not in stopped.stderr
    assert next(open_store().search(Query())).status == "KILLED"
    (workdir / "full").unlink()
    continued = command(project, *arguments)
    assert "Continuing train-2 from step" in continued.stderr
    assert continued.stdout == expected


def test_a_read_only_store_is_named_without_a_traceback(workdir, cli, monkeypatch):
    def refuse(folder, *_):
        raise OSError(errno.EROFS, "Read-only file system", str(folder.path))

    # The superuser may write to any folder, so its permissions cannot show this.
    monkeypatch.setattr(RunFolder, "acquire", refuse)
    monkeypatch.setattr("orchestrator.runtime.file_errors.is_users_file", lambda _: False)
    monkeypatch.setenv("PYTHONHASHSEED", "0")
    (workdir / "train.py").write_text("print('ran')")
    done = cli("run", "train.py")
    assert done.returncode == 2
    assert f"error: Cannot use {workdir}/.orchestrator/runs/" in done.stderr
    assert "ran" not in done.stdout


def test_a_full_database_counts_as_a_full_disk_inside_another_error():
    database = sqlite3.connect(":memory:")
    database.execute("pragma max_page_count = 1")
    with pytest.raises(RuntimeError) as caught:
        try:
            database.execute("create table t (v)")
        except sqlite3.Error as error:
            raise RuntimeError("INSERT INTO ...") from error
    assert disk_full_error(caught.value).errno == errno.ENOSPC
    assert describe(caught.value) == "database or disk is full"
    assert disk_full_error(RuntimeError("something else")) is None
