"""What a command asks of a sweep, checked before anything starts."""

import dataclasses
import hashlib
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrator.config import overrides as syntax
from orchestrator.config.compose import compose, override_stored
from orchestrator.config.identity import differences, essential_values, modules_of
from orchestrator.config.schema import Config, as_dict, flatten, schema_keys
from orchestrator.config.script import Script, is_passed_to_script
from orchestrator.config.search_path import PACKAGED_CONF, ConfigDir, groups
from orchestrator.config.seed import is_fresh
from orchestrator.errors import UserError
from orchestrator.jobs.sweeps.rounds import check_population, pinned_overrides
from orchestrator.jobs.sweeps.search import configs_to_check, planned_trials
from orchestrator.jobs.sweeps.space import Choices, SearchAxis, Space, as_received, read_space
from orchestrator.redaction import HIDDEN, hashed_form, value_without_secrets, without_secrets
from orchestrator.workloads.base import Workload
from orchestrator.workloads.features import POPULATION, Feature, refusal
from orchestrator.workloads.registry import workload_of

# The search settings that may change while a sweep goes on.
_ADJUSTABLE = (
    "search.trials",
    "search.parallel",
    "search.max_minutes",
    "search.retries",
    "search.retry_failed",
)
# As `init_from`, these would mean another run with each trial.
_RELATIVE = {"last", "best"}
_MOST_KEPT = 1000  # configs; the first are those that are checked and hashed several times
_OF_DATA = re.compile(r"data\..*|init_from|model\.(preset|revision)")
_OF_THE_SWEEP = re.compile(r"search(\..*)?|run_name|device\.threads")


class TrialConfigs:
    """Hydra takes a quarter of a second a config, so plain values are set on one that it has composed."""

    def __init__(self, space: Space, config_dir: ConfigDir) -> None:
        self.space = space
        self.config_dir = config_dir
        self._made: dict[tuple[str, ...], Config] = {}
        self._composed: dict[tuple[tuple[str, str], ...], Config] = {}
        self._groups = groups(config_dir)
        folders = (PACKAGED_CONF, *user_conf_folders(config_dir))
        files = (file for folder in folders for file in folder.rglob("*.yaml"))
        self._interpolates = "${" in repr(space) or any(b"${" in file.read_bytes() for file in files)
        self.first = self._make(next(space.corners()))

    @property
    def data_keys(self) -> list[str]:
        """The swept keys that may change a trial's data."""
        return [key for key in self.space.axes if not self._is_plain(key, "") or _OF_DATA.fullmatch(key)]

    def of(self, choices: Choices) -> Config:
        # Experiment files may differ in these, and all trials belong to one sweep.
        first = self.first
        return dataclasses.replace(
            self._make(choices),
            name=first.name,
            run_name=None,
            search=first.search,
            tracking=first.tracking,
            ray=first.ray,
        )

    def _make(self, choices: Choices) -> Config:
        overrides = tuple(self.space.overrides(choices))
        try:
            config = self._made.get(overrides) or self._compose(choices)
        except UserError as error:
            if not choices or not self._made:
                raise
            raise UserError(f"{error}\nThat is in the trial {self.space.name(choices)}.") from None
        if len(self._made) < _MOST_KEPT:
            self._made[overrides] = config
        return config

    def _compose(self, choices: Choices) -> Config:
        plain = {key: value for key, value in choices.items() if self._is_plain(key, value)}
        shape = tuple(sorted((key, "" if key in plain else value) for key, value in choices.items()))
        if shape not in self._composed:
            self._composed[shape] = compose(self.space.overrides(choices), self.config_dir)
            return self._composed[shape]
        changes = Space((), self.space.axes).overrides(plain)
        return override_stored(as_dict(self._composed[shape]), changes, self.config_dir)

    def _is_plain(self, key: str, value: str) -> bool:
        """Return whether the value changes nothing in the config but itself."""
        is_group = key in self._groups or "/" in key or "@" in key
        return not (self._interpolates or is_group or key.endswith("_target_") or value.startswith("{"))


def user_conf_folders(config_dir: ConfigDir) -> list[Path]:
    """Return the user's folders of configs. The one that wins comes last."""
    folders = [Path("conf")]
    if config_dir:
        folders.append(Path(config_dir).expanduser())
    return [folder for folder in folders if folder.is_dir() and folder.resolve() != PACKAGED_CONF.resolve()]


@dataclass(frozen=True)
class SweepPlan:
    configs: TrialConfigs
    checked: list[Config]
    size: int
    relative_source: str | None  # `last` or `best`, if trials start from that
    source_id: str | None = None  # the run that it meant when the sweep started

    @classmethod
    def of(cls, space: Space, config_dir: ConfigDir) -> "SweepPlan":
        configs = TrialConfigs(space, config_dir)
        workload_of(configs.first).support.require(Feature.SWEEP)
        if any(map(is_passed_to_script, space.axes)):
            space = as_received(space, Script(configs.first.script))
            configs = TrialConfigs(space, config_dir)
        settings = configs.first.search
        size = planned_trials(settings, space)
        checked = [configs.of(choices) for choices in configs_to_check(settings, space, configs.data_keys)]
        if settings.kind == "pbt":
            check_population(space, checked, size)
            if pinned := pinned_overrides(configs.first):
                return cls.of(Space(_latest(*space.fixed, *pinned), space.axes), config_dir)
        relative = {config.init_from for config in checked} & _RELATIVE
        if len(relative) > 1:
            raise UserError("A sweep cannot start from both last and best.\nGive the runs' names or ids.")
        return cls(configs, checked, size, next(iter(relative), None))

    def with_source(self, run_id: str | None) -> "SweepPlan":
        checked = [_starting_from(run_id, config) for config in self.checked]
        return dataclasses.replace(self, checked=checked, source_id=run_id)

    def config_of(self, choices: Choices) -> Config:
        return _starting_from(self.source_id, self.configs.of(choices))

    def overrides_alone(self, choices: Choices) -> list[str]:
        """Return the overrides that give one trial's config outside the sweep."""
        alone = {syntax.key_of(text): text for text in self.space.overrides(choices)}
        if self.configs.of(choices).init_from in _RELATIVE:
            alone["init_from"] = f"init_from={self.source_id}"
        return [syntax.as_typed(text) for key, text in alone.items() if not _OF_THE_SWEEP.fullmatch(key)]

    @property
    def space(self) -> Space:
        return self.configs.space

    @property
    def shared(self) -> Config:
        """A config with the settings that are the same in all trials."""
        return self.configs.first

    @property
    def workload(self) -> type[Workload]:
        return workload_of(self.shared)

    def modules(self) -> dict[str, Path]:
        return dict(sorted(pair for config in self._samples() for pair in modules_of(config).items()))

    def identity(self, hide: Callable[[Any], Any] = hashed_form) -> str:
        """Hash all that makes two commands the same sweep, but for the data and the user's code."""
        axes = {key: [axis.values, axis.bounds, axis.log] for key, axis in self._in_order().axes.items()}
        described = [axes, [_chosen_values(config, hide) for config in self._samples()]]
        return hashlib.sha256(json.dumps(without_secrets(described), sort_keys=True).encode()).hexdigest()

    def with_secrets(self, choices: Choices) -> Choices:
        """Return a stored trial's choices, with the credentials that were left out of its record.

        Raises UserError if several swept values differ only in their credentials.
        """
        restored = dict(choices)
        for key, stored in choices.items():
            values = self.space.axes.get(key, SearchAxis()).values
            found = [value for value in values if value_without_secrets(key, value) == stored]
            if len(found) > 1 and stored not in values:
                raise UserError(
                    f"The values of {key} differ only in credentials, which the sweep did not store.\n"
                    "Sweep over references such as '${oc.env:MY_TOKEN}', or start anew with resume=never."
                )
            if len(found) == 1:
                restored[key] = found[0]
        return restored

    def completed(self, choices: Choices) -> Choices:
        """Return an earlier trial's choices, with what it had for the keys that were not yet swept."""
        fixed = {syntax.key_of(text): text.partition("=")[2] for text in self.space.fixed}
        for key in [key for key in self.space.axes if key not in choices]:
            had = self.configs.of(choices)
            same = (
                value
                for value in self.space.axes[key].values
                if self.configs.of({**choices, key: value}) == had
            )
            if value := next(same, fixed.get(key)):
                choices = {**choices, key: value}
        return choices

    def _samples(self) -> list[Config]:
        """Return enough configs to show what each swept value brings in, whatever their written order."""
        return [self.configs.of(choices) for choices in self._in_order().each_value()]

    def _in_order(self) -> Space:
        axes = {
            key: axis if axis.ordered else dataclasses.replace(axis, values=tuple(sorted(axis.values)))
            for key, axis in sorted(self.space.axes.items())
        }
        return Space(self.space.fixed, axes)


def widened(
    old: Space, overrides: Sequence[str], config_dir: ConfigDir, source_id: str | None = None
) -> SweepPlan:
    """Plan a stored sweep with more values, more trials or another placement."""
    new = read_space(overrides, config_dir, swept=old.axes)
    joined = {key: old.axes[key].joined(axis) if key in old.axes else axis for key, axis in new.axes.items()}
    fixed = _latest(*old.fixed, *new.fixed)
    swept = (f"{key}={value}" for key, axis in old.axes.items() for value in axis.values)
    if keys := [text.partition("=")[0] for text in swept if HIDDEN in text]:
        raise UserError(
            f"The secrets in {keys[0]} were not stored with the sweep.\nRun its first command again."
        )
    if hidden := [syntax.key_of(text) for text in fixed if HIDDEN in text]:
        raise UserError(
            f"The secret in {hidden[0]} was not stored with the sweep.\nPass {hidden[0]}=... again."
        )
    if new.fixed:
        before = TrialConfigs(old, config_dir).first
        after = TrialConfigs(Space(fixed, old.axes), config_dir).first
        _refuse_another_sweep(before, after)
    plan = SweepPlan.of(Space(fixed, {**old.axes, **joined}), config_dir)
    if plan.shared.search.kind == "pbt" and new.axes:
        raise refusal(POPULATION, Feature.NEW_VALUES)
    if plan.relative_source and (source_id is None or _adds_a_relative_source(new)):
        raise UserError(
            f"init_from={plan.relative_source} cannot be added to a sweep that has started.\n"
            "Give the run's name or id."
        )
    return plan.with_source(source_id)


def _latest(*overrides: str) -> tuple[str, ...]:
    return tuple({syntax.key_of(text): text for text in overrides}.values())


def _adds_a_relative_source(new: Space) -> bool:
    values = new.axes.get("init_from", SearchAxis()).values
    return any(value.strip("'\"") in _RELATIVE for value in values)


def _starting_from(source_id: str | None, config: Config) -> Config:
    if source_id and config.init_from in _RELATIVE:
        return dataclasses.replace(config, init_from=source_id)
    return config


def _refuse_another_sweep(old: Config, new: Config) -> None:
    if changed := differences(_defining_values(old), _defining_values(new)):
        listed = ", ".join(f"{key} ({before} to {after})" for key, (before, after) in changed.items())
        raise UserError(
            f"That makes it another sweep: it changes {listed}.\n"
            "To add trials, give both values, as in key=old,new. Or start a new sweep with -m."
        )


def _defining_values(config: Config, hide: Callable[[Any], Any] = hashed_form) -> dict[str, Any]:
    search = flatten(dataclasses.asdict(config.search), "search.")
    fixed = {key: value for key, value in search.items() if key not in _ADJUSTABLE}
    if config.search.kind == "pbt":  # a population keeps its size
        fixed["search.trials"] = config.search.trials
    return essential_values(config, hide) | fixed


def _chosen_values(config: Config, hide: Callable[[Any], Any]) -> dict[str, Any]:
    """Leave out the defaults, so that a key added by a later release does not rename unfinished sweeps."""
    defaults = {name: key.default for name, key in schema_keys().items()}
    if workload_of(config).draws_seed and is_fresh(config.seed):
        defaults["seed"] = config.seed  # the sweep drew it, and the command that continues it has none
    values = _defining_values(config, hide)
    return {key: value for key, value in values.items() if value != defaults.get(key)}
