"""What the release 0312c54 left unfinished goes on to the bits of a twin that was never interrupted."""

import re
import shutil

import pytest

from orchestrator.data.columns import numeric
from tests.release.comparison import differences
from tests.release.project import SWEEP, SWEEP_NAME, all_runs, curves, output_of, run_named, unpack
from tests.release.unfinished import ARCHIVE, COMMANDS, named
from tests.workloads.script import launch

pytestmark = pytest.mark.slow
OF_THE_MACHINE = re.compile("(hardware|threads|kernels|libraries) was ")


@pytest.fixture(autouse=True)
def _project(workdir):
    unpack(ARCHIVE)


def assert_ends_as(twin, run, said=""):
    """The bits can be the same only on a machine like the one that wrote the archive."""
    assert run.info.status == "FINISHED"
    assert run.data.tags["resumed_at_steps"] in ("[8]", "[10]")
    expected = curves(twin)
    expected.pop("val/drawn", None)  # that release's checkpoints lack the generators that hooks draw from
    assert not list(differences(expected, curves(run)))
    changes = run.data.tags.get("not_bit_exact")
    if "val/drawn" in curves(twin):
        assert changes.endswith("lacks the random generators that the hooks draw from")
        if not OF_THE_MACHINE.search(said):
            assert run.data.tags["weights_sha256"] == twin.data.tags["weights_sha256"]
    elif changes:
        assert all(map(OF_THE_MACHINE.match, changes.partition(": ")[2].split("; ")))
    else:
        assert run.data.tags["weights_sha256"] == twin.data.tags["weights_sha256"]


@pytest.mark.parametrize("has_cache", [True, False])
def test_a_config_run_is_continued(workdir, has_cache):
    if has_cache:
        done = launch.command(workdir, *named("table", COMMANDS["table"]))
    else:
        shutil.rmtree(".orchestrator/cache")
        done = launch.command(workdir, "resume", "table")
    assert done.returncode == 0, done.stderr
    assert_ends_as(run_named("table-whole"), run_named("table"), done.stderr)


def test_a_script_is_continued(workdir):
    done = launch.command(workdir, *named("script", COMMANDS["script"]))
    assert done.returncode == 0, done.stderr
    assert_ends_as(run_named("script-whole"), run_named("script"))


def test_a_sweep_is_continued(cli_process):
    output_of(cli_process, *SWEEP.split())
    sweep = run_named(SWEEP_NAME)
    trials = [run for run in all_runs() if run.data.tags.get("mlflow.parentRunId") == sweep.info.run_id]
    assert [run.info.status for run in trials] == ["FINISHED"] * 3
    (killed,) = (run for run in trials if run.data.params["optimizer.learning_rate"] == "0.02")
    assert_ends_as(run_named("trial-whole"), killed)


@pytest.fixture
def doubled_numbers(monkeypatch):
    read = numeric.NumberColumn.read

    def read_doubled(column, cells):
        encoded = read(column, cells)
        encoded.values[:] *= 2
        return encoded

    monkeypatch.setattr(numeric.NumberColumn, "read", read_doubled)


@pytest.mark.parametrize("has_cache", [True, False])
def test_a_run_stops_if_its_data_is_now_read_otherwise(cli, doubled_numbers, has_cache):
    if not has_cache:
        shutil.rmtree(".orchestrator/cache")
    done = cli("resume", "table")
    assert done.returncode == 2
    assert "other values" in done.stderr
    assert f"init_from={run_named('table').info.run_id[:12]}" in done.stderr
    assert run_named("table").info.status == "KILLED"


def test_a_sweep_stops_before_any_trial_if_its_data_is_now_read_otherwise(cli, doubled_numbers):
    before = len(all_runs())
    done = cli("resume", SWEEP_NAME)
    assert done.returncode == 2
    assert "now read otherwise" in done.stderr
    assert len(all_runs()) == before
