"""Training settings that come with a model. They win over our experiments', and lose to the user's.

A model's YAML file cannot hold them, as Hydra composes the optimizer and the experiment after it.
"""

from collections.abc import Callable, Mapping

_DEFAULTS: Mapping[str, Mapping[str, object]] = {
    "table_ensemble": {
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
    },
}
_FINE_TUNING: Mapping[str, object] = {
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
    """The overrides that the chosen model brings, less those that the user's own settings replace.

    Args:
        choices: The option taken from each config group.
        users_keys: Gives the keys that the user typed, or wrote in a file.
    """
    if choices.get("model") == "pretrained":
        return _fine_tuning(choices, users_keys())
    defaults = _DEFAULTS.get(choices.get("model", ""))
    if not defaults:
        return []
    keys = users_keys() | {group for group, usual in _USUAL_CHOICES.items() if choices.get(group) != usual}
    if "model._target_" in keys:
        return []
    keys |= {_ALSO_REPLACED.get(key, key) for key in keys}
    if "trainer.max_steps" in keys:
        defaults = {**defaults, "trainer.epochs": "null"}
    return [f"{key}={value}" for key, value in defaults.items() if not _is_set(key, keys)]


def _fine_tuning(choices: Mapping[str, str], keys: set[str]) -> list[str]:
    """The rate stays with any optimizer: an experiment's own would ruin the encoder."""
    if "model._target_" in keys:
        return []
    keys = keys | {_ALSO_REPLACED.get(key, key) for key in keys}
    falling = {"schedule": "cosine"} if choices.get("schedule") == _USUAL_CHOICES["schedule"] else {}
    defaults = {
        **falling,
        **_FINE_TUNING,
        **(_FINE_TUNING_IMAGES if choices.get("data") in _IMAGE_DATA else {}),
    }
    if choices.get("task") == "pairs" and not keys & {
        "task",
        "task._target_",
        "data.target",
        "data.negatives",
    }:
        defaults["task"] = "retrieval"
    if defaults.get("task", choices.get("task")) == "retrieval":
        defaults["data.negatives"] = 0
    if "schedule.warmup_steps" in keys:
        del defaults["schedule.warmup_fraction"]
    if "trainer.max_steps" in keys and "trainer.epochs" not in keys:
        defaults["trainer.epochs"] = "null"
    return [f"{key}={value}" for key, value in defaults.items() if key not in keys]


def _is_set(key: str, keys: set[str]) -> bool:
    section = key.partition(".")[0]
    return key in keys or (section in _USUAL_CHOICES and section in keys)
