import csv
import io
import json
import shlex

import pytest

from orchestrator.reports.importance import importances
from orchestrator.store.tracking import tags


@pytest.fixture
def compared(cli):
    def run(*runs):
        result = cli("compare", *runs, "--json")
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    return run


def test_only_the_settings_that_differ_are_shown_beside_best_and_last_scores(cli, add_run):
    add_run("slow", (0.5, 0.7, 0.6), params={"optimizer.learning_rate": 0.001})
    add_run("quick", (0.5, 0.9, 0.8), params={"optimizer.learning_rate": 0.01})

    lines = cli("compare", "slow", "quick").stdout.splitlines()

    assert lines[0] == "2 runs on CPU. Scores are val/accuracy; higher is better."
    assert [line.split() for line in lines[2:5]] == [
        ["run", "learning_rate", "best", "last", "examples/s", "time"],
        ["quick", "0.01", "0.9000", "0.8000", "1k", "6.0", "s"],
        ["slow", "0.001", "0.7000", "0.6000", "1k", "6.0", "s"],
    ]


def test_a_sweeps_seeds_are_grouped_as_mean_and_spread(cli, compared, sweep):
    comparison = compared(sweep)

    assert comparison["settings"] == ["optimizer.learning_rate", "seed"]
    assert comparison["warnings"] == []
    best, other = comparison["groups"]
    assert best["settings"] == {"optimizer.learning_rate": "0.01", "seed": "0,1"}
    assert best["best"] == pytest.approx({"mean": 0.92, "deviation": 0.02 * 2**0.5})
    assert other["best"]["mean"] == pytest.approx(0.71)
    assert "0.9200 ±0.0283" in cli("compare", sweep).stdout
    rows = csv.DictReader(io.StringIO(cli("compare", sweep, "--csv").stdout))
    assert [(row["best"], row["seed"]) for row in rows] == [
        ("0.94", "1"),
        ("0.9", "0"),
        ("0.72", "1"),
        ("0.7", "0"),
    ]


def test_repeated_unfinished_and_diverged_runs_stay_out_of_a_groups_mean(compared, add_run):
    ids = [
        add_run("first", (0.8,)),
        add_run("second", (0.6,), params={"seed": 1}),
        add_run("first again", (0.8,)),
        add_run("killed", (0.1,), params={"seed": 2}, status="KILLED"),
        add_run("diverged", (0.99,), params={"seed": 3}, status="FAILED", more_tags={tags.DIVERGED: 11}),
    ]

    comparison = compared(*ids)

    assert [group["runs"] for group in comparison["groups"]] == [[ids[2]], ids[:2], [ids[3]], [ids[4]]]
    assert comparison["runs"][0]["best"] == 0.8


def test_a_setting_changed_on_resume_counts_with_its_new_value(compared, add_run):
    add_run("short")
    more_tags = {
        f"{tags.CHANGED_PREFIX}trainer.epochs": 9,
        tags.OVERRIDES: json.dumps(["data.path=내 자료.csv", "trainer.epochs=3"]),
        tags.THREADS: 2,
        tags.JIT: True,
    }
    add_run("extended", (0.99,), more_tags=more_tags)

    comparison = compared("short", "extended")

    assert [run["settings"] for run in comparison["runs"]] == [
        {"trainer.epochs": "9"},
        {"trainer.epochs": "3"},
    ]
    command = ["data.path=내 자료.csv", "trainer.epochs=9", "device.threads=2", "trainer.jit=true"]
    assert shlex.split(comparison["best"]["command"])[3:] == command


def test_runs_without_validation_are_compared_by_their_last_training_loss(compared, add_run):
    add_run("higher", (), metrics={"train/loss": [0.1, 0.5]})
    add_run("lower", (), metrics={"train/loss": [0.9, 0.2]})

    runs = compared("higher", "lower")["runs"]

    assert [(run["name"], run["metric"], run["last"]) for run in runs] == [
        ("lower", "train/loss", 0.2),
        ("higher", "train/loss", 0.5),
    ]


@pytest.mark.parametrize(
    ("metric", "ranking"),
    [("val/loss", [("dips", 1), ("falls", 2)]), ("train/loss", [("falls", 2), ("dips", 4)])],
)
def test_a_sweep_is_ranked_by_its_own_objective_as_its_driver_scored_it(compared, add_run, metric, ranking):
    objective = {tags.SWEEP: "identity", tags.MAIN_METRIC: metric, tags.DIRECTION: "minimize"}
    parent = {tags.PARENT: add_run("sweep", (), more_tags=objective)}
    add_run("falls", (0.9,), params={"model.units": 1}, metrics={metric: [3, 2]}, more_tags=parent)
    add_run("dips", (0.5,), params={"model.units": 2}, metrics={metric: [1, 4]}, more_tags=parent)

    assert [(run["name"], run["best"]) for run in compared("sweep")["runs"]] == ranking


@pytest.mark.parametrize(
    ("difference", "warning"),
    [
        ({"more_tags": {tags.DATA_FINGERPRINT: "other"}}, "different data"),
        ({"more_tags": {tags.VALIDATION_FINGERPRINT: "other"}}, "validated on different rows"),
        ({"more_tags": {tags.MAIN_METRIC: "val/rmse"}}, "different main metrics"),
        ({"hour": 0}, "All runs shared the machine"),
        ({"metrics": {"system/other_cpu_percent": [60, 50, 0]}}, "second shared the machine"),
    ],
)
def test_an_unfair_comparison_is_called_so(cli, compared, add_run, difference, warning):
    add_run("first")
    add_run("second", params={"seed": 1}, **difference)

    (given,) = compared("first", "second")["warnings"]

    assert warning in given
    assert warning in " ".join(cli("compare", "first", "second").stderr.split())


def test_runs_at_once_on_different_machines_are_a_fair_comparison(compared, add_run):
    add_run("first", hour=0, metrics={"system/other_cpu_percent": [90, 2, 3]})
    add_run("second", hour=0, more_tags={tags.HOST: "elsewhere"})

    assert compared("first", "second")["warnings"] == []


def test_importance_finds_a_weak_setting_beside_a_strong_one_and_none_in_many_values_alone():
    rates = [index / 40 for index in range(40)]
    settings = {
        "unrelated": [str(index * 17 % 40) for index in range(40)],
        "weak": ["relu", "tanh"] * 20,
        "strong": [str(rate) for rate in rates],
    }
    scores = [-((rate - 0.5) ** 2) + 0.03 * (index % 2) for index, rate in enumerate(rates)]

    shares = importances(settings, scores)

    assert list(shares) == ["strong", "weak", "unrelated"]
    assert shares["strong"] > 0.85
    assert 0.02 < shares["weak"] < 0.08
    assert shares["unrelated"] < 0.02
    assert set(importances(settings, [1.0] * 40).values()) == {0}


@pytest.mark.parametrize("count", [2, 6])
def test_many_differences_all_show_within_80_columns(cli, add_run, count):
    values = [
        {f"model.setting_{index}": f"value-{run}-{index}" for index in range(8)} for run in range(count)
    ]

    ids = [add_run(f"run-{run}", params=params) for run, params in enumerate(values)]
    output = cli("compare", *ids).stdout

    assert max(map(len, output.splitlines())) <= 80
    assert all(value in output for params in values for value in params.values())


def test_a_tie_for_the_best_score_is_said(cli, add_run):
    for name, score in (("a", 0.9), ("b", 0.9), ("c", 0.8)):
        add_run(name, (0.5, score), params={"optimizer.learning_rate": name})
    assert cli("compare", "a", "b", "c").stdout.rstrip().endswith("0.9000, tied with 1 other")
    assert "tied" not in cli("compare", "a", "c").stdout
