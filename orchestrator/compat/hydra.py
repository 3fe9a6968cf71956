"""Hydra's private names. `tests/compat/` fails if their meaning changes."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import ConfigRepository
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path, get_args_parser
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import setup_globals
from hydra.types import RunMode
from omegaconf import OmegaConf

__all__ = [
    "ConfigFile",
    "Hydra",
    "composed_files",
    "file_values",
    "get_args_parser",
    "group_choices",
    "leave_out_keys",
    "new_app",
    "overrides_parser",
]


@dataclasses.dataclass(frozen=True)
class ConfigFile:
    """A file that goes into a config. `package` is the dotted key that its `values` go under."""

    path: str
    package: str
    values: dict[Any, Any]
    is_users: bool


def new_app(packaged: Path, user_folders: Iterable[Path]) -> Hydra:
    """Return a Hydra over these folders, the user's first. The global instance is left to others."""
    setup_globals()
    search_path = create_config_search_path(str(packaged))
    for folder in user_folders:
        search_path.prepend("user", f"file://{folder}", anchor=SearchPathQuery(provider="main"))
    return Hydra(task_name="orchestrator", config_loader=ConfigLoaderImpl(search_path))


def group_choices(app: Hydra, overrides: list[str]) -> dict[str, Any]:
    """Return the option that this config takes from each group."""
    return dict(_defaults_list(app, overrides).overrides.known_choices)


def composed_files(app: Hydra, overrides: list[str]) -> list[ConfigFile]:
    """Return the files that go into this config. A later one wins."""
    files = []
    for used in _defaults_list(app, overrides).defaults:
        found = _load(app, used.config_path)
        if found and found.provider in ("user", "main"):
            values = file_values(app, used.config_path)
            files.append(ConfigFile(used.config_path, used.package, values, found.provider == "user"))
    return files


def file_values(app: Hydra, path: str) -> dict[Any, Any]:
    """Return the values in one file, unresolved and without those that its defaults list brings in."""
    values = OmegaConf.to_container(_load(app, path).config)
    return values if isinstance(values, dict) else {}


def _defaults_list(app: Any, overrides: list[str]) -> Any:
    return app.config_loader.compute_defaults_list("config", overrides, RunMode.RUN)


def _load(app: Any, path: str) -> Any:
    return app.config_loader.repository.load_config(path)


def leave_out_keys(app: Hydra, keys: Mapping[str, Collection[str]]) -> None:
    """Make the app read each of these files as if it lacked these dotted keys."""
    loader: Any = app.config_loader
    loader.repository = _RepositoryWithoutKeys(loader.config_search_path, keys)


class _RepositoryWithoutKeys(ConfigRepository):
    def __init__(self, search_path: Any, keys: Mapping[str, Collection[str]]) -> None:
        super().__init__(search_path)
        self._keys = keys

    def load_config(self, config_path: str) -> Any:
        found = super().load_config(config_path)
        if found and config_path in self._keys:
            values: Any = OmegaConf.to_container(found.config)
            found.config = OmegaConf.create(_without_keys(values, self._keys[config_path], ""))
        return found


def _without_keys(values: dict[Any, Any], keys: Collection[str], prefix: str) -> dict[Any, Any]:
    kept = {}
    for name, value in values.items():
        key = f"{prefix}{name}"
        if key in keys:
            continue
        if isinstance(value, dict):
            value = _without_keys(value, keys, f"{key}.")
        kept[name] = value
    return kept


def overrides_parser(wrappers: Mapping[str, Callable[..., Any]]) -> OverridesParser:
    """Return Hydra's parser with some functions wrapped. A wrapper gets Hydra's function first."""
    parser = OverridesParser.create()
    functions = parser.functions.functions
    for name, wrapper in wrappers.items():
        functions[name] = functools.partial(wrapper, functions[name])
    return parser
