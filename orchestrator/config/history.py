"""`trainer.history`: the values that held earlier in a run, before those of its config."""

import dataclasses
import re
from collections.abc import Iterable, Mapping
from typing import Any

from orchestrator.config.checks import require
from orchestrator.config.schema import Config, flatten
from orchestrator.config.targets import TARGET, check_targets
from orchestrator.errors import UserError

KEY, UNTIL = "trainer.history", "until"
# These shape no variable and no batch, and leave evaluation and the stored graph as they are.
_OF_ANY_OPTIMIZER = ("learning_rate", "weight_decay", "clipnorm", "global_clipnorm", "clipvalue")
# Another optimizer may keep these in variables, and a checkpoint would then put the old values back.
_OF_KERAS_OPTIMIZERS = ("momentum", "beta_1", "beta_2", "rho", "epsilon")
_DROPOUT = re.compile(r"model\.\w*dropout\w*")


def require_changeable(config: Config, key: str, values: Iterable[object]) -> None:
    """Raise `UserError` unless a run of this config can go from one of these values to another."""
    names = list(_OF_ANY_OPTIMIZER)
    if str(config.optimizer.get(TARGET)).startswith("keras."):
        names += _OF_KERAS_OPTIMIZERS
    keys = [f"optimizer.{name}" for name in names]
    if key not in keys and not _DROPOUT.fullmatch(key):
        raise UserError(
            f"{key} cannot change in the middle of a run.\n"
            f"Give it one value. These can change: {', '.join(keys)} and model.dropout."
        )
    for value in values:
        require(type(value) in (int, float), key, value, "a number, as it changes in the middle of a run")
        if key == "optimizer.momentum" or _DROPOUT.fullmatch(key):
            require(value != 0, key, value, "above 0 where it changes, since 0 leaves out variables")


def earlier_values(config: Config) -> list[tuple[int, dict[str, float]]]:
    """Return each entry of `trainer.history` as its last step and its values by dotted key."""
    return [
        (entry[UNTIL], {key: float(value) for key, value in _values(entry).items()})
        for entry in config.trainer.history or ()
    ]


def with_values(config: Config, values: Mapping[str, Any]) -> Config:
    """Return the config with other values for some keys of the form `section.name`."""
    by_section: dict[str, dict[str, Any]] = {}
    for key, value in values.items():
        section, name = key.split(".")
        by_section.setdefault(section, {})[name] = value
    sections: dict[str, Any] = {}
    for section, changes in by_section.items():
        settings = getattr(config, section)
        if isinstance(settings, dict):
            sections[section] = settings | changes
        else:
            sections[section] = dataclasses.replace(settings, **changes)
    return dataclasses.replace(config, **sections)


def check_history(config: Config) -> None:
    history = config.trainer.history
    if not history:
        return
    example = "a list such as [{until:100,optimizer.learning_rate:0.01}], with rising steps"
    previous = 0
    for entry in history:
        has_step = isinstance(entry, dict) and type(entry.get(UNTIL)) is int
        require(has_step and entry[UNTIL] > previous, KEY, history, example)
        previous = entry[UNTIL]
    require(config.device.workers == 1, "device.workers", config.device.workers, f"1 with {KEY}")
    own = flatten({"model": config.model, "optimizer": config.optimizer})
    for entry in history:
        for key, value in _values(entry).items():
            require_changeable(config, key, [value])
            if own.get(key) is None:
                raise UserError(f"{KEY} has {key}, which has no value after it.\nAdd {key}=VALUE.")
            require_changeable(config, key, [own[key]])
    forced = [f"{section}.{name}" for section in ("model", "optimizer") for name in getattr(config, section)]
    for _, values in earlier_values(config):
        check_targets(with_values(config, values), forced=forced)


def history_override(entries: Iterable[tuple[int, Mapping[str, str]]]) -> str:
    """Return the override for these values, as they are typed, each held until its step."""
    texts = []
    for step, values in entries:
        pairs = ",".join(f"{key}:{value}" for key, value in {UNTIL: step, **values}.items())
        texts.append(f"{{{pairs}}}")
    return f"{KEY}=[{','.join(texts)}]"


def _values(entry: Mapping[Any, Any]) -> dict[str, Any]:
    return {str(key): value for key, value in entry.items() if key != UNTIL}
