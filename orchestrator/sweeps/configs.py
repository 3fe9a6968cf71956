"""Each trial's config."""

import dataclasses
from pathlib import Path

from orchestrator.config.compose import PACKAGED_CONF, ConfigDir, compose, groups, override_stored
from orchestrator.config.schema import Config, as_dict
from orchestrator.errors import UserError
from orchestrator.sweeps.space import Choices, Space


class Configs:
    """Hydra takes a quarter of a second a config, so plain values are set on one that it has composed."""

    def __init__(self, space: Space, config_dir: ConfigDir) -> None:
        self.space, self.config_dir = space, config_dir
        self._made: dict[tuple[str, ...], Config] = {}
        self._composed: dict[tuple[tuple[str, str], ...], Config] = {}
        self._groups = groups(config_dir)
        folders = (PACKAGED_CONF, *user_conf_folders(config_dir))
        files = (file for folder in folders for file in folder.rglob("*.yaml"))
        self._interpolates = "${" in repr(space) or any(b"${" in file.read_bytes() for file in files)
        self.first = self._make(next(space.corners()))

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
        if overrides not in self._made:
            try:
                self._made[overrides] = self._compose(choices)
            except UserError as error:
                if not choices or not self._made:
                    raise
                raise UserError(f"{error}\nThat is in the trial {self.space.name(choices)}.") from None
        return self._made[overrides]

    def _compose(self, choices: Choices) -> Config:
        plain = {key: value for key, value in choices.items() if self._is_plain(key, value)}
        shape = tuple(sorted((key, "" if key in plain else value) for key, value in choices.items()))
        if shape not in self._composed:
            self._composed[shape] = compose(self.space.overrides(choices), self.config_dir)
            return self._composed[shape]
        changes = Space((), self.space.axes).overrides(plain)
        return override_stored(as_dict(self._composed[shape]), changes, self.config_dir)

    def _is_plain(self, key: str, value: str) -> bool:
        """Whether the value changes nothing in the config but itself."""
        is_group = key in self._groups or "/" in key or "@" in key
        return not (self._interpolates or is_group or key.endswith("_target_") or value.startswith("{"))


def user_conf_folders(config_dir: ConfigDir) -> list[Path]:
    """The folder that wins comes last."""
    folders = [Path("conf"), *([Path(config_dir).expanduser()] if config_dir else [])]
    return [folder for folder in folders if folder.is_dir() and folder.resolve() != PACKAGED_CONF.resolve()]
