"""Runs, an export and a sweep that version 0.1.0 stored predict as they did, and train on."""

import numpy as np
import pytest

import orchestrator
from tests.release.comparison import differences
from tests.release.project import SWEEP_NAME, json_of, output_of, recorded, run_named, unpack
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


@pytest.fixture
def goes_on(cli, cli_process):
    """Do one of the `USES` that trains. It must end as under the release, whatever the curves' values."""
    unpack()

    def check(name):
        found = USES[name](cli_process if name in NEED_A_PROCESS else cli)
        assert not list(differences(without_values(RELEASED[name]), without_values(found)))
        return found

    return check


def without_values(outcome):
    if "trials" in outcome:
        return {"trials": list(map(without_values, outcome["trials"])), "first": outcome["started_before"]}
    steps = {name: [step for step, _ in curve] for name, curve in outcome["curves"].items()}
    return outcome | {"curves": steps}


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
def test_a_run_killed_in_mid_epoch_goes_on_with_its_hooks_state(goes_on, how):
    found = goes_on(how)
    assert "version 0.1.0" in run_named("killed").data.tags["not_bit_exact"]
    assert (found["status"], found["resumed_at_steps"]) == ("FINISHED", "[10]")
    losses, sums = (dict(found["curves"][name]) for name in ("val/loss", "val/loss_so_far"))
    assert sums[18] == pytest.approx(sum(losses.values()))


@pytest.mark.parametrize("run", ["binary", "rescaled", *map(slow, ["text", "chatbot", "price", "replicas"])])
def test_a_finished_run_is_extended_and_says_that_it_is_not_exact(goes_on, run):
    assert "not_bit_exact" in goes_on(f"extended {run}")["tags"]


@pytest.mark.slow
def test_an_extended_run_keeps_the_scaling_of_its_weights(goes_on):
    found = dict(goes_on("extended rescaled")["curves"]["val/loss"])
    assert found == pytest.approx(dict(RELEASED["extended rescaled"]["curves"]["val/loss"]), rel=1e-3)
    assert run_named("rescaled").data.tags["changed.task.scale_images"] == "true"


@pytest.mark.slow
def test_a_run_that_goes_on_under_a_corrected_rule_predicts_under_it_too(goes_on, cli):
    goes_on("extended binary")
    tags = run_named("binary").data.tags
    last = run_named("binary").data.metrics["val/rmse"]
    scores = json_of(cli, "evaluate", "binary", "--checkpoint", "last")["metrics"]
    assert "own units" in tags["orchestrator.scaling"]
    assert scores["val/rmse"] == pytest.approx(last)


@pytest.mark.parametrize("run", [slow("killed"), "binary"])
def test_a_fork_goes_on_with_its_parents_scaling(goes_on, run):
    goes_on(f"forked {run}")
    assert run_named("fork").data.params["task.scale_numbers"] == "True"


@pytest.mark.slow
@pytest.mark.parametrize("run", ["binary", "rescaled", "exported"])
def test_a_stored_model_is_built_anew_from_its_run_and_from_its_export(cli, run):
    unpack()
    output_of(cli, "export", run, "again")
    # Each is built and then compared with the stored graph.
    from_run = orchestrator.load(run).keras_model().get_weights()
    from_export = orchestrator.load("again").keras_model().get_weights()
    assert all(map(np.array_equal, from_run, from_export))


@pytest.mark.slow
def test_a_rerun_names_the_corrected_rules_among_its_differences(cli):
    unpack()
    done = cli("rerun", "binary")
    assert done.returncode == 3
    assert "version 0.1.0" in done.stdout + done.stderr


@pytest.mark.parametrize("run", [slow("killed"), "text", slow("price")])
def test_a_stored_run_is_exported(as_released, run):
    as_released(f"exported {run}")


@pytest.mark.parametrize("model", ["served_export", "served_run"])
def test_mlflow_loads_a_stored_model_through_todays_serving_module(as_released, model):
    assert as_released(model)["loader"] == "orchestrator.inference.serving"


@pytest.mark.slow
def test_a_half_done_sweep_is_continued_by_its_command(goes_on):
    trials = goes_on("sweep_repeated")["trials"]
    assert [trial["status"] for trial in trials] == ["FINISHED"] * 3
    assert [trial["resumed_at_steps"] for trial in trials] == [None, "[10]", None]
    assert ["not_bit_exact" in trial["tags"] for trial in trials] == [False, True, False]


def test_a_changed_or_missing_result_is_a_difference_and_an_added_one_is_not():
    released = {"curve": [[4, 0.5]], "label": "1"}
    assert not list(differences(released, {"curve": [[4, 0.50001]], "label": "1", "new": 2}))
    for changed in ({"curve": [[4, 0.51]]}, {"curve": [[4, 0.5], [4, 0.5]]}, {"label": 1}):
        assert len(list(differences(released, released | changed))) == 1
    assert list(differences(released, {"label": "1"})) == ["[curve] is gone"]
