"""Training settings that come with a model. They win over our experiments', and lose to the user's.

A model's YAML file cannot hold them, as Hydra composes the optimizer and the experiment after it.
"""

from collections.abc import Callable, Mapping

_DEFAULTS: Mapping[str, Mapping[str, object]] = {
    "table_ensemble": {
        "optimizer": "adamw",
        "optimizer.learning_rate": 0.02,
        "optimizer.weight_decay": 0.1,
        "optimizer.beta_2": 0.95,
        "schedule": "cosine",
        "schedule.warmup_steps": 50,
        "trainer.epochs": "null",
        "trainer.max_steps": 2000,
        "trainer.batch_size": 256,
        "trainer.eval_every": 100,
        "trainer.patience": "null",
        "data.validation_fraction": 0.1,
    },
}
# Also set aside by a user's key: SGD is not given Adam's arguments, nor a count of epochs our step limit.
_ALSO_REPLACED = {
    "optimizer._target_": "optimizer",
    "schedule.kind": "schedule",
    "trainer.epochs": "trainer.max_steps",
}
_USUAL_CHOICES = {"optimizer": "adam", "schedule": "constant"}


def model_overrides(choices: Mapping[str, str], users_keys: Callable[[], set[str]]) -> list[str]:
    """The overrides that the chosen model brings, less those that the user's own settings replace.

    Args:
        choices: The option taken from each config group.
        users_keys: Gives the keys that the user typed, or wrote in a file.
    """
    defaults = _DEFAULTS.get(choices.get("model", ""))
    if not defaults:
        return []
    keys = users_keys() | {group for group, usual in _USUAL_CHOICES.items() if choices.get(group) != usual}
    if "model._target_" in keys:
        return []
    keys |= {_ALSO_REPLACED.get(key, key) for key in keys}
    return [f"{key}={value}" for key, value in defaults.items() if not _is_set(key, keys)]


def _is_set(key: str, keys: set[str]) -> bool:
    section = key.partition(".")[0]
    return key in keys or (section in _USUAL_CHOICES and section in keys)
