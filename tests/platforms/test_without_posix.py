import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from orchestrator.store.tracking.connection import open_store
from orchestrator.store.tracking.store import Query

SCRIPT = """
import keras, numpy as np

UNITS = 1
model = keras.Sequential([keras.layers.Dense(UNITS)])
model.compile("sgd", "mse")
model.fit(np.ones((16, 2)), np.ones(16), verbose=0)
"""


@pytest.mark.slow
def test_modules_import_and_runs_train_without_posix_names(workdir):
    store = open_store()
    Path("train.py").write_text(SCRIPT)
    commands = [
        ["+experiment=digits", "data.limit=100", "trainer.epochs=1", "device=cpu", "run_name=config"],
        ["run", "device=cpu", "run_name=script", "train.py"],
        ["run", "-m", "script.set.UNITS=1,2", "train.py"],
        ["rerun", "script"],
    ]
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("without_posix.py"), *map(json.dumps, commands)],
        env=os.environ | {"PYTHONHASHSEED": "0"},
        capture_output=True,
        encoding="utf-8",
        check=False,
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout.splitlines()[-1]) == [0, 0, 2, 2], done.stderr
    assert "A sweep over a script needs Linux or macOS" in done.stderr
    assert "A rerun of a script needs Linux or macOS" in done.stderr
    assert {run.name: run.status for run in store.search(Query())} == {
        "config": "FINISHED",
        "script": "FINISHED",
    }
