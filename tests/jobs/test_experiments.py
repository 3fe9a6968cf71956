"""A command continues only a run of the experiment that it names."""

import pytest

import orchestrator
from orchestrator.store.tracking.connection import open_store
from tests.runs import SMALL, run_info


@pytest.mark.slow
def test_another_name_starts_a_run_in_that_experiment_and_leaves_the_unfinished_one(
    workdir, stop_early, capsys
):
    overrides = [*SMALL, "trainer.jit=false", "checkpoint.every_steps=4"]
    unfinished = stop_early([*overrides, "name=spring"], step=4)

    other = orchestrator.train([*overrides, "name=autumn"])

    assert other.id != unfinished
    assert open_store().experiment_names()[run_info(other.id).experiment_id] == "autumn"
    assert "spring-1 is in another experiment" in capsys.readouterr().err
    assert orchestrator.train([*overrides, "name=spring"]).id == unfinished
