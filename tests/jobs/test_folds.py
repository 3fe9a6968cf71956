"""Cross-validation: the parent's scores and predictions, resuming, and sweeps over it."""

import csv
from pathlib import Path

import numpy as np
import psutil
import pytest

import orchestrator
from orchestrator.config.compose import compose
from orchestrator.data.columns.target import label_lists
from orchestrator.errors import Stopped, UserError
from orchestrator.inference.ensemble import majority
from orchestrator.inference.fold_runs import OUT_OF_FOLD, folds_of
from orchestrator.jobs.folds import finished_folds
from orchestrator.jobs.spec import JobSpec
from orchestrator.jobs.supervision import Controls
from orchestrator.jobs.sweeps.folds import run_folds_here
from orchestrator.store.tracking import tags
from orchestrator.store.tracking.artifacts import fetch
from orchestrator.store.tracking.connection import open_store
from orchestrator.store.tracking.lookup import find_run
from orchestrator.store.tracking.recorder import Recorder
from tests.jobs.sweeps.processes import HELD, held_worker, start, trials_of_last_sweep
from tests.runs import curve, run_info

TABLE = ["data.path=rows.csv", "data.folds=2", "trainer.epochs=3", "trainer.batch_size=16", "device=cpu"]
CLASSES = ["+experiment=table", *TABLE, "data.target=label"]
PRICES = ["+experiment=regression", *TABLE, "data.target=price"]
LAZY = """
class Rows:
    def __len__(self):
        return 40

    def __getitem__(self, index):
        return {"x": index * 37 % 41 / 7, "y": index % 2}
"""


@pytest.fixture(autouse=True)
def _rows(workdir):
    sizes = np.random.default_rng(0).uniform(1, 9, 80).round(2)
    lines = [f"{size},{100 + 3 * size:.1f},{'크다' if size > 5 else '작다'}" for size in sizes]
    Path("rows.csv").write_text("\n".join(["size,price,label", *lines]), "utf-8")


def folds(run_id):
    return folds_of(open_store(), run_info(run_id))


def out_of_fold(run_id):
    with fetch(open_store(), run_info(run_id), OUT_OF_FOLD).open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_the_parent_has_means_spreads_and_out_of_fold_predictions_and_averages_its_folds(cli):
    result = orchestrator.train([*CLASSES, "trainer.monitor=loss", "trainer.direction=max"])
    runs = folds(result.id)
    assert all(int(run.tags[tags.BEST_STEP]) < int(run.tags[tags.STEPS]) for run in runs)
    at_best = [dict(curve(run.id, "val/accuracy"))[int(run.tags[tags.BEST_STEP])] for run in runs]
    logged = run_info(result.id).metrics
    assert logged["val/accuracy"] == pytest.approx(np.mean(at_best))
    assert logged["val/accuracy_std"] == pytest.approx(np.std(at_best, ddof=1))
    assert result.best_score == pytest.approx(np.mean([float(run.tags[tags.BEST_SCORE]) for run in runs]))

    rows, model = out_of_fold(result.id), orchestrator.load("last")
    own = np.array([orchestrator.load(run.id).predict("rows.csv")["probability_크다"] for run in runs])
    held_out = own[[int(row["fold"]) for row in rows], np.arange(80)]
    assert [float(row["probability_크다"]) for row in rows] == pytest.approx(held_out, abs=1e-6)
    assert np.mean([row["prediction"] == row["target"] for row in rows]) == pytest.approx(np.mean(at_best))

    averaged = model.predict("rows.csv")
    assert averaged["probability_크다"] == pytest.approx(own.mean(axis=0), abs=1e-6)
    assert list(averaged["prediction"] == "크다") == list(own.mean(axis=0) > 0.5)
    assert model.evaluate()["val/loss"] == pytest.approx(logged["val/loss"])
    assert len(cli("predict", "last", "rows.csv").stdout.splitlines()) == 81
    for command in (
        ["fork", "last"],
        ["diagnose", "last"],
        [*CLASSES, f"init_from={result.name}"],
    ):
        done = cli(*command)
        assert done.returncode == 2
        assert runs[0].name in done.stderr
    assert orchestrator.load("best").predict("rows.csv")["probability_크다"] == pytest.approx(
        own.mean(axis=0), abs=1e-6
    )


@pytest.mark.slow
def test_stopped_folds_go_on_exactly_and_average_numbers_in_their_own_units(stop_early):
    overrides = [*PRICES, "checkpoint.every_steps=2"]
    stop_early(overrides, step=4)
    parent = find_run(open_store(), "last")
    with pytest.raises(UserError, match="0 of the 2 folds"):
        orchestrator.load("last")
    result = orchestrator.train(overrides)
    assert result.id == parent.id
    assert folds(result.id)[0].tags[tags.RESUMED_AT] == "[4]"
    own = [orchestrator.load(run.id).predict("rows.csv")["prediction"] for run in folds(result.id)]
    assert orchestrator.load(result.id).predict("rows.csv")["prediction"] == pytest.approx(
        np.mean(own, axis=0)
    )
    reference = orchestrator.train(overrides)
    assert (result.weights_sha256, result.best_score) == (reference.weights_sha256, reference.best_score)
    assert out_of_fold(result.id) == out_of_fold(reference.id)


@pytest.mark.parametrize("split", ["data.split_by=x", "data.folds=2"])
def test_a_source_that_is_read_as_needed_is_refused(cli, split):
    Path("lazy.py").write_text(LAZY)
    done = cli("prepare", "+experiment=table", "data.source=lazy.Rows", "data.target=y", split)
    assert done.returncode == 2
    assert f"{split.partition('=')[0]} cannot be used" in done.stderr


def test_folds_vote_on_pixels_and_words_and_the_earliest_breaks_a_tie():
    masks = np.array([[[[1, 1], [1, 7]]], [[[2, 1], [2, 8]]], [[[2, 3], [1, 9]]]])
    assert majority(list(masks)).tolist() == [[[2, 1], [1, 7]]]
    tags = [label_lists(["O", "X", "Y"], rows) for rows in ([[0, 1], [2]], [[1, 1], [0]], [[1, 2], [1]])]
    assert majority(tags).tolist() == [["X", "X"], ["Y"]]


@pytest.mark.slow
def test_a_folded_trial_reports_its_mean_after_each_fold_and_again_when_it_goes_on(cli):
    overrides = [*PRICES, "data.folds=3", "search=asha", "trainer.epochs=1"]
    reports = []

    def stop_once_then_prune_at_two(report):
        reports.append(report)
        if len(reports) == 1:
            raise Stopped
        return len(reports) == 3

    with Recorder.create(open_store(), "regression", None, {}) as sweep:
        spec = JobSpec(compose(overrides), parent=sweep.id, name="trial", overrides=overrides)
        with pytest.raises(Stopped):
            run_folds_here(spec, Controls(prune=stop_once_then_prune_at_two))
        result = run_folds_here(spec, Controls(prune=stop_once_then_prune_at_two))

    scores = [float(run.tags[tags.BEST_SCORE]) for run in finished_folds(open_store(), result.id)]
    assert len(scores) == 2
    means = [report.scores[report.main_metric] for report in reports]
    assert means == pytest.approx([scores[0], scores[0], np.mean(scores)])
    assert reports[0].step == reports[1].step < reports[2].step == result.steps
    assert (result.stopped_by, result.metrics[result.main_metric]) == ("pruning", means[-1])
    assert run_folds_here(spec).id == result.id
    assert cli("rerun", result.id).stdout.count("is bit-identical to trial-fold-") == 2


@pytest.mark.slow
def test_asha_prunes_a_folded_trial_and_ranks_the_others_by_their_whole_mean(cli):
    rates = "optimizer.learning_rate=3e-2,1e-7,1e-8"
    done = cli(
        "-m", *PRICES, rates, "search=asha", "search.reduction=2", "search.parallel=1", "search.seed=1"
    )
    assert done.returncode == 0, done.stderr
    sweep, trials = trials_of_last_sweep()
    pruned = [trial for trial in trials if tags.PRUNED in trial.tags]
    assert pruned
    assert all(len(finished_folds(open_store(), trial.id)) == 1 for trial in pruned)
    best = run_info(sweep.tags[tags.BEST_TRIAL])
    assert best.params["optimizer.learning_rate"] == "0.03"
    mean = np.mean([float(run.tags[tags.BEST_SCORE]) for run in folds(best.id)])
    assert float(sweep.tags[tags.BEST_SCORE]) == pytest.approx(mean)
    assert find_run(open_store(), "best").id == best.id
    compared = cli("compare", "last")
    assert compared.returncode == 0
    assert "warning" not in compared.stderr, compared.stdout + compared.stderr


@pytest.mark.slow
def test_folds_on_workers_resume_exactly_after_the_command_is_killed(cli):
    command = [*HELD, "data.folds=2", "optimizer.learning_rate=0.002", "search.parallel=1"]
    Path("hold-0.002").touch()
    with start(*command) as driver:
        held_worker(driver)
        started = psutil.Process(driver.pid).children(recursive=True)
        driver.kill()
    psutil.wait_procs(started, timeout=10)
    Path("hold-0.002").unlink()
    done = cli("resume", "last")
    assert done.returncode == 0, done.stderr
    assert "±" in done.stdout
    parent = find_run(open_store(), "last")
    first = folds(parent.id)[0]
    assert first.tags[tags.RESUMED_AT] not in ("[0]", "[]")
    reference = orchestrator.train([*command, f"device.threads={first.tags[tags.THREADS]}"])
    assert parent.tags[tags.WEIGHTS_SHA256] == reference.weights_sha256


@pytest.mark.slow
def test_a_sweep_over_folded_configs_ranks_by_the_mean(cli):
    done = cli("-m", *PRICES, "optimizer.learning_rate=1e-6,1e-2", "search.parallel=1")
    assert done.returncode == 0, done.stderr
    sweep, trials = trials_of_last_sweep()
    means = [np.mean([float(run.tags[tags.BEST_SCORE]) for run in folds(trial.id)]) for trial in trials]
    assert float(sweep.tags[tags.BEST_SCORE]) == pytest.approx(min(means))
    assert orchestrator.load("last").run_id == trials[np.argmin(means)].id
