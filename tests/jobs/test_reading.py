"""A run goes on after a change to the readers only if its rows are still the same."""

import shutil
from pathlib import Path

import pytest

from orchestrator.data.cache import cache
from orchestrator.data.columns import numeric
from tests.runs import run_info

pytestmark = pytest.mark.slow
COMMAND = ["+experiment=table", "data.path=sizes.csv", "data.target=label", "model.hidden=[4]"]
COMMAND += ["trainer.epochs=2", "trainer.batch_size=8", "checkpoint.every_steps=3"]


@pytest.fixture
def stopped(workdir, stop_early):
    rows = "".join(f"{row}.5,{'ab'[row % 2]}\n" for row in range(40))
    Path("sizes.csv").write_text(f"size,label\n{rows}")
    run_id = stop_early(COMMAND, step=3)
    shutil.rmtree(".orchestrator/cache")
    return run_id


def read_numbers_negated(monkeypatch):
    read = numeric.NumberColumn.read

    def read_negated(column, cells):
        encoded = read(column, cells)
        encoded.values[:] *= -1
        return encoded

    monkeypatch.setattr(numeric.NumberColumn, "read", read_negated)


def test_a_reader_that_gives_the_same_rows_changes_nothing(stopped, cli, monkeypatch):
    monkeypatch.setattr(cache, "own_code_hash", lambda: "another release")
    assert cli(*COMMAND).returncode == 0
    assert run_info(stopped).status == "FINISHED"
    assert "not_bit_exact" not in run_info(stopped).tags


def test_a_reader_that_gives_other_rows_stops_the_run_and_its_weights_can_start_another(
    stopped, cli, monkeypatch
):
    monkeypatch.setattr(cache, "own_code_hash", lambda: "another release")
    read_numbers_negated(monkeypatch)
    refused = cli(*COMMAND)
    assert refused.returncode == 2
    assert f"init_from={stopped[:12]}" in refused.stderr
    assert cli(*COMMAND, f"init_from={stopped[:12]}").returncode == 0
    assert run_info(stopped).status == "KILLED"


def test_other_rows_from_the_same_reader_make_the_run_inexact(stopped, cli, monkeypatch):
    read_numbers_negated(monkeypatch)  # as another version of a library might
    assert cli("resume", stopped).returncode == 0
    assert "other rows" in run_info(stopped).tags["not_bit_exact"]
