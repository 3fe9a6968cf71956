import pytest

from orchestrator.config.compose import compose
from orchestrator.errors import UserError
from orchestrator.jobs.sweeps.space import read_space, space_of_command


def values(text):
    [axis] = read_space([text], None).axes.values()
    return list(axis.values)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("seed=0,1,1", ["0", "1"]),
        ("seed=range(0,6,2)", ["0", "2", "4"]),
        ("optimizer.learning_rate=choice(1e-3,3e-3)", ["0.001", "0.003"]),
        ("model.dropout=range(0.1,0.35,0.1)", ["0.1", "0.2", "0.3"]),
        ("model.hidden=[8],[8,8]", ["[8]", "[8,8]"]),
        ("search_me=sort(2,1)", ["1", "2"]),
        ("device=glob(*pu,exclude=multi*)", ["cpu", "gpu"]),
    ],
)
def test_hydras_syntax_gives_the_values(text, expected):
    assert values(text) == expected


def test_korean_and_awkward_text_reach_the_config_as_typed():
    space = read_space(["data.path=a/year=2024.csv", "data.target=라벨,'질문, 답'", "notes=1.50"], None)
    configs = [compose(space.overrides(choices)) for choices in space.corners()]
    assert [config.data.target for config in configs] == ["라벨", "질문, 답"]
    assert (configs[0].data.path, configs[0].notes) == ("a/year=2024.csv", "1.50")


def test_the_command_line_wins_over_the_experiment_file(workdir):
    (workdir / "conf/experiment").mkdir(parents=True)
    (workdir / "conf/experiment/mine.yaml").write_text(
        "# @package _global_\nhydra:\n  sweeper:\n    params:\n"
        "      seed: 0,1\n      trainer.epochs: range(1,4)\n"
    )
    space = space_of_command(["+experiment=mine", "seed=5"], None)
    assert (list(space.axes), space.size) == (["trainer.epochs"], 3)
    assert "seed=5" in space.fixed


def test_trials_are_named_for_what_they_vary():
    space = read_space(
        ["optimizer.learning_rate=interval(0,1)", "trainer.patience=1,2", "schedule.patience=3,4"], None
    )
    choices = {"optimizer.learning_rate": "0.00123456", "trainer.patience": "1", "schedule.patience": "3"}
    assert space.name(choices) == "learning_rate=0.001235,trainer.patience=1,schedule.patience=3"


def test_an_interval_over_a_whole_number_key_gives_whole_numbers():
    assert read_space(["trainer.batch_size=interval(16,64)"], None).axes["trainer.batch_size"].integer


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("search=tpe,asha", "cannot differ"),
        ("tracking.uri=a,b", "cannot differ"),
        ("seed=range(3,0)", "no value"),
        ("seed=range(0,1000000000000)", "over 100,000"),
        ("seed=glob(*)", "not a config group"),
        ("model.dropout=interval(1,0)", "low end"),
        ("model.dropout=tag(log,interval(0,1))", "above 0"),
        ("model.dropout=tag(lgo,interval(0.1,1))", "only tag is log"),
    ],
)
def test_an_impossible_sweep_is_refused(text, words):
    with pytest.raises(UserError, match=words):
        read_space([text], None)
