"""Compose a config through Hydra, from our groups and the user's own `conf/`."""

import functools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import yaml
from hydra.core.override_parser.types import Override
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from orchestrator.compat.hydra import Hydra, group_choices
from orchestrator.config import overrides as syntax
from orchestrator.config.checks import require
from orchestrator.config.data import SEVERAL, TARGET_KINDS
from orchestrator.config.group_choices import FOR_ANY_OPTIMIZER, app_for_choices, refuse_contradictions
from orchestrator.config.history import check_history
from orchestrator.config.model_defaults import model_overrides
from orchestrator.config.schema import (
    OPEN_SECTIONS,
    Config,
    as_dict,
    flatten,
    from_dict,
    schema_keys,
    unknown_key,
)
from orchestrator.config.script import FIT_CALL, Script, applies_to_scripts, is_passed_to_script
from orchestrator.config.search_path import (
    PACKAGED_CONF,
    ConfigDir,
    groups,
    hydra_errors,
    user_file_keys,
    user_folders,
)
from orchestrator.config.targets import TARGET, check_targets
from orchestrator.errors import UserError, did_you_mean

# The choices of the ordinary experiments, which give way to those that a kind of target needs.
_ORDINARY = {"task": ("classification", "regression"), "model": ("mlp", "deep_mlp", "cnn", "bag_of_subwords")}
_NEEDED_BY_KIND = {**TARGET_KINDS, SEVERAL: ("task=several",)}
_ONLY_FOR_KINDS = {
    "schedule.floor": ("cosine", "plateau"),
    "schedule.factor": ("plateau",),
    "schedule.patience": ("plateau",),
    "search.grace": ("asha",),
    "search.reduction": ("asha",),
    "search.rounds": ("pbt",),
    "search.replace": ("pbt",),
    "search.factor": ("pbt",),
}
_USUAL_OPEN_KEYS = ("optimizer.learning_rate", "model.dropout", "model._target_", "task.loss")


def compose(overrides: Sequence[str], config_dir: ConfigDir = None) -> Config:
    typed = syntax.keys_of(overrides)
    if "script.path" in typed:
        return _with_script_overrides(as_dict(Config()), overrides)
    app, composed = _compose(overrides, config_dir)
    choices = dict(composed.hydra.runtime.choices)
    with hydra_errors():
        ours = OmegaConf.masked_copy(composed, [str(key) for key in composed if key != "hydra"])
        values: Any = OmegaConf.to_container(ours, resolve=True, throw_on_missing=True)
    if "experiment" in values:
        raise UserError(
            f"experiment/{choices.get('experiment')}.yaml must start with the line: # @package _global_"
        )
    refuse_contradictions(overrides, config_dir)
    in_user_files = user_file_keys(app, overrides, config_dir)
    syntax.check_hydra_keys(typed | in_user_files)
    if needed := _needed_by_target(values, choices, typed | in_user_files):
        return compose([*needed, *overrides], config_dir)
    in_user_files = {".".join(key.split(".")[:2]) for key in in_user_files}
    for section in OPEN_SECTIONS:
        _drop_inherited_arguments(section, values, choices.get(section), keep=typed | in_user_files)
    config = from_dict(values)
    if config.script != Config().script:
        raise UserError(
            "The keys under script. need a script.\nName it: python -m orchestrator run key=value SCRIPT.py"
        )
    _refuse_unused(config, _ONLY_FOR_KINDS)
    check_targets(config, forced=in_user_files | _added_keys(overrides))
    check_history(config)
    return config


def override_stored(stored: dict[str, Any], overrides: Sequence[str], config_dir: ConfigDir = None) -> Config:
    """Return a run's stored config with overrides on top. A group override replaces that whole section."""
    values = as_dict(from_dict(stored))
    if values["script"]["path"]:
        return _with_script_overrides(values, overrides)
    known_groups = groups(config_dir)
    for text in sorted(overrides, key=lambda text: syntax.key_of(text) not in known_groups):
        key = syntax.key_of(text)
        if key == "experiment":
            raise UserError("A stored run keeps its experiment. Override single keys, or start a new run.")
        if key in known_groups:
            values[key] = as_dict(compose([text], config_dir))[key]
        elif key.startswith(("hydra.", "hydra/")):
            syntax.check_hydra_keys([key])
        else:
            _check_key(text, config_dir)
            _apply(text, key, values)
    config = from_dict(values)
    _refuse_unused(config, syntax.keys_of(overrides))
    check_targets(config, forced={*flatten(stored), *_added_keys(overrides)})
    check_history(config)
    return config


def sweeper_params(overrides: Sequence[str], config_dir: ConfigDir = None) -> list[str]:
    """Return the experiment file's `hydra.sweeper.params` as overrides."""
    if "script.path" in syntax.keys_of(overrides):
        return []
    fixed = [text for text in overrides if not syntax.parse(text).is_sweep_override()]
    with hydra_errors():
        _, composed = _compose(fixed, config_dir)
        params = composed.hydra.sweeper.params or {}
        return [f"{key}={value}" for key, value in params.items()]


def _with_script_overrides(values: dict[str, Any], overrides: Sequence[str]) -> Config:
    """Apply overrides to a script's config. No file is composed, as a `conf/` may be the script's own."""
    for text in overrides:
        key = syntax.key_of(text)
        syntax.quoted(text)  # a word that is no override is refused as such
        if not applies_to_scripts(key):
            raise UserError(
                f"{key} does not apply to a script, which has its own data, model and training.\n"
                "Pass an argument with script.args.NAME=VALUE, or set a constant with script.set.NAME=VALUE."
            )
        if key in ("device", "search"):
            key += ".kind"
        _apply(text, key, values)
    _restore_spelling(values, overrides)
    config = from_dict(values)
    _refuse_unused(config, syntax.keys_of(overrides))
    if config.script.path != FIT_CALL:
        Script(config.script).check()
    elif config.script.args or config.script.set:
        raise UserError(
            "script.args and script.set need a script.\nUse them with python -m orchestrator run."
        )
    return config


def _restore_spelling(values: dict[str, Any], overrides: Sequence[str]) -> None:
    """Give the script `1.10` where it takes text, although Hydra has read a number."""
    texts = [text for text in overrides if is_passed_to_script(syntax.key_of(text))]
    if not texts or values["script"]["path"] == FIT_CALL:
        return
    script = Script(from_dict(values).script)
    if not script.is_python:
        return
    for text in texts:
        key = syntax.key_of(text)
        typed = text.partition("=")[2].strip()
        as_meant = functools.partial(script.as_meant, key, typed=typed)
        _apply(text, key, values, as_meant)


def with_model_defaults(app: Hydra, overrides: Sequence[str], config_dir: ConfigDir = None) -> list[str]:
    """Return the overrides, after those that the chosen model brings."""
    typed = syntax.keys_of(overrides)
    if "model" not in typed and not user_folders(config_dir):
        return list(overrides)  # no experiment of ours chooses such a model
    choices = group_choices(app, syntax.all_quoted(overrides))
    return [*model_overrides(choices, lambda: typed | user_file_keys(app, overrides, config_dir)), *overrides]


def _compose(overrides: Sequence[str], config_dir: ConfigDir) -> tuple[Hydra, DictConfig]:
    for text in overrides:
        _single(text)
        _check_key(text, config_dir)
    with hydra_errors(config_dir):
        app = app_for_choices(overrides, config_dir)
        quoted = syntax.all_quoted(with_model_defaults(app, overrides, config_dir))
        return app, app.compose_config("config", quoted, RunMode.RUN, from_shell=False)


def _needed_by_target(values: dict[str, Any], choices: dict[str, str], chosen: set[str]) -> list[str]:
    """Return the overrides that follow from the kind of target, but for the `chosen` keys."""
    kind = from_dict({"data": values.get("data")}).data.kind_of_target
    needed = []
    for text in _NEEDED_BY_KIND[kind]:
        key = syntax.key_of(text)
        gives_way = key not in _ORDINARY or choices.get(key) in _ORDINARY[key]
        if gives_way and chosen.isdisjoint([key, f"{key}.{TARGET}"]):
            needed.append(text)
    return needed


def _apply(
    text: str, key: str, values: dict[str, Any], convert: Callable[[Any], Any] = lambda value: value
) -> None:
    override = _single(text)
    *parents, leaf = key.split(".")
    section = values
    for depth, parent in enumerate(parents, 1):
        if section.get(parent) is None:
            section[parent] = {}
        section = section[parent]
        if not isinstance(section, dict):
            whole = ".".join(parents[:depth])
            raise UserError(f"{whole} has no keys of its own. Give its whole value, as {whole}=...")
    if override.is_delete():
        section.pop(leaf, None)
        return
    with hydra_errors():
        resolved: Any = OmegaConf.to_container(OmegaConf.create([override.value()]), resolve=True)
    section[leaf] = convert(resolved[0])


def _added_keys(overrides: Sequence[str]) -> set[str]:
    return {syntax.key_of(text) for text in overrides if text.startswith("+")}


def _refuse_unused(config: Config, keys: Iterable[str]) -> None:
    """Refuse keys that the chosen kind ignores. Pass no stored keys: they may hold older defaults."""
    for key in sorted(_ONLY_FOR_KINDS.keys() & keys):
        section, name = key.split(".")
        settings = getattr(config, section)
        kinds = _ONLY_FOR_KINDS[key]
        value = getattr(settings, name)
        is_used = settings.kind in kinds or value == schema_keys()[key].default
        require(is_used, key, value, f"used with {section}={' or '.join(kinds)}")


def _single(text: str) -> Override:
    """Parse an override, and refuse one that gives several values."""
    override = syntax.parse(text, multirun=False)
    if override.is_sweep_override():
        raise UserError(
            f"{str(override.input_line).lstrip('+')} gives several values.\n"
            "Add -m to try each, or put a list in brackets."
        )
    return override


def _check_key(text: str, config_dir: ConfigDir) -> None:
    key = syntax.key_of(text)
    section = key.partition(".")[0]
    if key in schema_keys() and key not in OPEN_SECTIONS:
        return
    known_groups = groups(config_dir)
    if key in known_groups:
        choice = syntax.parse(text).value()
        is_known = isinstance(choice, list | dict) or str(choice).removesuffix(".yaml") in known_groups[key]
        if not is_known and not text.startswith("~"):
            name = text.partition("=")[2]
            hint = did_you_mean(name, known_groups[key])
            if key in OPEN_SECTIONS and re.fullmatch(r"\w+(\.\w+)+", name.removesuffix(".yaml")):
                hint = f"For a class or a function, write {key}._target_={name}"
            raise UserError(f"There is no {key} named {name}. {hint}")
        return
    is_hydras = section == "hydra" or re.search("[@/]", key)
    is_open = section in OPEN_SECTIONS or key.rpartition(".")[0] in schema_keys()
    if not is_hydras and not is_open:
        raise unknown_key(key, [*known_groups, *_USUAL_OPEN_KEYS])


def _drop_inherited_arguments(
    section: str, values: dict[str, Any], choice: str | None, keep: set[str]
) -> None:
    """Keep the arguments that our file gave its class from going to another `_target_`."""
    packaged_file = PACKAGED_CONF / section / f"{choice}.yaml"
    if not packaged_file.is_file() or not isinstance(values.get(section), dict):
        return
    target = values[section].get(TARGET)
    if target == yaml.safe_load(packaged_file.read_bytes()).get(TARGET, target):
        return
    keep = {key.split(".")[1] for key in keep if key.startswith(f"{section}.")} | {TARGET}
    if section == "optimizer":
        keep |= set(FOR_ANY_OPTIMIZER)
    values[section] = {name: value for name, value in values[section].items() if name in keep}
