"""Slowdowns planted in the user's own code of a real run."""

import json
import shutil
from pathlib import Path

import pytest

PLANTED = Path(__file__).parent / "scripts" / "planted.py"
RUN = ["+experiment=digits", "data.limit=400", "trainer.max_steps=20", "trainer.eval_every=10", "device=cpu"]


@pytest.fixture
def findings(cli, workdir):
    def of_run(*overrides):
        shutil.copy(PLANTED, workdir)
        trained = cli(*RUN, *overrides)
        assert trained.returncode == 0, trained.stderr
        found = json.loads(cli("diagnose", "last", "--json").stdout)["findings"]
        assert all(finding["message"] in trained.stderr for finding in found)
        return [finding for finding in found if finding["kind"] != "idle_gpu"]

    return of_run


@pytest.mark.parametrize(
    ("override", "kind", "function"),
    [
        ("data.batch_transform=planted.one_hot_batch", "python", "one_hot_batch"),
        pytest.param("data.source=planted.SlowDisk", "input", "__getitem__", marks=pytest.mark.slow),
        pytest.param("hooks=[planted.slow_hook]", "python", "slow_hook", marks=pytest.mark.slow),
        pytest.param("hooks=[planted.eager_hook]", "eager", "eager_hook", marks=pytest.mark.slow),
        pytest.param(
            "model._target_=planted.CallsPython", "py_function", "wait_and_return", marks=pytest.mark.slow
        ),
    ],
)
def test_the_first_finding_names_the_planted_line(findings, override, kind, function):
    first = findings(override)[0]

    assert (first["kind"], first["file"], first["function"]) == (kind, "planted.py", function)
    assert PLANTED.read_text(encoding="utf-8").splitlines()[first["line"] - 1].endswith("# slow")


def test_a_healthy_run_has_no_finding_and_its_times_add_up(cli, findings):
    assert findings("data.batch_transform=planted.mended_batch") == []

    (run,) = json.loads(cli("runs", "--json").stdout)
    times = {key: value for key, value in run["metrics"].items() if key.startswith("time/")}
    assert times.pop("time/total_s") == pytest.approx(sum(times.values()))
    assert all(
        times[f"time/{phase}_s"] > 0 for phase in ("startup", "compile", "compute", "evaluation", "saving")
    )
    report = cli("diagnose", "last").stdout
    assert "No findings" in report
    assert f"went in {run['name']}:" in report
    assert json.loads(cli("diagnose", "last", "--json").stdout)["id"] == run["id"]
