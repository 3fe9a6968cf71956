"""`trainer.history`: the values that held earlier in a run, before those of its config."""

import dataclasses
import re
from collections.abc import Iterable, Mapping
from typing import Any

from orchestrator.config.checks import require
from orchestrator.config.schema import Config
from orchestrator.config.targets import TARGET, check_targets
from orchestrator.errors import UserError

KEY, UNTIL = "trainer.history", "until"
# These shape no variable and no batch, and leave evaluation and the stored graph as they are.
_OF_ANY_OPTIMIZER = ("learning_rate", "weight_decay", "clipnorm", "global_clipnorm", "clipvalue")
# Another optimizer may keep these in variables, and a checkpoint would then put the old values back.
_OF_KERAS_OPTIMIZERS = ("momentum", "beta_1", "beta_2", "rho", "epsilon")
_DROPOUT = re.compile(r"model\.\w*dropout\w*")


def require_changeable(config: Config, key: str, values: Iterable[object]) -> None:
    """Raises `UserError` unless a run of this config can go from one of these values to another."""
    is_from_keras = str(config.optimizer.get(TARGET)).startswith("keras.")
    names = _OF_ANY_OPTIMIZER + _OF_KERAS_OPTIMIZERS * is_from_keras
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


def periods(config: Config) -> list[tuple[int | None, Config]]:
    """Each config that a run trains under, after the step at which it ends. The last has no such step."""
    found: list[tuple[int | None, Config]] = []
    for entry in config.trainer.history or ():
        changed = {"model": dict(config.model), "optimizer": dict(config.optimizer)}
        for key, value in _values(entry).items():
            section, name = key.split(".")
            changed[section][name] = float(value)
        found.append((entry[UNTIL], dataclasses.replace(config, **changed)))  # type: ignore[arg-type]
    return [*found, (None, config)]


def check_history(config: Config) -> None:
    if not (history := config.trainer.history):
        return
    steps = [entry.get(UNTIL) if isinstance(entry, dict) else None for entry in history]
    is_rising = all(type(step) is int and step > 0 for step in steps) and steps == sorted(set(steps))  # type: ignore[type-var]
    example = "a list such as [{until:100,optimizer.learning_rate:0.01}], with rising steps"
    require(is_rising, KEY, history, example)
    require(config.device.workers == 1, "device.workers", config.device.workers, f"1 with {KEY}")
    for entry in history:
        for key, value in _values(entry).items():
            section, _, name = key.partition(".")
            own = (config.model if section == "model" else config.optimizer).get(name)
            require_changeable(config, key, [value] if own is None else [value, own])
            if own is None:
                raise UserError(f"{KEY} has {key}, which has no value after it.\nAdd {key}=VALUE.")
    for _, earlier in periods(config)[:-1]:
        check_targets(
            earlier,
            forced=[
                f"{section}.{name}" for section in ("model", "optimizer") for name in getattr(config, section)
            ],
        )


def history_override(entries: Iterable[tuple[int, Mapping[str, str]]]) -> str:
    """The override for these values, as they are typed, each held until its step."""
    texts = (
        ",".join(f"{key}:{value}" for key, value in {UNTIL: step, **values}.items())
        for step, values in entries
    )
    return f"{KEY}=[{','.join(f'{{{text}}}' for text in texts)}]"


def _values(entry: Mapping[Any, Any]) -> dict[str, Any]:
    return {str(key): value for key, value in entry.items() if key != UNTIL}
