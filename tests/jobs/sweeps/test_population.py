"""Population-based training with real members, and the history that replays one."""

import json
import re
import shlex
from pathlib import Path

import psutil
import pytest

import orchestrator
from orchestrator.config.compose import compose
from orchestrator.engine.evaluation import Scorer
from orchestrator.errors import Stopped, UserError
from orchestrator.store.tracking import tags
from orchestrator.store.tracking.artifacts import fetch
from orchestrator.store.tracking.connection import open_store
from orchestrator.store.tracking.lookup import find_run
from tests.jobs.sweeps.processes import TINY, held_worker, start, trials_of_last_sweep
from tests.runs import SMALL, assert_resumes_exactly, assert_same_run, curve, curves

STEADY = [*SMALL, "schedule=constant", "trainer.log_every=4", "trainer.jit=false"]
POPULATION = [
    *["-m", *TINY, "model.hidden=[8]", "trainer.log_every=3", "search=pbt", "search.trials=3"],
    *["optimizer.learning_rate=0.004,0.01,1e30", "hooks=[holding.wait]", "checkpoint.every_steps=4"],
]
HALVING = """
def halve(evaluation):
    optimizer = next(iter(evaluation.task.optimizers.values()))
    if evaluation.step == 4:
        optimizer.learning_rate.assign(optimizer.learning_rate / 2)
"""


def rates_of(result):
    return [pytest.approx(rate) for _, rate in curve(result.id, "train/learning_rate")]


def test_a_rate_changes_at_its_step_even_after_a_hook_has_set_it_and_in_a_fork(cli):
    Path("halving.py").write_text(HALVING)
    history = "trainer.history=[{until:8,optimizer.learning_rate:0.01}]"
    hooked = ["hooks=[halving.halve]", "trainer.eval_every=4"]
    result = orchestrator.train([*STEADY, *hooked, "optimizer.learning_rate=0.002", history])
    assert rates_of(result) == [0.01, 0.005, 0.001, 0.001]
    assert cli("fork", result.id, "trainer.max_steps=20", "trainer.epochs=3").returncode == 0
    assert rates_of(find_run(open_store(), "last")) == [0.001]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("key", "first", "second"), [("optimizer.learning_rate", 0.01, 0.002), ("model.dropout", 0.1, 0.5)]
)
def test_a_history_has_the_bits_of_a_fork_with_the_new_value(cli, key, first, second):
    before = orchestrator.train([*STEADY, f"{key}={first}", "checkpoint.every_steps=5"])
    assert cli("fork", before.id, "--checkpoint", "10", f"{key}={second}").returncode == 0
    forked = find_run(open_store(), "last").tags[tags.WEIGHTS_SHA256]
    result = orchestrator.train([*STEADY, f"{key}={second}", f"trainer.history=[{{until:10,{key}:{first}}}]"])
    assert result.weights_sha256 == forked != before.weights_sha256


@pytest.mark.slow
def test_a_run_with_a_history_resumes_exactly(workdir):
    history = "trainer.history=[{until:5,optimizer.beta_1:0.5},{until:21,optimizer.beta_1:0.7}]"
    assert_resumes_exactly([*SMALL, "trainer.epochs=3", "optimizer.beta_1=0.9", history])


@pytest.mark.slow
def test_a_stop_while_the_last_step_of_a_period_is_evaluated_changes_nothing(workdir, monkeypatch):
    overrides = [*STEADY, "trainer.history=[{until:8,optimizer.learning_rate:0.01}]"]

    def stopped(*_):
        raise Stopped

    with monkeypatch.context() as patch, pytest.raises(Stopped):
        patch.setattr(Scorer, "gathered", stopped)
        orchestrator.train(overrides)
    assert_same_run(orchestrator.train(overrides), orchestrator.train(overrides))


@pytest.mark.parametrize(
    ("history", "message"),
    [
        ("[{until:5,seed:1}]", "seed cannot change"),
        ("[{until:5,model.dropout:1.5}]", "under 1"),
        ("[{until:5,optimizer.clipnorm:1}]", "no value after it"),
        ("[{until:9},{until:5}]", "rising steps"),
    ],
)
def test_a_bad_history_is_refused(workdir, history, message):
    with pytest.raises(UserError, match=message):
        compose([f"trainer.history={history}"])


def outcome():
    """Of the last sweep: each member's values, source, end, weights and curves."""
    _, runs = trials_of_last_sweep()
    numbers = {run.id: run.tags[tags.TRIAL] for run in runs}
    kept = (tags.DESCENDS_AT, tags.STEPS, tags.WEIGHTS_SHA256, tags.BEST_STEP)
    return {
        numbers[run.id]: (
            *(run.name, run.status, numbers.get(run.tags.get(tags.DESCENDS_FROM))),
            *map(run.tags.get, kept),
            curves(run.id),
        )
        for run in runs
    }


@pytest.mark.slow
def test_a_population_ends_alike_after_kills_and_an_heir_replays_as_one_run(cli_process):
    Path("hold-0.010").touch()
    with start(*POPULATION, "search.parallel=2") as driver:
        held_worker(driver).kill()
        held_worker(driver)
        started = psutil.Process(driver.pid).children(recursive=True)
        driver.kill()
    psutil.wait_procs(started, timeout=10)
    Path("hold-0.010").unlink()
    assert "Continuing the sweep" in cli_process(*POPULATION, "search.parallel=2").stderr
    after_kills = outcome()
    done = cli_process(*POPULATION, "search.parallel=1")
    assert outcome() == after_kills

    parent, runs = trials_of_last_sweep()
    assert done.returncode == 1  # as in any sweep where a trial has diverged
    assert sum(run.tags.get(tags.STEPS) == "24" for run in runs) >= 2
    assert "Lineage" in fetch(open_store(), parent, "report.html").read_text("utf-8")
    printed = shlex.split(re.search("as one run: python -m orchestrator (.*)", done.stdout)[1])
    best = open_store().get_run(parent.tags[tags.BEST_TRIAL])
    heirs = [run for run in runs if tags.DESCENDS_FROM in run.tags and run.status == "FINISHED"]
    heir = next(run for run in heirs if tags.PRUNED not in run.tags)
    for member, arguments in ((best, printed), (heir, json.loads(heir.tags[tags.OVERRIDES]))):
        assert cli_process(*arguments).returncode == 0
        alone = find_run(open_store(), "last")
        assert alone.tags[tags.WEIGHTS_SHA256] == member.tags[tags.WEIGHTS_SHA256]
        assert curves(alone.id) == curves(member.id)
