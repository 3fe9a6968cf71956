"""A model that has diverged neither predicts nor is exported."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from orchestrator.store.checkpoints.file import read_checkpoint, write_checkpoint


@pytest.mark.parametrize(
    ("task", "weight"),
    [("text", np.nan), ("text", 1e30), pytest.param("tags", np.nan, marks=pytest.mark.slow)],
)
def test_predict_and_export_stop(cli, trained, tmp_path, task, weight):
    model = tmp_path / "model"
    shutil.copytree(Path(".orchestrator/runs", trained(task).id, "files/model"), model)
    checkpoint = read_checkpoint(model / "data/weights.npz")
    arrays = checkpoint.arrays["model/model"]
    arrays[:] = [np.full_like(array, weight) if array.dtype.kind == "f" else array for array in arrays]
    write_checkpoint(model / "data/weights.npz", checkpoint)

    for done in (cli("predict", model, "rows.jsonl"), cli("export", model, tmp_path / "out")):
        assert done.returncode == 2
        assert "not finite" in done.stderr
        assert not done.stdout
    assert list(tmp_path.iterdir()) == [model]
