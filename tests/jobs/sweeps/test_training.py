"""Sweeps with real trials."""

import json
import os
from pathlib import Path

import psutil
import pytest

from orchestrator.runs.open_run import stored_numerics
from orchestrator.runtime.devices.budget import usable_cores
from orchestrator.runtime.devices.runtime import kernels_in_use
from orchestrator.store.tracking import tags
from orchestrator.store.tracking.artifacts import fetch
from orchestrator.store.tracking.connection import open_store
from orchestrator.store.tracking.lookup import find_run
from tests.jobs.sweeps.processes import HELD, TINY, held_worker, start, trials_of_last_sweep
from tests.runs import curves


def test_a_grid_gives_finished_nested_runs_two_at_a_time(cli, workdir):
    done = cli("-m", *TINY, "optimizer.learning_rate=1e-3,3e-3", "seed=0,1", "search.parallel=2")
    assert done.returncode == 0, done.stderr
    parent, trials = trials_of_last_sweep()
    assert [run.name for run in trials] == [
        f"learning_rate={rate},seed={seed}" for rate in (0.001, 0.003) for seed in (0, 1)
    ]
    assert {run.status for run in (parent, *trials)} == {"FINISHED"}
    assert {run.tags[tags.THREADS] for run in trials} == {str(max(1, usable_cores() // 2))}
    at_once = (sum(other.start_time <= run.start_time < other.end_time for other in trials) for run in trials)
    assert max(at_once) == 2
    best = max(float(run.tags[tags.BEST_SCORE]) for run in trials)
    assert f"{best:.4f}" in done.stdout.splitlines()[1]
    assert "learning_rate" in fetch(open_store(), parent, "report.html").read_text("utf-8")
    assert {path.name for path in workdir.iterdir()} == {".orchestrator", "mlflow.db", "mlruns"}


@pytest.mark.slow
def test_a_trial_whose_worker_and_driver_are_killed_has_the_bits_of_the_same_run_alone(cli_process):
    command = ["-m", *HELD, "optimizer.learning_rate=0.001,0.002,1e30,0.003", "search.parallel=1"]
    Path("hold-0.002").touch()
    with start(*command) as driver:
        held_worker(driver).kill()
        held_worker(driver)
        started = psutil.Process(driver.pid).children(recursive=True)
        driver.kill()
    _, left = psutil.wait_procs(started, timeout=10)
    assert [process for process in left if process.status() != psutil.STATUS_ZOMBIE] == []
    Path("hold-0.002").unlink()
    again = cli_process(*command)
    assert again.returncode == 1
    assert "1 of 4 trials are done" in again.stderr
    parent, trials = trials_of_last_sweep()
    assert [run.status for run in (parent, *trials)] == ["FINISHED"] * 4 + ["FAILED"]
    for trial in trials[1:3]:  # one resumed twice, and one in a worker that had trained others
        assert cli_process(*json.loads(trial.tags[tags.OVERRIDES])).returncode == 0
        alone = find_run(open_store(), "last")
        assert alone.tags[tags.WEIGHTS_SHA256] == trial.tags[tags.WEIGHTS_SHA256]
        assert curves(alone.id) == curves(trial.id)
    assert min(json.loads(trials[1].tags[tags.RESUMED_AT])) > 0


@pytest.mark.slow
def test_a_resumed_trial_takes_back_its_kernels_and_a_new_one_does_not_get_them(cli_process):
    command = ["-m", *HELD, "optimizer.learning_rate=0.002,0.003", "search.parallel=1"]
    usual = {name: value for name, value in os.environ.items() if name != "TF_ENABLE_ONEDNN_OPTS"}
    if "oneDNN" not in kernels_in_use():
        pytest.skip("new runs do not use oneDNN on this machine")
    Path("hold-0.002").touch()
    with start(*command, env=usual | {"TF_ENABLE_ONEDNN_OPTS": "0"}) as driver:
        worker = held_worker(driver)
        driver.kill()
    psutil.wait_procs([worker], timeout=10)
    Path("hold-0.002").unlink()
    again = cli_process(*command, env=usual)
    assert again.returncode == 0, again.stderr
    _, (resumed, new) = trials_of_last_sweep()
    assert min(json.loads(resumed.tags[tags.RESUMED_AT])) > 0
    assert tags.NOT_BIT_EXACT not in resumed.tags
    assert "Eigen" in stored_numerics(open_store(), resumed).kernels
    assert "oneDNN" in stored_numerics(open_store(), new).kernels


@pytest.mark.slow
def test_a_pruned_trial_is_a_finished_run_with_a_tag(cli):
    assert cli("-m", *TINY, "search=asha", "optimizer.learning_rate=choice(1e-2)").returncode == 0
    assert cli("resume", "last", "optimizer.learning_rate=1e-7").returncode == 0
    _, (good, bad) = trials_of_last_sweep()
    assert (good.status, tags.PRUNED in good.tags, good.tags[tags.STEPS]) == ("FINISHED", False, "24")
    assert (bad.status, tags.PRUNED in bad.tags, bad.tags[tags.STEPS]) == ("FINISHED", True, "8")


@pytest.mark.slow
def test_replicated_trials_of_different_shapes_share_a_worker(cli):
    done = cli("-m", *TINY, "device.cpu_replicas=2", "model.hidden=[8],[4,4]", "search.parallel=1")
    assert done.returncode == 0, done.stderr
    assert all("2 replicas" in run.tags[tags.DEVICE] for run in trials_of_last_sweep()[1])


@pytest.mark.slow
def test_a_sweep_out_of_time_ranks_its_running_trial_by_the_monitor_and_resumes_with_the_next(cli):
    endless = [*TINY, "trainer.epochs=1000000", "trainer.monitor=loss", "trainer.jit=false"]
    done = cli("-m", *endless, "seed=0,1", "search.parallel=1", "search.max_minutes=1e-6")
    assert done.returncode == 0, done.stderr
    assert "no time for 1 trial" in done.stdout
    parent, (trial,) = trials_of_last_sweep()
    assert (parent.status, trial.status, trial.tags[tags.STOPPED_EARLY]) == ("FINISHED", "FINISHED", "time")
    assert (parent.tags[tags.MAIN_METRIC], parent.tags[tags.DIRECTION]) == ("val/loss", "minimize")
    assert parent.tags[tags.BEST_SCORE] == trial.tags[tags.BEST_SCORE]
    assert cli("resume", parent.id).returncode == 0
    assert [run.status for run in trials_of_last_sweep()[1]] == ["FINISHED"] * 2
