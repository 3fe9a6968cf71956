import pytest
import yaml

from orchestrator.config.compose import compose
from orchestrator.jobs.sweeps.plan import SweepPlan
from orchestrator.jobs.sweeps.space import read_space

MODEL = "model=table_ensemble"
ENSEMBLE = ["+experiment=table", MODEL]


@pytest.mark.parametrize("experiment", ["+experiment=table", "+experiment=regression"])
def test_the_models_defaults_beat_the_experiments_in_either_order(experiment):
    config = compose([experiment, MODEL])
    assert config == compose([MODEL, experiment])
    assert config.optimizer["_target_"] == "keras.optimizers.AdamW"
    assert (config.optimizer["learning_rate"], config.schedule.kind) == (0.004, "cosine")
    assert (config.trainer.epochs, config.trainer.patience, config.trainer.batch_size) == (100, None, 64)


def test_other_models_keep_the_experiments_settings():
    config = compose(["+experiment=table", "model=mlp"])
    assert config.optimizer == {"_target_": "keras.optimizers.Adam", "learning_rate": 3e-3}
    assert (config.trainer.epochs, config.trainer.patience, config.data.validation_fraction) == (50, 10, 0.2)


def test_a_typed_key_wins_wherever_it_stands_and_leaves_the_other_defaults():
    typed = ["optimizer.learning_rate=0.5", "trainer.batch_size=7"]
    config = compose([*typed, *ENSEMBLE])
    assert config == compose([*ENSEMBLE, *typed])
    assert (config.optimizer["learning_rate"], config.trainer.batch_size) == (0.5, 7)
    assert config.optimizer["beta_2"] == 0.95


def test_a_length_in_steps_is_not_cut_short_by_the_models_epochs():
    trainer = compose([*ENSEMBLE, "trainer.max_steps=5000"]).trainer
    assert (trainer.epochs, trainer.max_steps) == (None, 5000)
    assert compose([*ENSEMBLE, "trainer.max_steps=5000", "trainer.epochs=7"]).trainer.epochs == 7


@pytest.mark.parametrize(
    "typed",
    ["optimizer=sgd", "optimizer=adam", "optimizer._target_=keras.optimizers.Lion", "schedule=plateau"],
)
def test_a_chosen_optimizer_or_schedule_is_what_it_is_with_any_model(typed):
    section = typed.partition("=")[0].partition(".")[0]
    ours, usual = compose([*ENSEMBLE, typed]), compose(["+experiment=table", typed])
    assert getattr(ours, section) == getattr(usual, section)


def test_the_users_experiment_file_wins(workdir):
    (workdir / "conf/experiment").mkdir(parents=True)
    (workdir / "conf/experiment/mine.yaml").write_text(
        "# @package _global_\n"
        "defaults: [table, override /model: table_ensemble, override /schedule: plateau]\n"
        "trainer: {epochs: 3}\n"
        "optimizer: {learning_rate: 0.25}\n"
    )
    config = compose(["+experiment=mine"])
    assert (config.trainer.epochs, config.trainer.max_steps, config.schedule.kind) == (3, None, "plateau")
    assert (config.optimizer["learning_rate"], config.trainer.batch_size) == (0.25, 64)


def test_the_printed_config_is_the_one_that_trains(cli):
    printed = yaml.safe_load(cli(*ENSEMBLE, "--cfg", "job").stdout)
    assert printed["optimizer"] == compose(ENSEMBLE).optimizer
    assert printed["trainer"]["batch_size"] == 64


def test_a_sweep_over_models_gives_each_its_defaults():
    swept = ["+experiment=table", "model=mlp,table_ensemble"]
    plan = SweepPlan.of(read_space(swept, None), None)
    assert [config.trainer.batch_size for config in plan.checked] == [32, 64]
