import pytest

from orchestrator.config.compose import compose
from orchestrator.config.identity import identify
from orchestrator.errors import UserError, did_you_mean


def refusal(*overrides):
    with pytest.raises(UserError) as error:
        compose(overrides)
    return str(error.value)


@pytest.mark.parametrize(
    ("key", "meant"),
    [
        *[(key, "optimizer.learning_rate") for key in ("optimizer.lr", "model.lr", "lr", "trainer.lr")],
        ("model.learning_rate", "optimizer.learning_rate"),
        ("optimizer.wd", "optimizer.weight_decay"),
        ("optimizer.betas", "optimizer.beta_1 and optimizer.beta_2"),
        ("optimizer.eps", "optimizer.epsilon"),
        *[(key, "trainer.epochs") for key in ("epochs", "model.epochs", "trainer.max_epochs")],
        ("data.batch_size", "trainer.batch_size"),
        ("trainer.gpus", "device.gpus"),
        ("model.loss", "task.loss"),
        ("task.standardise", "task.standardize"),
    ],
)
def test_a_hint_names_the_key_that_does_the_job(key, meant, workdir):
    assert refusal("task=regression", f"{key}=1").endswith(f"Did you mean {meant}?")


@pytest.mark.parametrize(
    "overrides", [["optimizer.rho=1"], ["optimizer=sgd", "optimizer.betas=1"], ["trainer.verbose=1"]]
)
def test_a_key_like_no_other_gets_its_sections_keys(overrides, workdir):
    assert f"Choose from: {overrides[-1].partition('.')[0]}." in refusal(*overrides)


def test_a_shared_prefix_is_no_likeness():
    assert did_you_mean("train/f1", ["train/mae"]) == "Choose from: train/mae."


def test_a_scaling_key_is_checked_and_its_default_is_the_same_run(workdir):
    assert "auto, true or false" in refusal("task=regression", "task.standardize=maybe")
    absent, auto, false = (
        identify(compose(["task=regression", *more]), "")
        for more in ([], ["task.standardize=auto"], ["task.standardize=false"])
    )
    assert absent == auto != false
