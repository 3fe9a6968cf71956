"""Make a group's option that is chosen on the command line take effect, or refuse it.

Hydra composes an experiment after the groups, so its `model._target_` would undo `model=cnn`.
"""

from collections.abc import Sequence
from typing import Any

import yaml

from orchestrator.compat.hydra import (
    ConfigFile,
    Hydra,
    composed_files,
    file_values,
    group_choices,
    leave_out_keys,
)
from orchestrator.config import overrides as syntax
from orchestrator.config.schema import flatten
from orchestrator.config.search_path import (
    PACKAGED_CONF,
    ConfigDir,
    groups,
    hydra_app,
    key_prefix,
    merged_values,
    user_folders,
)
from orchestrator.config.targets import TARGET
from orchestrator.errors import UserError

# These say what an option is.
_DEFINING = (TARGET, "kind", "source", "path")
# Our options differ in these too, but an experiment that sets them means them for any option.
_TUNING = ("model.dropout", "data.validation_fraction")
FOR_ANY_OPTIMIZER = ("learning_rate", "clipnorm", "global_clipnorm", "clipvalue")


def app_for_choices(overrides: Sequence[str], config_dir: ConfigDir) -> Hydra:
    """Return Hydra over our search path, less the keys in files that would undo a typed choice."""
    app = hydra_app(config_dir)
    options = groups(config_dir)
    chosen = _typed_choices(overrides, options)
    if not chosen or not user_folders(config_dir):
        return app  # no experiment of ours undoes an option of ours
    quoted = syntax.all_quoted(overrides)
    files = composed_files(app, quoted)
    own_choices = group_choices(app, [text for text in quoted if syntax.key_of(text) not in chosen])
    left_out: dict[str, set[str]] = {}
    for group, option in chosen.items():
        places = [place for place, file in enumerate(files) if file.path.startswith(f"{group}/")]
        if not places:
            continue
        own = [files[place] for place in places]
        later = files[places[-1] + 1 :]
        is_another = own_choices.get(group) != option
        keys = _defining_keys(group, own, later)
        if is_another:
            keys |= _distinguishing_keys(app, group, options[group], own)
        if not any(file.is_users for file in own):
            later = [file for file in later if file.is_users]
        if group == "data":
            _refuse_other_rows(option, merged_values(own), later, syntax.keys_of(overrides), is_another)
        for file in later:
            prefix = key_prefix(file)
            inner = {key.removeprefix(prefix) for key in keys if key.startswith(prefix)}
            left_out.setdefault(file.path, set()).update(inner)
    leave_out_keys(app, left_out)
    return app


def refuse_contradictions(overrides: Sequence[str], config_dir: ConfigDir) -> None:
    """Refuse one of our options together with a key that makes it another, as `model._target_` does."""
    texts = {syntax.key_of(text): text for text in overrides if not text.startswith("~")}
    for group, option in _typed_choices(overrides, groups(config_dir)).items():
        name = f"{group}/{option}.yaml"
        if any((folder / name).exists() for folder in user_folders(config_dir)):
            continue  # its arguments may be meant for both classes
        for key in (f"{group}.{TARGET}", f"{group}.kind"):
            if key not in texts:
                continue
            stated = flatten(yaml.safe_load((PACKAGED_CONF / name).read_bytes()), f"{group}.")
            if key in stated and syntax.parse(texts[key]).value() != stated[key]:
                raise UserError(
                    f"{group}={option} cannot take effect, as {texts[key].lstrip('+')} replaces it.\n"
                    "Leave out one of them."
                )


def _typed_choices(overrides: Sequence[str], options: dict[str, list[str]]) -> dict[str, str]:
    chosen = {}
    for text in overrides:
        group = syntax.key_of(text)
        if group in options and group != "experiment" and not text.startswith("~"):
            option = syntax.parse(text).value()
            if isinstance(option, str | int | float):
                chosen[group] = str(option).removesuffix(".yaml")
    return chosen


def _defining_keys(group: str, own: list[ConfigFile], later: list[ConfigFile]) -> set[str]:
    """Return the keys that say what the option is, and the arguments that were meant for another class."""
    stated = merged_values(own)
    keys = {f"{group}.{name}" for name in _DEFINING} & stated.keys()
    replaced = merged_values(later)
    target = f"{group}.{TARGET}"
    if target in stated and replaced.get(target, stated[target]) != stated[target]:
        keys |= {".".join(key.split(".")[:2]) for key in replaced if key.startswith(f"{group}.")}
    return keys - {f"optimizer.{name}" for name in FOR_ANY_OPTIMIZER}


def _distinguishing_keys(app: Hydra, group: str, options: list[str], own: list[ConfigFile]) -> set[str]:
    """Return the keys that tell the option from others of its class, as `hidden` does `deep_mlp`."""
    stated = merged_values(own)
    target = f"{group}.{TARGET}"
    keys = set()
    for option in options:
        if any(file.path.removesuffix(".yaml") == f"{group}/{option}" for file in own):
            continue
        other = flatten(file_values(app, f"{group}/{option}"), key_prefix(own[-1]))
        if other.get(target, stated.get(target)) == stated.get(target):
            keys |= {key for key, value in stated.items() if other.get(key, value) != value}
            keys |= merged_values(own[-1:]).keys() - other.keys() - {target}
    if any(file.is_users for file in own):
        return keys
    return keys - set(_TUNING)


def _refuse_other_rows(
    option: str, stated: dict[str, Any], later: list[ConfigFile], typed: set[str], is_another: bool
) -> None:
    """Refuse a file's `data.path` or `data.source`, which may or may not be meant for the chosen data."""
    given = merged_values(later)
    source = stated.get("data.source")
    has_other_source = bool(source) and given.get("data.source", source) != source
    if not is_another and not has_other_source:
        return
    key = "data.path" if source else "data.source"
    if given.get(key) and key not in stated and key not in typed:
        file = next(file for file in reversed(later) if key in merged_values([file]))
        raise UserError(
            f"data={option} cannot take effect, as {file.path}.yaml names other rows in {key}.\n"
            f"Add {key}=null, or give {key} on the command line if you mean both."
        )
