"""Where config files are looked for: `--config-dir`, the user's own `conf/`, and ours."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException, MissingConfigException
from omegaconf.errors import OmegaConfBaseException

from orchestrator.compat.hydra import ConfigFile, Hydra, composed_files, new_app
from orchestrator.config import overrides as syntax
from orchestrator.config.schema import Config, as_dict, flatten
from orchestrator.errors import UserError, did_you_mean

_PACKAGE = Path(__file__).parents[1]
# A wheel holds conf/ inside the package, and a checkout beside it.
PACKAGED_CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
ConfigDir = str | Path | None


def groups(config_dir: ConfigDir = None) -> dict[str, list[str]]:
    """Return each config group with its options."""
    found: dict[str, set[str]] = {}
    for folder in (*user_folders(config_dir), PACKAGED_CONF):
        for file in folder.glob("*/**/*.yaml"):
            group, *option = file.relative_to(folder).with_suffix("").parts
            found.setdefault(group, set()).add("/".join(option))
    return {group: sorted(options) for group, options in sorted(found.items())}


def hydra_app(config_dir: ConfigDir = None) -> Hydra:
    """Return Hydra over our search path, with the settings' defaults."""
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
    """Return the user's folders of config files. The one that wins comes first."""
    folders = []
    if config_dir:
        folders.append(Path(config_dir).expanduser().resolve())
        if not folders[0].is_dir():
            raise UserError(f"--config-dir {config_dir} is not a folder.")
    local = Path.cwd() / "conf"
    if local.is_dir() and local.resolve() not in (*folders, PACKAGED_CONF.resolve()):
        folders.append(local)
    return folders


def user_file_keys(app: Hydra, overrides: Sequence[str], config_dir: ConfigDir) -> set[str]:
    """Return the keys that the user's own files give in this config."""
    if not user_folders(config_dir):
        return set()
    files = composed_files(app, syntax.all_quoted(overrides))
    return set(merged_values([file for file in files if file.is_users]))


def merged_values(files: list[ConfigFile]) -> dict[str, Any]:
    """Merge the files' values under their full dotted keys."""
    return {key: value for file in files for key, value in flatten(file.values, key_prefix(file)).items()}


def key_prefix(file: ConfigFile) -> str:
    if file.package:
        return f"{file.package}."
    return ""
