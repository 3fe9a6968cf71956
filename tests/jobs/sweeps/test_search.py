import math
from statistics import mean

import pytest

from orchestrator.config.placement import SearchSettings
from orchestrator.engine.objective import Objective
from orchestrator.errors import UserError
from orchestrator.jobs.sweeps.search import open_search, planned_trials
from orchestrator.jobs.sweeps.space import read_space
from orchestrator.jobs.sweeps.trials import TrialRecord, choose_objective, ranked

LOSS = Objective("val/loss", "min")
LOGGED = ["val/accuracy", "val/loss", "val/mine", "throughput/examples_per_s"]
RATE = "optimizer.learning_rate"
INTERVAL = f"{RATE}=tag(log,interval(1e-5,1))"


def distance(choices):
    return abs(math.log10(float(choices[RATE])) + 3)


def search_through(settings, overrides, count, reopen=False, history=()):
    """Run made-up trials of 9 evaluations. With `reopen`, the search is rebuilt at every chance."""
    space, trials = read_space(overrides, None), list(history)
    search = open_search(settings, space, trials, LOSS)
    while len(trials) < count and (choices := search.propose(len(trials))):
        trial = TrialRecord(len(trials), choices, "running")
        trials.append(trial)
        while trial.state == "running":
            search = open_search(settings, space, trials, LOSS) if reopen else search
            trial.steps += 1
            trial.score = distance(choices) + 1 / trial.steps
            trial.evaluations.append((trial.steps, trial.score))
            prune = search.should_prune(trial, LOSS)
            trial.state = "finished" if trial.steps == 9 else "pruned" if prune else "running"
        search.note_end(trial, LOSS)
    return trials


@pytest.mark.parametrize("kind", ["random", "tpe", "asha"])
def test_a_search_rebuilt_from_its_records_goes_on_as_if_uninterrupted(kind):
    arguments = SearchSettings(kind), [INTERVAL, "seed=range(0,5)", "model=mlp,cnn"], 13
    assert search_through(*arguments, reopen=True) == search_through(*arguments)


def test_the_searchs_seed_changes_the_draws():
    first, second = (search_through(SearchSettings("random", seed=seed), [INTERVAL], 3) for seed in (0, 1))
    assert first != second


def test_tpe_moves_towards_good_values():
    random, tpe = (search_through(SearchSettings(kind), [INTERVAL], 50)[25:] for kind in ("random", "tpe"))
    by_chance, learned = (mean(distance(trial.choices) for trial in trials) for trials in (random, tpe))
    assert learned < 0.7 * by_chance


def test_asha_prunes_most_trials_and_keeps_the_best():
    trials = search_through(SearchSettings("asha"), [INTERVAL], 27)
    assert sum(trial.steps for trial in trials) < 0.45 * 27 * 9
    assert min(trials, key=lambda trial: distance(trial.choices)).state == "finished"


def test_grace_and_reduction_set_where_asha_decides():
    trials = search_through(SearchSettings("asha", grace=2, reduction=2), [INTERVAL], 27)
    assert {2, 4} <= {trial.steps for trial in trials} <= {2, 4, 8, 9}


@pytest.mark.parametrize("kind", ["grid", "random", "tpe", "asha"])
def test_no_config_is_tried_twice_and_a_finite_space_ends(kind):
    trials = search_through(SearchSettings(kind), [f"{RATE}=1e-4,1e-3,1e-2", "seed=range(0,5)"], 99)
    assert len(trials) == len({tuple(trial.choices.values()) for trial in trials}) == 15


def test_history_outside_a_narrowed_interval_does_no_harm():
    history = search_through(SearchSettings("tpe"), [INTERVAL], 12)
    later = search_through(SearchSettings("tpe"), [f"{RATE}=interval(1e-4,1e-2)"], 20, history=history)[12:]
    assert all(1e-4 <= float(trial.choices[RATE]) <= 1e-2 for trial in later)


def test_a_grid_over_an_interval_is_refused_with_the_way_out():
    with pytest.raises(UserError, match="search=random"):
        planned_trials(SearchSettings(), read_space([INTERVAL], None))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, ("val/accuracy", "max")),
        ({"metric": "loss"}, ("val/loss", "min")),
        ({"metric": "throughput/examples_per_s"}, ("throughput/examples_per_s", "max")),
        ({"metric": "mine", "direction": "min"}, ("val/mine", "min")),
    ],
)
def test_the_objective_is_the_tasks_unless_another_is_named(settings, expected):
    main = Objective("val/accuracy", "max")
    assert choose_objective(SearchSettings(**settings), main, LOGGED) == Objective(*expected)


def test_a_metric_of_unknown_direction_is_not_guessed():
    with pytest.raises(UserError, match=r"search\.direction"):
        choose_objective(SearchSettings(metric="mine"), LOSS, LOGGED)


def test_a_failed_or_pruned_trial_never_ranks_above_a_finished_one():
    outcomes = [("failed", 0.0), ("pruned", 0.1), ("finished", 0.9), ("finished", 0.5)]
    trials = [TrialRecord(number, {}, state, score=score) for number, (state, score) in enumerate(outcomes)]
    assert [trial.number for trial in ranked(trials, LOSS)] == [3, 2, 1, 0]
