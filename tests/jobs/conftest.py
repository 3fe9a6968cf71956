import shutil
from pathlib import Path

import pytest

import orchestrator
from orchestrator.store.checkpoints.folder import Checkpoints
from tests.runs import run_ids


@pytest.fixture
def project(workdir):
    """A working folder with the user's module `mine`."""
    shutil.copy(Path(__file__).with_name("mine.py"), workdir)
    return workdir


@pytest.fixture
def stop_early(monkeypatch):
    """Train until a checkpoint at `step` is on disk, then leave as Ctrl-C would, with no further save."""

    def train(overrides, step=9, uri=None):
        save = Checkpoints.save

        def save_then_leave(self, checkpoint):
            save(self, checkpoint)
            if checkpoint.step >= step:
                raise KeyboardInterrupt

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Checkpoints, "save", save_then_leave)
            orchestrator.train(overrides)
        return run_ids(uri)[0]

    return train
