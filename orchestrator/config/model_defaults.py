"""Training settings that come with a model. They win over our experiments', and lose to the user's.

A model's YAML file cannot hold them, as Hydra composes the optimizer and the experiment after it.
"""

from collections.abc import Callable, Mapping

_TABLE_ENSEMBLE = {
    "optimizer": "adamw",
    "optimizer.learning_rate": 0.004,
    "optimizer.weight_decay": 0.05,
    "optimizer.beta_2": 0.95,
    "schedule": "cosine",
    "schedule.warmup_steps": 50,
    "trainer.epochs": 100,
    "trainer.batch_size": 64,
    "trainer.patience": "null",
    "data.validation_fraction": 0.1,
}
_FINE_TUNING = {
    "optimizer.learning_rate": 5e-5,
    "schedule.warmup_fraction": 0.1,
    "trainer.epochs": 3,
    "trainer.batch_size": 32,
    "trainer.jit": "false",
    "checkpoint.every_seconds": 120,
    "data.max_tokens": "null",
}
_FINE_TUNING_IMAGES = {"optimizer.learning_rate": 5e-4, "model.head_rate": 5.0}
_IMAGE_DATA = ("images", "cifar10", "mnist", "fashion_mnist", "digits")
# Also set aside by a user's key: SGD is not given Adam's arguments.
_ALSO_REPLACED = {
    "optimizer._target_": "optimizer",
    "schedule.kind": "schedule",
}
_USUAL_CHOICES = {"optimizer": "adam", "schedule": "constant"}


def model_overrides(choices: Mapping[str, str], users_keys: Callable[[], set[str]]) -> list[str]:
    """Return the overrides that the chosen model brings, less those that the user's own settings replace.

    Args:
        choices: The option taken from each config group.
        users_keys: Gives the keys that the user typed, or wrote in a file.
    """
    defaults_for = _DEFAULTS.get(choices.get("model", ""))
    if not defaults_for:
        return []
    keys = users_keys()
    if "model._target_" in keys:
        return []
    keys = keys | {_ALSO_REPLACED.get(key, key) for key in keys}
    defaults = defaults_for(choices, keys)
    if "trainer.max_steps" in keys:
        defaults["trainer.epochs"] = "null"
    return [f"{key}={value}" for key, value in defaults.items() if key not in keys]


def _table_ensemble(choices: Mapping[str, str], keys: set[str]) -> dict[str, object]:
    """Return the defaults, but none for an optimizer or a schedule that the user chose."""
    chosen = {
        group for group, usual in _USUAL_CHOICES.items() if group in keys or choices.get(group) != usual
    }
    return {key: value for key, value in _TABLE_ENSEMBLE.items() if key.partition(".")[0] not in chosen}


def _fine_tuning(choices: Mapping[str, str], keys: set[str]) -> dict[str, object]:
    """Return the defaults. The rate stays with any optimizer, as an experiment's would ruin the encoder."""
    defaults: dict[str, object] = {}
    if choices.get("schedule") == _USUAL_CHOICES["schedule"]:
        defaults["schedule"] = "cosine"
    defaults |= _FINE_TUNING
    if choices.get("data") in _IMAGE_DATA:
        defaults |= _FINE_TUNING_IMAGES
    task = choices.get("task")
    if task == "pairs" and keys.isdisjoint(["task", "task._target_", "data.target", "data.negatives"]):
        task = defaults["task"] = "retrieval"
    if task == "retrieval":
        defaults["data.negatives"] = 0
    if "schedule.warmup_steps" in keys:
        del defaults["schedule.warmup_fraction"]
    return defaults


_DEFAULTS = {"table_ensemble": _table_ensemble, "pretrained": _fine_tuning}
