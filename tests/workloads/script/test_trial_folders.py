"""What becomes of the folders of scripts' trials and reruns: after a failure, a full disk and `clean`."""

import json

import pytest

from orchestrator.files import views_folder
from orchestrator.store.tracking import tags
from orchestrator.store.tracking.connection import open_store
from orchestrator.store.tracking.recorder import Recorder

# A trial saves its model's name in the first epoch, and reads it back after the last.
TRAIN = """
import errno, os, keras, numpy as np, tensorflow as tf
UNITS = 1
class Save(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        if epoch == 0:
            tf.io.write_file("best.txt", f"units {UNITS}")
        if epoch == 2 and not os.system("test -e full"):
            raise OSError(errno.ENOSPC, "No space left on device")
model = keras.Sequential([keras.Input([2]), keras.layers.Dense(UNITS)])
model.compile("sgd", "mse")
model.fit(np.ones((8, 2)), np.ones((8, UNITS)), epochs=4, verbose=0, callbacks=[Save()])
print("best is", open("best.txt").read())
assert os.system("test -e broken")
"""


def leave_folder(owner, name="0"):
    folder = views_folder() / owner.id / name
    folder.mkdir(parents=True)
    (folder / "model.bin").write_bytes(bytes(10_000))
    return folder


def test_clean_frees_the_folders_that_no_resume_needs(workdir, cli):
    store = open_store()

    def start(run_tags, status=None):
        recorder = Recorder.create(store, "script", None, run_tags)
        if status:
            recorder.end(status)
        return recorder

    def trial_folder(sweep, key, status):
        start({tags.PARENT: sweep.id, tags.TRIAL: key}, status)
        return leave_folder(sweep, key)

    stopped, ended, deleted = (start({tags.SWEEP: "grid"}, end) for end in ("KILLED", "FINISHED", "KILLED"))
    running = start({tags.SWEEP: "grid"})
    spare = [
        trial_folder(stopped, "0", "FAILED"),
        trial_folder(stopped, "1", "FINISHED"),
        trial_folder(ended, "0", "KILLED"),
        trial_folder(deleted, "0", "KILLED"),
        leave_folder(start({tags.RERUN_OF: ended.id}, "FAILED")),
    ]
    needed = [
        trial_folder(stopped, "2", "KILLED"),
        trial_folder(running, "0", "FAILED"),
        leave_folder(start({tags.RERUN_OF: ended.id}, "KILLED")),
    ]
    store.client.delete_run(deleted.id)
    (workdir / "data").mkdir()
    (workdir / "data/rows.csv").write_text("original")
    (spare[0] / "data").symlink_to(workdir / "data")

    report = json.loads(cli("clean", "--yes", "--json").stdout)
    running.end("KILLED")
    assert [folder for folder in spare + needed if folder.exists()] == needed
    assert report["freed_bytes"] >= 50_000
    assert (workdir / "data/rows.csv").read_text() == "original"
    reasons = {item["path"]: item["reason"] for item in report["items"]}
    assert reasons[str(needed[0])] == f"needed to continue the sweep {stopped.name}"
    assert "a retry then trains from the start" in reasons[str(spare[0])]


@pytest.mark.slow
def test_a_trial_keeps_its_files_over_a_full_disk_and_starts_over_without_them(workdir, cli, cli_process):
    (workdir / "train.py").write_text(TRAIN)
    (workdir / "best.txt").write_text("the user's")
    sweep = ["run", "-m", "script.set.UNITS=3", "checkpoint.every_steps=1", "train.py"]

    (workdir / "full").touch()
    done = cli_process(*sweep)
    assert done.returncode == 1
    assert "The disk is full" in done.stderr
    assert "Traceback" not in done.stderr
    assert "needed to continue" in cli("clean", "--yes", "--json").stdout

    (workdir / "full").rename(workdir / "broken")
    [view] = views_folder().glob("*/0")
    (view / workdir.relative_to("/") / "broken").touch()
    done = cli_process(*sweep)
    assert "of call 1 of fit" in done.stderr, done.stderr
    assert "best is units 3" in done.stdout + done.stderr
    assert "1 failed" in done.stdout

    (workdir / "broken").unlink()
    cli("clean", "--yes")
    assert not list(views_folder().iterdir())
    done = cli_process("resume", "last", "search.retry_failed=true")
    assert "trains again from the start" in done.stderr
    assert "best is units 3" in done.stdout + done.stderr
    assert done.returncode == 0
    assert (workdir / "best.txt").read_text() == "the user's"
