"""A group's option on the command line takes effect whatever an experiment's file says, or is refused."""

import pytest
import yaml

from orchestrator.config.compose import compose
from orchestrator.errors import UserError
from orchestrator.jobs.sweeps.plan import SweepPlan
from orchestrator.jobs.sweeps.space import read_space

OWN = "+experiment=own"


@pytest.fixture
def write(workdir):
    def write(name, text):
        file = workdir / "conf" / f"{name}.yaml"
        file.parent.mkdir(parents=True, exist_ok=True)
        header = "# @package _global_\n" if name.startswith("experiment/") else ""
        file.write_text(header + text)

    return write


def test_a_sweep_over_models_in_a_new_project_trains_each(cli):
    cli("init", ".")
    plan = SweepPlan.of(read_space(["+experiment=mine", "model=mlp,cnn"], None), None)
    assert [config.model for config in plan.checked] == [
        compose(["model=mlp"]).model,
        compose(["model=cnn"]).model,
    ]
    assert plan.checked[1].hooks == ["mine.log_error_rate"]
    assert compose(["+experiment=mine"]).model["_target_"] == "mine.MyModel"
    assert compose(["+experiment=mine", "model=cnn", "model.dropout=0.5"]).model["dropout"] == 0.5
    assert compose(["+experiment=mine", "model=table_ensemble"]).trainer.batch_size == 64
    printed = yaml.safe_load(cli("+experiment=mine", "model=cnn", "--cfg", "job").stdout)
    assert printed["model"] == plan.checked[1].model


@pytest.mark.parametrize(
    ("file", "choice"),
    [
        ("optimizer: {_target_: keras.optimizers.Lion, beta_1: 0.8}", "optimizer=sgd"),
        (
            "task: {_target_: orchestrator.tasks.regression.Regression, standardize: true}",
            "task=classification",
        ),
        ("model: {hidden: [7]}", "model=deep_mlp"),
        ("model: {cell: gru}", "model=lstm"),
        ("schedule: {kind: cosine}", "schedule=constant"),
        ("device: {kind: gpu}", "device=cpu"),
        ("search: {kind: tpe}", "search=random"),
        ("data: {source: mnist}", "data=digits"),
    ],
)
@pytest.mark.slow
def test_a_typed_choice_wins_over_the_experiments_keys(write, file, choice):
    write("experiment/own", file)
    group = choice.partition("=")[0]
    assert getattr(compose([OWN, choice]), group) == getattr(compose([choice]), group)


@pytest.mark.slow
def test_the_experiments_other_settings_stay(write):
    write("experiment/own", "model: {hidden: [7], dropout: 0.4}\noptimizer: {learning_rate: 0.5}")
    assert compose([OWN, "model=mlp"]) == compose([OWN])
    config = compose([OWN, "model=deep_mlp", "optimizer=sgd"])
    assert (config.model["dropout"], config.optimizer["learning_rate"]) == (0.4, 0.5)


@pytest.mark.slow
def test_the_users_own_options_win_over_our_experiment(write):
    write("optimizer/slow", "_target_: keras.optimizers.Adam\nlearning_rate: 1.0e-5")
    assert compose(["+experiment=digits", "optimizer=slow"]).optimizer["learning_rate"] == 1e-5


@pytest.mark.slow
def test_data_that_the_experiment_replaces_by_other_rows_is_refused(write):
    write("experiment/own", "defaults: [override /data: images]\ndata: {path: photos}")
    with pytest.raises(UserError, match=r"experiment/own\.yaml names other rows in data\.path"):
        compose([OWN, "data=mnist"])
    assert compose([OWN, "data=mnist", "data.path=null"]).data == compose(["data=mnist"]).data
    assert compose([OWN, "data=table"]).data.path == "photos"


def test_two_typed_choices_that_contradict_each_other_are_refused(workdir):
    with pytest.raises(UserError, match="optimizer=sgd cannot take effect"):
        compose(["optimizer=sgd", "optimizer._target_=keras.optimizers.Lion"])
