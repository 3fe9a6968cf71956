"""What earlier releases stored still opens. The archives are never regenerated: a new format gets a new one.

Each holds a project folder with a finished run, an unfinished one of the same config, the predictions that
the finished one made, and its export (less the export's copy of this package).
"""

import csv
import json
import tarfile
from pathlib import Path

import pytest

from orchestrator.tracking.lookup import find_run
from orchestrator.tracking.opening import open_store
from tests.runs import curve


@pytest.fixture(params=sorted(Path(__file__).parent.glob("*.tar.xz")), ids=lambda path: path.name)
def stored(request, workdir):
    with tarfile.open(request.param) as archive:
        archive.extractall(filter="data")


def predictions(file):
    with open(file, encoding="utf-8-sig", newline="") as lines:
        rows = list(csv.DictReader(lines))
    return [row["prediction"] for row in rows], [float(row["probability"]) for row in rows]


def test_a_stored_run_and_its_export_list_and_predict_as_they_did(stored, cli):
    listed = json.loads(cli("runs", "--json").stdout)
    assert {run["name"]: run["status"] for run in listed} == {"finished": "FINISHED", "unfinished": "KILLED"}
    labels, probabilities = predictions("predicted.csv")
    for source in ("finished", "exported"):
        assert cli("predict", source, "rows.csv", "--output", f"{source}.csv").returncode == 0
        assert predictions(f"{source}.csv") == (labels, pytest.approx(probabilities, abs=1e-5))


def test_a_stored_unfinished_run_is_continued_by_its_command(stored, cli):
    store = open_store()
    finished, unfinished = (find_run(store, name) for name in ("finished", "unfinished"))
    done = cli(*json.loads(unfinished.tags["orchestrator.overrides"]))
    assert "Continuing unfinished from step 3" in done.stderr
    assert "kernels was unrecorded" in done.stderr
    # Close rather than equal: this may be another processor.
    assert dict(curve(unfinished.id, "val/loss")) == pytest.approx(
        dict(curve(finished.id, "val/loss")), abs=1e-4
    )
