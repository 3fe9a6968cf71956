"""Checks of the sections that name a class by `_target_`, made without importing that class."""

import contextlib
import math
import re
from collections.abc import Collection
from typing import Any

import yaml

from orchestrator.config.checks import require
from orchestrator.config.hints import key_hint
from orchestrator.config.schema import OPEN_SECTIONS, Config, schema_keys, type_in_words, wrong_type
from orchestrator.config.signatures import names_in, signature_of
from orchestrator.config.trust import texts_in
from orchestrator.errors import UserError, did_you_mean

TARGET = "_target_"
# A task of the user's own takes these too, whatever its constructor names.
COMMON_TASK_KEYS = ("scale_images", "scale_numbers", "standardize", "ignore_methods")
_KERAS_SHORT_NAMES = {
    "losses": ("mse", "mae", "mape", "msle", "kld", "bce"),
    "metrics": ("accuracy", "acc", "mse", "mae", "mape", "msle", "rmse"),
}
_PLAIN_TYPES: dict[str, tuple[type, ...]] = {
    "int": (int,),
    "float": (float, int),
    "bool": (bool,),
    "str": (str,),
    "list": (list,),
    "Sequence": (list,),
}


def check_targets(config: Config, forced: Collection[str] = ()) -> None:
    """Refuse keys that the named classes do not take. `forced` keys may go to a user's `**kwargs`."""
    for section in OPEN_SECTIONS:
        _check_section(section, getattr(config, section), forced)
    for hook in config.hooks:
        signature_of(_name_in("hooks", hook))
    _check_task(config.task)
    _check_optimizer(config.optimizer)
    dropout = config.model.get("dropout") or 0
    if config.model[TARGET].startswith("orchestrator.") or isinstance(dropout, int | float):
        require(0 <= dropout < 1, "model.dropout", dropout, "at least 0 and under 1")


def named_objects(config: Config) -> list[str]:
    """Return every dotted name in the config that may be imported."""
    data = config.data
    steps = [data.source, data.transform, data.batch_transform]
    texts = texts_in([config.model, config.task, config.optimizer, config.hooks, steps])
    return [text for text in texts if re.fullmatch(r"\w+(\.\w+)+", text)]


def plain_name(name: str) -> str:
    """Return one form for Keras's two spellings, as in `MeanSquaredError` and `mean_squared_error`."""
    return name.replace("_", "").lower()


def _check_section(section: str, values: Any, forced: Collection[str]) -> None:
    if not isinstance(values, dict) or not isinstance(values.get(TARGET), str):
        raise UserError(
            f"{section}.{TARGET} must name a class, as in {section}.{TARGET}=mine.My{section.title()}."
        )
    target = values[TARGET]
    signature = signature_of(target)
    if signature is None:
        return
    is_ours = target.startswith(("orchestrator.", "keras."))
    for name, value in values.items():
        key = f"{section}.{name}"
        if name == TARGET or value is None:
            continue
        if section == "task" and name in COMMON_TASK_KEYS and not is_ours:
            continue
        if name not in signature.annotations and (is_ours or not signature.takes_more or key not in forced):
            hint = key_hint(key, [f"{section}.{known}" for known in signature.annotations], schema_keys())
            if signature.takes_more and not is_ours:
                hint += f" To pass it through **kwargs, write +{key}."
            raise UserError(f"{key} is not an argument of {target}. {hint}".strip())
        if is_ours:
            _check_value(key, value, signature.annotations[name])


def _check_value(key: str, value: Any, annotation: str) -> None:
    match = re.fullmatch(r"(\w+)(?:\[(\w+)\])?(?: \| None)?", annotation)
    if not match or match[1] not in _PLAIN_TYPES:
        return
    if type(value) not in _PLAIN_TYPES[match[1]]:
        raise wrong_type(key, value, type_in_words(_PLAIN_TYPES[match[1]][0]))
    if match[2] == "int":
        are_sizes = all(type(item) is int and item > 0 for item in value)
        require(are_sizes, key, value, "a list of whole numbers above 0")
    elif match[1] in ("int", "float"):
        require(value >= 0, key, value, "at least 0")


def _check_optimizer(values: dict[str, Any]) -> None:
    limits = ("clipnorm", "global_clipnorm", "clipvalue")
    for name in ("learning_rate", "weight_decay", "momentum", "beta_1", "beta_2", "epsilon", *limits):
        value: Any = values.get(name)
        if value is None and name != "learning_rate":
            continue
        if type(value) not in (int, float):
            raise wrong_type(f"optimizer.{name}", value, "a number")
        require(0 <= value < math.inf, f"optimizer.{name}", value, "a finite number, at least 0")
        require(value > 0 or name not in limits, f"optimizer.{name}", value, "above 0")
        values[name] = float(value)  # Keras refuses whole numbers here
    if values.get("use_ema") and not values.get("ema_overwrite_frequency"):
        raise UserError(
            "optimizer.use_ema has an effect here only with optimizer.ema_overwrite_frequency=STEPS."
        )
    if sum(values.get(name) is not None for name in limits) > 1:
        raise UserError(
            "Set only one of optimizer.clipnorm, optimizer.global_clipnorm and optimizer.clipvalue."
        )


def _check_task(values: dict[str, Any]) -> None:
    if not values[TARGET].startswith("orchestrator."):
        return
    if not isinstance(values.get("metrics"), list | None):
        values["metrics"] = [values["metrics"]]
    if values.get("loss"):
        _check_keras_name("task.loss", "losses", values["loss"])
    for metric in filter(None, values.get("metrics") or []):
        _check_keras_name("task.metrics", "metrics", metric)
    for name in ("standardize", "scale_images", "scale_numbers"):
        choice = values.get(name)
        if choice == "auto":
            del values[name]  # the default is no part of a run's identity
        else:
            require(isinstance(choice, bool | None), f"task.{name}", choice, "auto, true or false")
    threshold = values.get("threshold")
    if threshold not in (None, "auto"):
        is_probability = isinstance(threshold, float) and 0 < threshold < 1
        require(is_probability, "task.threshold", threshold, "auto, or between 0 and 1")
    _check_weights(values, "class_weights", "balanced, a list of weights, or {label:weight}", "balanced")
    _check_weights(values, "loss_weights", "a list of weights, or {target:weight}")


def _check_weights(values: dict[str, Any], name: str, allowed: str, word: str | None = None) -> None:
    weights = values.get(name)
    if isinstance(weights, str) and weights.startswith("{"):
        # Hydra cannot parse Korean keys, so such a mapping arrives as text.
        with contextlib.suppress(yaml.YAMLError):  # it stays text, which is refused below
            weights = values[name] = yaml.safe_load(weights.replace(":", ": "))
    if weights not in (None, word):
        numbers = list(weights.values()) if isinstance(weights, dict) else weights
        valid = isinstance(numbers, list) and all(type(n) in (int, float) and n >= 0 for n in numbers)
        require(valid, f"task.{name}", weights, allowed)


def _name_in(key: str, choice: Any) -> str:
    if not isinstance(choice, dict):
        return str(choice)
    require(TARGET in choice, key, choice, f"a name, or a mapping with {TARGET}")
    return str(choice[TARGET])


def _check_keras_name(key: str, module: str, choice: Any) -> None:
    name = _name_in(key, choice)
    if "." in name or isinstance(choice, dict):
        signature_of(name)
        return
    known = [*(names_in(f"keras.{module}") or [name]), *_KERAS_SHORT_NAMES[module]]
    if plain_name(name) not in map(plain_name, known):
        raise UserError(f"{key}: Keras has no {name} among its {module}. {did_you_mean(name, known)}")
