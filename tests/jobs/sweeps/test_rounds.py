"""The rules of population-based training, without any training."""

import pytest

from orchestrator.config.placement import SearchSettings
from orchestrator.engine.objective import Objective
from orchestrator.errors import UserError
from orchestrator.jobs.sweeps.plan import SweepPlan, widened
from orchestrator.jobs.sweeps.record import SweepRecord
from orchestrator.jobs.sweeps.rounds import perturbed, replacements, round_ends, standing
from orchestrator.jobs.sweeps.space import SearchAxis, read_space
from orchestrator.jobs.sweeps.trials import TrialRecord

RATE = "optimizer.learning_rate"
RATES = f"{RATE}=tag(log,interval(1e-4,1e-1))"


def plan_of(*overrides):
    return SweepPlan.of(read_space(["search=pbt", *overrides], None), None)


def members_scoring(*scores):
    """None is a member that has not reached the round's end."""
    return [
        TrialRecord(number, {RATE: f"0.00{number + 1}"}, paused_at=10, evaluations=[(5, -score), (10, score)])
        if score is not None
        else TrialRecord(number, {RATE: "0.1"}, "failed", evaluations=[(5, 99.0)])
        for number, score in enumerate(scores)
    ]


def replaced(members, direction="max", **settings):
    able = standing(members, 10, Objective("val/score", direction))
    return replacements(SearchSettings("pbt", **settings), read_space([RATES], None), members, able, 10)


@pytest.mark.parametrize(
    ("rounds", "total", "every", "ends"),
    [(None, 25, 10, [10, 20, 25]), (3, 100, 10, [30, 60, 100]), (None, 40, 2, list(range(4, 41, 4)))],
)
def test_rounds_end_at_evaluations(rounds, total, every, ends):
    assert round_ends(rounds, total, every) == ends


def test_more_rounds_than_evaluations_are_refused():
    with pytest.raises(UserError, match="eval_every=8"):
        round_ends(5, 40, 10)


@pytest.mark.parametrize(("direction", "worse", "better"), [("max", {1, 4}, {3, 6}), ("min", {3, 6}, {1, 4})])
def test_the_worst_at_the_rounds_end_take_from_the_best(direction, worse, better):
    changes = replaced(members_scoring(5, 1, 4, 9, 2, 6, 8, 3), direction)
    assert {change.worse.number for change in changes} == worse
    for change in changes:
        assert change.better.number in better
        ratio = float(change.choices[RATE]) / float(change.better.choices[RATE])
        assert ratio in (pytest.approx(1.25), pytest.approx(0.8))


def test_the_seed_and_not_the_order_of_the_members_decides():
    members = members_scoring(5, 1, 4, 9, 2, 6, 8, 3)
    assert replaced(members) == replaced(members[::-1])
    assert any(replaced(members, seed=seed) != replaced(members) for seed in (1, 2, 3))


def test_the_share_and_the_factor_are_those_asked_for():
    changes = replaced(members_scoring(4, 3, 2, 1), replace=0.5, factor=2)
    assert [change.worse.number for change in changes] == [2, 3]
    assert {float(one.choices[RATE]) / float(one.better.choices[RATE]) for one in changes} <= {0.5, 2}


def test_all_members_that_failed_are_replaced_and_none_is_a_source():
    changes = replaced(members_scoring(None, 1, None, None))
    assert [(change.worse.number, change.better.number) for change in changes] == [(0, 1), (2, 1), (3, 1)]


def test_an_heir_keeps_away_from_values_that_have_diverged():
    members, space = members_scoring(2, 1), read_space([f"{RATE}=0.0001,0.001,0.002"], None)
    for seed in range(6):
        (change,) = replacements(
            SearchSettings("pbt", seed=seed), space, members, members, 10, [{RATE: "0.002"}]
        )
        assert change.choices == {RATE: "0.0001"}


@pytest.mark.parametrize(
    ("key", "axis", "value", "down", "up"),
    [
        (RATE, SearchAxis(bounds=(0.001, 0.1)), "0.08", "0.04", "0.1"),
        (RATE, SearchAxis(bounds=(0.001, 0.1)), "0.1", "0.05", "0.05"),
        (RATE, SearchAxis(values=("0.1", "1e-05", "0.01")), "0.01", "1e-05", "0.1"),
        ("optimizer.momentum", SearchAxis(bounds=(0, 0.99)), "0.9", "0.8", "0.95"),
        ("optimizer.momentum", SearchAxis(bounds=(0, 0.99)), "0.5", "0.75", "0.75"),
    ],
)
def test_a_value_moves_within_its_axis(key, axis, value, down, up):
    assert [perturbed(key, axis, value, 2, upward) for upward in (False, True)] == [down, up]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.hidden=[8],[16]"], "model.hidden cannot change"),
        ([RATES, "trainer.batch_size=16,32"], "trainer.batch_size cannot change"),
        (["model.dropout=0,0.5"], "above 0"),
        ([RATES, "search.max_minutes=5"], "depend on timing"),
        ([RATES, "data.folds=3"], "data.folds"),
        ([RATES, "search.trials=1"], "two members"),
    ],
)
def test_what_a_population_cannot_train_is_refused_at_the_start(workdir, overrides, message):
    with pytest.raises(UserError, match=message):
        plan_of(*overrides)


def test_a_population_keeps_its_threads_its_choice_of_xla_and_its_size(workdir):
    plan = plan_of(RATES, "trainer.jit=auto")
    assert (plan.size, plan.shared.device.threads, plan.shared.trainer.jit) == (8, 1, False)
    with pytest.raises(UserError, match="another sweep"):
        widened(plan.space, ["search.trials=9"], None)


def test_a_members_record_is_read_back_with_its_source(tmp_path):
    record, trials = SweepRecord(tmp_path), [TrialRecord(0, {}), TrialRecord(1, {}, source=0, since=10)]
    for trial in trials:
        record.save_trial(trial)
    assert record.trials() == trials
