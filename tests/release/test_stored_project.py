"""Runs, an export and a sweep that version 0.1.0 stored give what they gave under that version."""

import pytest

from tests.release.comparison import differences
from tests.release.project import SWEEP_NAME, recorded, run_named, unpack
from tests.release.uses import NEED_A_PROCESS, USES

RELEASED = recorded("results")


def slow(name):
    return pytest.param(name, marks=pytest.mark.slow)


@pytest.fixture
def as_released(cli, cli_process):
    """Do one of the `USES`, hold what comes of it to the release's result, and return it."""
    unpack()

    def check(name):
        found = USES[name](cli_process if name in NEED_A_PROCESS else cli)
        assert not list(differences(RELEASED[name], found))
        return found

    return check


def test_stored_runs_are_listed_and_the_killed_one_is_found_to_be_dead(as_released):
    assert run_named("killed").info.status == "RUNNING"
    assert as_released("listing")["killed"]["status"] == "KILLED"


@pytest.mark.parametrize(
    "run", ["killed", "price", "binary", "exported", *map(slow, ["text", "chatbot", SWEEP_NAME])]
)
def test_a_stored_model_predicts_and_scores_new_rows_as_it_did(as_released, run):
    as_released(f"predictions {run}")


@pytest.mark.parametrize("run", ["price", "rescaled"])
def test_a_stored_run_scores_its_own_data_as_it_did(as_released, run):
    as_released(f"own_scores {run}")


@pytest.mark.parametrize("how", [slow("resumed"), "repeated"])
def test_a_run_killed_in_mid_epoch_goes_on_with_its_hooks_state(as_released, how):
    found = as_released(how)
    assert (found["status"], found["resumed_at_steps"]) == ("FINISHED", "[10]")
    losses, sums = (dict(found["curves"][name]) for name in ("val/loss", "val/loss_so_far"))
    assert sums[18] == pytest.approx(sum(losses.values()))


@pytest.mark.parametrize("run", ["binary", "rescaled", *map(slow, ["text", "chatbot", "price", "replicas"])])
def test_a_finished_run_is_extended_under_the_rules_that_it_was_trained_with(as_released, run):
    as_released(f"extended {run}")


@pytest.mark.parametrize("run", [slow("killed"), "binary"])
def test_a_fork_goes_on_under_its_parents_rules(as_released, run):
    as_released(f"forked {run}")


@pytest.mark.parametrize("run", [slow("killed"), "text", slow("price")])
def test_a_stored_run_is_exported(as_released, run):
    as_released(f"exported {run}")


@pytest.mark.parametrize("model", ["served_export", "served_run"])
def test_mlflow_loads_a_stored_model_through_todays_serving_module(as_released, model):
    assert as_released(model)["loader"] == "orchestrator.inference.serving"


@pytest.mark.slow
def test_a_half_done_sweep_is_continued_by_its_command(as_released):
    trials = as_released("sweep_repeated")["trials"]
    assert [trial["status"] for trial in trials] == ["FINISHED"] * 3
    assert [trial["resumed_at_steps"] for trial in trials] == [None, "[10]", None]


def test_a_changed_or_missing_result_is_a_difference_and_an_added_one_is_not():
    released = {"curve": [[4, 0.5]], "label": "1"}
    assert not list(differences(released, {"curve": [[4, 0.50001]], "label": "1", "new": 2}))
    for changed in ({"curve": [[4, 0.51]]}, {"curve": [[4, 0.5], [4, 0.5]]}, {"label": 1}):
        assert len(list(differences(released, released | changed))) == 1
    assert list(differences(released, {"label": "1"})) == ["[curve] is gone"]
