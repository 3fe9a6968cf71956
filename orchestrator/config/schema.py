"""The whole config, and its conversion from and to plain values."""

import dataclasses
import functools
import os
import typing
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from types import NoneType, UnionType
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from orchestrator.config.checks import PATH, incidental, require, require_choice
from orchestrator.config.data import DataSettings
from orchestrator.config.hints import key_hint
from orchestrator.config.placement import DeviceSettings, RaySettings, SearchSettings
from orchestrator.config.script import ScriptSettings, applies_to_scripts
from orchestrator.config.training import (
    CheckpointSettings,
    ScheduleSettings,
    TrackingSettings,
    TrainerSettings,
)
from orchestrator.errors import UserError

# These sections name a class by `_target_`, and their other keys are its arguments.
OPEN_SECTIONS = ("model", "task", "optimizer")


@dataclass
class Config:
    name: str = incidental("default")
    run_name: str | None = incidental(None)
    notes: str | None = incidental(None)
    seed: int = 0
    resume: str = incidental("auto")
    init_from: str | None = None
    hooks: list[Any] = field(default_factory=list)
    script: ScriptSettings = field(default_factory=ScriptSettings)
    data: DataSettings = field(default_factory=DataSettings)
    task: dict[str, Any] = field(default_factory=dict)
    model: dict[str, Any] = field(default_factory=dict)
    optimizer: dict[str, Any] = field(default_factory=dict)
    schedule: ScheduleSettings = field(default_factory=ScheduleSettings)
    trainer: TrainerSettings = field(default_factory=TrainerSettings)
    checkpoint: CheckpointSettings = field(default_factory=CheckpointSettings)
    device: DeviceSettings = field(default_factory=DeviceSettings)
    search: SearchSettings = field(default_factory=SearchSettings)
    tracking: TrackingSettings = field(default_factory=TrackingSettings)
    ray: RaySettings = field(default_factory=RaySettings)

    def __post_init__(self) -> None:
        require_choice("resume", self.resume, ("auto", "never"))
        require(0 <= self.seed < 2**32, "seed", self.seed, f"between 0 and {2**32 - 1}")
        require(0 < len(self.name.strip()) <= 250, "name", self.name, "1 to 250 characters long")
        workers = self.device.workers
        shards = self.trainer.shards
        if shards:
            require(shards % workers == 0, "device.workers", workers, f"a divisor of trainer.shards={shards}")
            several = "left out where a process has several devices; use device.workers for those"
            require(self.device.has_one_device, "trainer.shards", shards, several)
        if not self.script.path:
            key = "trainer.shards" if shards else "device.workers"
            parts = shards or workers
            require(parts <= self.trainer.batch_size, key, parts, "at most trainer.batch_size")


@dataclass(frozen=True)
class Key:
    """One typed key of the schema."""

    type: Any
    default: Any
    metadata: Mapping[str, Any]

    @property
    def options(self) -> tuple[Any, ...]:
        """The types that the key takes, but for None."""
        if not isinstance(self.type, UnionType):
            return (self.type,)
        return tuple(member for member in typing.get_args(self.type) if member is not NoneType)

    @property
    def container(self) -> Any:
        """The type of list or mapping that a key takes besides text, or None."""
        if str in self.options:
            return next(filter(typing.get_origin, self.options), None)
        return None


@functools.cache
def schema_keys() -> dict[str, Key]:
    def walk(settings: Any, prefix: str) -> Iterator[tuple[str, Key]]:
        types = typing.get_type_hints(type(settings))
        for entry in dataclasses.fields(settings):
            value = getattr(settings, entry.name)
            if dataclasses.is_dataclass(value):
                yield from walk(value, f"{prefix}{entry.name}.")
            else:
                yield prefix + entry.name, Key(types[entry.name], value, entry.metadata)

    return dict(walk(Config(), ""))


def as_dict(config: Config) -> dict[str, Any]:
    return dataclasses.asdict(config)


def flatten(values: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Return nested values under dotted keys. Lists stay whole."""
    flat = {}
    for key, value in values.items():
        if isinstance(value, Mapping) and value:
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def params_of(config: Config, flat: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of a config's flattened values that say something about its run."""
    if config.script.path:
        return {key: value for key, value in flat.items() if applies_to_scripts(key) and value != {}}
    return {key: value for key, value in flat.items() if not key.startswith("script.")}


def from_dict(values: Mapping[str, Any]) -> Config:
    """Check plain, resolved values against the schema."""
    return _build(Config, values, "")


def unknown_key(key: str, more_keys: typing.Iterable[str] = ()) -> UserError:
    valid = [*schema_keys(), *more_keys]
    section = key.rpartition(".")[0]
    hint = key_hint(key, [name for name in valid if name.startswith(f"{section}.")] or valid, valid)
    return UserError(f"{key} is not a config key. {hint}")


def wrong_type(key: str, value: object, wanted: str) -> UserError:
    if value is None:
        value = "null"
    return UserError(f"{key}={value} has the wrong type: it must be {wanted}.")


def _build(settings_type: Any, values: Any, prefix: str) -> Any:
    if not isinstance(values, Mapping):
        raise wrong_type(prefix.rstrip("."), values, "a section of keys")
    types = typing.get_type_hints(settings_type)
    arguments = {}
    for name, value in values.items():
        if name not in types:
            raise unknown_key(next(iter(flatten({name: value}, prefix))))
        if dataclasses.is_dataclass(types[name]):
            arguments[name] = _build(types[name], value, f"{prefix}{name}.")
        else:
            arguments[name] = _converted(prefix + name, value)
    return settings_type(**arguments)


def _converted(name: str, value: Any) -> Any:
    key = schema_keys()[name]
    if isinstance(value, str) and key.metadata.get(PATH):
        return os.path.expanduser(value)
    if isinstance(value, float) and value.is_integer() and key.options == (int,):
        return int(value)  # 1e4 steps
    if type(value) in key.options or (value is None and key.default is None) or name in OPEN_SECTIONS:
        return value
    if value == key.default and isinstance(value, list | dict) and not value:
        return type(value)()  # the check below takes a millisecond
    wanted = key.type
    if key.container:  # OmegaConf has no unions of containers
        wanted = str
        if isinstance(value, typing.get_origin(key.container)):
            wanted = key.container
    holder = dataclasses.make_dataclass("Holder", [("value", wanted)])
    try:
        return OmegaConf.to_container(OmegaConf.merge(holder, {"value": value}))["value"]  # type: ignore[index, call-overload]
    except (OmegaConfBaseException, TypeError):
        raise wrong_type(name, value, " or ".join(map(type_in_words, key.options))) from None


def type_in_words(kind: Any) -> str:
    words = {
        int: "a whole number",
        float: "a number",
        str: "text",
        bool: "true or false",
        list: "a list, as in [a,b]",
        dict: "a mapping, as in {a:1}",
    }
    return words.get(typing.get_origin(kind) or kind, str(kind))
