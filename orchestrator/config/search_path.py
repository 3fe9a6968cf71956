"""Where config files are looked for: `--config-dir`, the user's own `conf/`, and ours."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from orchestrator.compat.hydra import Hydra, new_app, user_files
from orchestrator.config import overrides as syntax
from orchestrator.config.schema import (
    Config,
    as_dict,
    flatten,
)
from orchestrator.errors import UserError, did_you_mean

_PACKAGE = Path(__file__).parents[1]
# A wheel holds conf/ inside the package, and a checkout beside it.
PACKAGED_CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
ConfigDir = str | Path | None


def groups(config_dir: ConfigDir = None) -> dict[str, list[str]]:
    """Each config group with its options."""
    found: dict[str, set[str]] = {}
    for folder in (*user_folders(config_dir), PACKAGED_CONF):
        for file in folder.glob("*/**/*.yaml"):
            group, *option = file.relative_to(folder).with_suffix("").parts
            found.setdefault(group, set()).add("/".join(option))
    return {group: sorted(options) for group, options in sorted(found.items())}


def hydra_app(config_dir: ConfigDir = None) -> Hydra:
    """Hydra over our search path, with the settings' defaults."""
    # Plain values rather than the dataclass: `from_dict` checks types, with better messages.
    ConfigStore.instance().store(
        name="orchestrator_defaults", node=as_dict(Config()), provider="orchestrator"
    )
    return new_app(PACKAGED_CONF, user_folders(config_dir))


@contextlib.contextmanager
def hydra_errors(config_dir: ConfigDir = None) -> Iterator[None]:
    try:
        yield
    except MissingConfigException as error:
        group, _, option = (error.missing_cfg_file or "").partition("/")
        hint = did_you_mean(option, groups(config_dir).get(group, []))
        raise UserError(f"{str(error).splitlines()[0]}. {hint}".strip()) from None
    except yaml.YAMLError as error:
        raise UserError(f"A config file is not valid YAML: {error}") from None
    except (HydraException, OmegaConfBaseException, ValueError) as error:
        cause = str(error) or str(error.__cause__)
        raise UserError(re.sub(r"\n\s*(reference|object)_type=.*", "", cause)) from None


def user_folders(config_dir: ConfigDir) -> list[Path]:
    """The folder that wins comes first."""
    folders = [Path(config_dir).expanduser().resolve()] if config_dir else []
    if folders and not folders[0].is_dir():
        raise UserError(f"--config-dir {config_dir} is not a folder.")
    local = Path.cwd() / "conf"
    if local.is_dir() and local.resolve() not in (*folders, PACKAGED_CONF.resolve()):
        folders.append(local)
    return folders


def user_file_keys(app: Hydra, overrides: Sequence[str], config_dir: ConfigDir) -> set[str]:
    """The keys that the user's own files give in this config."""
    if not user_folders(config_dir):
        return set()
    keys: set[str] = set()
    quoted = [syntax.quoted(text) for text in overrides]
    for package, content in user_files(app, quoted):
        if isinstance(content, DictConfig):
            values: Any = OmegaConf.to_container(content)
            keys |= set(flatten(values, f"{package}." if package else ""))
    return keys
