"""What a command asks of a sweep, checked before anything starts."""

import dataclasses
import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from orchestrator.config import overrides as syntax
from orchestrator.config.compose import ConfigDir
from orchestrator.config.identity import differences, essential_values
from orchestrator.config.schema import Config
from orchestrator.config.search import SearchSettings
from orchestrator.config.secrets import HIDDEN, without_secrets
from orchestrator.config.targets import named_objects
from orchestrator.config.user_code import user_modules
from orchestrator.errors import UserError
from orchestrator.sweeps.configs import Configs
from orchestrator.sweeps.search import configs_to_check, planned_trials
from orchestrator.sweeps.space import Choices, Space, read_space

# The search settings that may change while a sweep goes on.
_ADJUSTABLE = ("trials", "parallel", "retries", "retry_failed")


@dataclass(frozen=True)
class Plan:
    configs: Configs
    checked: list[Config]
    size: int

    @classmethod
    def of(cls, space: Space, config_dir: ConfigDir) -> "Plan":
        configs = Configs(space, config_dir)
        settings = configs.first.search
        size = planned_trials(settings, space)
        checked = [configs.of(choices) for choices in configs_to_check(settings, space)]
        if moving := {config.init_from for config in checked} & {"last", "best"}:
            raise UserError(
                f"init_from={moving.pop()} would change as trials are added.\nGive the run's name or id."
            )
        return cls(configs, checked, size)

    @property
    def space(self) -> Space:
        return self.configs.space

    @property
    def shared(self) -> Config:
        """For the settings that are the same in all trials."""
        return self.configs.first

    def modules(self) -> dict[str, Path]:
        return user_modules({name for config in self._samples() for name in named_objects(config)})

    def identity(self) -> str:
        """A hash of all that makes two commands the same sweep, but for the data and the user's code."""
        axes = {key: [axis.values, axis.bounds, axis.log] for key, axis in self._in_order().axes.items()}
        described = [
            axes,
            _search_values(self.shared.search),
            [essential_values(one) for one in self._samples()],
        ]
        return hashlib.sha256(json.dumps(without_secrets(described), sort_keys=True).encode()).hexdigest()

    def completed(self, choices: Choices) -> Choices:
        """An earlier trial's choices, with what it had for the keys that were not yet swept."""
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
        """Enough configs to show what each swept value brings in, whatever order they were written in."""
        return [self.configs.of(choices) for choices in self._in_order().each_value()]

    def _in_order(self) -> Space:
        axes = {
            key: axis if axis.ordered else dataclasses.replace(axis, values=tuple(sorted(axis.values)))
            for key, axis in sorted(self.space.axes.items())
        }
        return Space(self.space.fixed, axes)


def widened(old: Space, overrides: Sequence[str], config_dir: ConfigDir) -> Plan:
    """A stored sweep with more values, more trials or another placement."""
    new = read_space(overrides, config_dir, swept=old.axes)
    joined = {key: old.axes[key].joined(axis) if key in old.axes else axis for key, axis in new.axes.items()}
    fixed = tuple({syntax.key_of(text): text for text in (*old.fixed, *new.fixed)}.values())
    if hidden := [syntax.key_of(text) for text in fixed if HIDDEN in text]:
        raise UserError(
            f"The secret in {hidden[0]} was not stored with the sweep.\nPass {hidden[0]}=... again."
        )
    if new.fixed:
        before, after = (Configs(Space(texts, old.axes), config_dir).first for texts in (old.fixed, fixed))
        _refuse_another_sweep(before, after)
    return Plan.of(Space(fixed, {**old.axes, **joined}), config_dir)


def _refuse_another_sweep(old: Config, new: Config) -> None:
    changed = differences(
        essential_values(old) | _search_values(old.search), essential_values(new) | _search_values(new.search)
    )
    if changed:
        listed = ", ".join(f"{key} ({before} to {after})" for key, (before, after) in changed.items())
        raise UserError(
            f"That makes it another sweep: it changes {listed}.\n"
            "To add trials, give both values, as in key=old,new. Or start a new sweep with -m."
        )


def _search_values(settings: SearchSettings) -> dict[str, object]:
    return {
        f"search.{key}": value
        for key, value in dataclasses.asdict(settings).items()
        if key not in _ADJUSTABLE
    }
