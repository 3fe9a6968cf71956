"""`trainer.monitor` and `trainer.max_minutes`."""

from pathlib import Path

import pytest

import orchestrator
from orchestrator.config.compose import compose
from orchestrator.engine.objective import Objective, directed
from orchestrator.errors import UserError
from tests.runs import SMALL, assert_same_run, curve, run_ids, run_info

HOOK = """
def wobble(evaluation):
    evaluation.log("wobble", [3, 1, 2, 4, 5, 0][round(evaluation.epoch) - 1])
"""
WOBBLE = [*SMALL, "trainer.epochs=6", "hooks=[scoring.wobble]", "schedule=plateau", "schedule.patience=1"]


def test_a_hooks_metric_picks_the_best_lowers_the_rate_stops_and_resumes(workdir, stop_early):
    Path("scoring.py").write_text(HOOK)
    overrides = [*WOBBLE, "trainer.monitor=wobble", "trainer.direction=min", "trainer.patience=2"]
    overrides += ["trainer.log_every=8", "checkpoint.every_steps=5"]
    stopped = stop_early(overrides, step=20)
    result = orchestrator.train(overrides)
    assert result.id == stopped
    assert (result.main_metric, result.higher_is_better) == ("wobble", False)
    assert (result.best_step, result.best_score, result.steps, result.stopped_by) == (16, 1, 32, "patience")
    rates = [rate for _, rate in curve(result.id, "train/learning_rate")]
    assert rates == pytest.approx([rates[0]] * 3 + [rates[0] / 2])
    assert orchestrator.load(result.id).step == 16
    assert_same_run(result, orchestrator.train(overrides))


def test_a_training_metric_needs_no_validation(workdir):
    overrides = ["data.validation_fraction=0", "trainer.monitor=train/loss", "trainer.direction=max"]
    result = orchestrator.train([*SMALL, *overrides])
    losses = dict(curve(result.id, "train/loss"))
    assert list(losses) == [10, 20]
    assert (result.best_step, result.best_score) == (10, losses[10])


def test_a_name_that_nothing_logs_is_refused_before_training(cli):
    done = cli(*SMALL, "trainer.monitor=val/acuracy")
    assert done.returncode == 2
    assert "Did you mean val/accuracy?" in done.stderr
    assert run_ids() == []


def test_a_name_that_no_hook_logs_is_refused_at_the_first_evaluation(cli):
    Path("scoring.py").write_text(HOOK)
    done = cli(*WOBBLE, "trainer.monitor=wobbel", "trainer.direction=min")
    assert done.returncode == 2
    assert "Did you mean wobble?" in done.stderr
    assert len(curve(run_ids()[0], "wobble")) == 1


@pytest.mark.parametrize(
    "override", ["trainer.monitor=test/loss", "trainer.direction=up", "trainer.max_minutes=0"]
)
def test_an_impossible_setting_is_refused(override):
    with pytest.raises(UserError, match=override):
        compose([override])


def test_the_direction_is_inferred_where_the_name_tells_and_asked_for_otherwise():
    main = Objective("val/mine", "min")
    known = {"val/auc": "max", "val/mean_io_u": "max", "val/log_loss": "min", "train/mine": "min"}
    assert {name: directed(name, None, main, "key").direction for name in known} == known
    with pytest.raises(UserError, match=r"trainer\.direction=max"):
        directed("val/previous", None, main, "trainer.direction")


def test_a_run_out_of_time_is_scored_and_goes_on_exactly_with_more(cli):
    done = cli(*SMALL, "trainer.max_minutes=1e-6")
    assert done.returncode == 0, done.stderr
    assert "trainer.max_minutes" in done.stdout
    run = run_info(run_ids()[0])
    assert (run.status, run.tags["stopped_early"], run.tags["best_step"]) == ("FINISHED", "time", "1")
    assert {"val/accuracy", "test/accuracy"} <= run.metrics.keys()
    refused = cli("resume", "last")
    assert refused.returncode == 2
    assert "To give it more" in refused.stderr
    assert cli("resume", "last", "trainer.max_minutes=null").returncode == 0
    run = run_info(run.id)
    assert "stopped_early" not in run.tags
    assert run.tags["weights_sha256"] == orchestrator.train(SMALL).weights_sha256
