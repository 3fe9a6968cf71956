"""A sweep calls a trial the best only if all of them are scored alike."""

from pathlib import Path

import pytest

from orchestrator.errors import UserError
from orchestrator.jobs.sweeps.comparable import (
    require_one_validation_share,
    require_usable_scores,
    why_unranked,
)
from orchestrator.jobs.sweeps.data import SharedData
from orchestrator.jobs.sweeps.plan import SweepPlan
from orchestrator.jobs.sweeps.space import read_space
from orchestrator.store.tracking.connection import open_store

TABLE = ["+experiment=table", "data.path=boats.csv", "data.inputs=[length]", "data.target=kind"]
OTHER_ROWS = "the trials are scored on different rows"


@pytest.fixture
def data(workdir):
    for name, first in (("boats.csv", 0), ("ships.csv", 100)):
        rows = [f"{first + n * 7 % 40},{n % 9},{'ab'[n % 2]},{'xy'[n % 3 == 0]}" for n in range(40)]
        Path(name).write_text("\n".join(["length,width,kind,flag", *rows]))
    return SharedData(open_store())


def plan_of(*overrides):
    swept = {text.partition("=")[0] for text in overrides}
    fixed = [text for text in TABLE if text.partition("=")[0] not in swept]
    return SweepPlan.of(read_space([*fixed, *overrides], None), None)


@pytest.mark.parametrize(
    ("swept", "metric", "reason"),
    [
        ("data.path=boats.csv,ships.csv", "val/accuracy", OTHER_ROWS),
        ("data.validation_fraction=0.2,0.4", "val/accuracy", OTHER_ROWS),
        ("data.target=kind,flag", "val/accuracy", "the trials differ in data.target"),
        ("task.loss=hinge,poisson", "val/loss", "the trials differ in task.loss"),
        ("task.loss=hinge,poisson", "val/accuracy", None),
        ("data.path=boats.csv,ships.csv", "throughput/examples_per_s", None),
        ("seed=0,1", "val/loss", None),
        ("data.inputs=[length],[length,width]", "val/loss", None),
    ],
)
def test_only_what_changes_the_meaning_of_the_score_stops_the_ranking(data, swept, metric, reason):
    assert why_unranked(plan_of(swept), data, metric) == reason


def test_a_search_that_follows_the_scores_refuses_those_that_do_not_compare(data):
    with pytest.raises(UserError, match=r"search=tpe compares scores, but .* data\.target"):
        require_usable_scores(plan_of("search=tpe", "data.target=kind,flag"), data)


def test_models_must_be_given_one_validation_share(data):
    with pytest.raises(UserError, match=r"data\.validation_fraction=0\.2"):
        require_one_validation_share(plan_of("model=mlp,table_ensemble"), data)
    plan = plan_of("model=mlp,table_ensemble", "data.validation_fraction=0.2")
    require_one_validation_share(plan, data)
    assert why_unranked(plan, data, "val/accuracy") is None


@pytest.mark.slow
def test_a_sweep_loses_its_best_trial_when_it_is_given_another_target(cli, data):
    small = ["trainer.epochs=1", "trainer.jit=false", "device=cpu", "search.parallel=1"]
    first = cli("-m", *TABLE, *small, "seed=0,1")
    assert "  best  val/accuracy" in first.stdout, first.stderr

    second = cli("resume", "last", "data.target=kind,flag")
    assert second.returncode == 0, second.stderr
    assert "  best  " not in second.stdout
    assert "None is called the best, because the trials differ in data.target." in second.stdout
    assert [line.split()[0] for line in second.stdout.splitlines()[1:5]] == ["0", "1", "2", "3"]
    refused = cli("predict", "last", "boats.csv")
    assert refused.returncode == 2
    assert "has no best trial" in refused.stderr
