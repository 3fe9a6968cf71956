"""Hydra's private names. `tests/compat/` fails if their meaning changes."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path, get_args_parser
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.utils import setup_globals
from hydra.types import RunMode

__all__ = ["Hydra", "get_args_parser", "group_choices", "new_app", "user_files"]


def new_app(packaged: Path, user_folders: Iterable[Path]) -> Hydra:
    """Hydra over these folders, the user's first. The global instance is left to whoever else uses Hydra."""
    setup_globals()
    search_path = create_config_search_path(str(packaged))
    for folder in user_folders:
        search_path.prepend("user", f"file://{folder}", anchor=SearchPathQuery(provider="main"))
    return Hydra(task_name="orchestrator", config_loader=ConfigLoaderImpl(search_path))


def group_choices(app: Hydra, overrides: list[str]) -> dict[str, Any]:
    """The option that this config takes from each group."""
    loader: Any = app.config_loader
    return dict(loader.compute_defaults_list("config", overrides, RunMode.RUN).overrides.known_choices)


def user_files(app: Hydra, overrides: list[str]) -> Iterator[tuple[str, Any]]:
    """The package and the content of each file of the user's that goes into this config."""
    loader: Any = app.config_loader
    for used in loader.compute_defaults_list("config", overrides, RunMode.RUN).defaults:
        found = loader.repository.load_config(used.config_path)
        if found.provider == "user":
            yield used.package, found.config
