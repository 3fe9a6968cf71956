"""What earlier releases stored still opens. The archives are never regenerated: a new format gets a new one.

Each `formats-*` holds a project folder with a finished run, an unfinished one of the same config, the
predictions that the finished one made, and its export (less the export's copy of this package).
`sweep-1` holds a folder with a finished sweep of two trials.
"""

import csv
import json

import pytest

from tests.release.project import curves, run_named, unpack


@pytest.fixture(params=["formats-1", "formats-2"])
def stored(request, workdir):
    unpack(request.param)
    return request.param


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
    done = cli(*json.loads(run_named("unfinished").data.tags["orchestrator.overrides"]))
    step = {"formats-1": 3, "formats-2": 4}[stored]
    assert f"Continuing unfinished from step {step}" in done.stderr
    assert "no longer bit-exact" in done.stderr
    assert ("kernels was unrecorded" in done.stderr) == (stored == "formats-1")
    # Close rather than equal: this may be another processor.
    continued, finished = (dict(curves(run_named(name))["val/loss"]) for name in ("unfinished", "finished"))
    assert continued == pytest.approx(finished, abs=1e-4)


@pytest.mark.slow
def test_a_stored_sweep_is_compared_used_and_widened(cli, cli_process):
    unpack("sweep-1")
    assert "0.3750" in cli("compare", "table-sweep-1").stdout
    assert cli("predict", "table-sweep-1", "rows.csv", "--output", "predicted.csv").returncode == 0
    assert len(predictions("predicted.csv")[0]) == 120
    done = cli_process("resume", "table-sweep-1", "optimizer.learning_rate=0.01,0.1")
    assert "Finished table-sweep-1 (399e4148efaa): 3 finished." in done.stdout
    assert done.stderr.count("finished at step") == 1
