"""Give a stored config its secrets again, from the command line, the working folder or the environment."""

import contextlib
import functools
import json
import os
from collections.abc import Callable, Iterator
from typing import Any

from orchestrator.config.compose import compose
from orchestrator.config.identity import learn_secrets
from orchestrator.config.schema import Config, as_dict, from_dict
from orchestrator.config.search_path import ConfigDir
from orchestrator.config.user_code import snapshot_root
from orchestrator.credentials import detection
from orchestrator.credentials.arguments import map_values, names_of, split_arguments
from orchestrator.credentials.detection import VARIABLE_REFERENCE
from orchestrator.credentials.lookups import require_secrets
from orchestrator.errors import UserError
from orchestrator.redaction import holds_hidden
from orchestrator.store.tracking import tags
from orchestrator.store.tracking.store import RunInfo, Store
from orchestrator.terminal import note

_NEED_NO_SECRETS = ("name", "run_name", "notes", "tracking")
_ARGUMENTS = ("script", "arguments")

Place = tuple[str | int, ...]


def with_secrets(
    store: Store, run: RunInfo, stored: dict[str, Any], config: Config, config_dir: ConfigDir
) -> tuple[dict[str, Any], Config]:
    """Return a run's stored values and its config under the overrides, each with the secrets in place.

    Raises:
        UserError: A secret of the config or of the stored code is missing. The message names it.
    """
    learn_secrets(config)
    values = as_dict(config)
    script = values["script"]
    earlier_args = stored.get("script", {}).get("args", {})
    script["arguments"] = _arguments_with_secrets(run, script["arguments"], script["args"], earlier_args)
    from_files = functools.cache(lambda: _composed_again(store, run, config_dir))
    for place, text in list(_texts(values)):
        if place[0] not in _NEED_NO_SECRETS and place != _ARGUMENTS and _is_incomplete(text):
            _put(values, place, _secret_at(run, place, text, from_files))
    _require_variables_of_defaults(run, config)
    if code := snapshot_root():
        require_secrets(code, given=config.script.set)
    for place, text in list(_texts(stored)):
        if _is_the_same_but_for_secrets(place, text, _get(values, place)):
            _put(stored, place, _get(values, place))
    config = from_dict(values)
    learn_secrets(config)
    return stored, config


def _is_incomplete(text: str) -> bool:
    return holds_hidden(text) or VARIABLE_REFERENCE.search(text) is not None


def _is_the_same_but_for_secrets(place: Place, stored: str, now: Any) -> bool:
    if not isinstance(now, str | int) or not _is_incomplete(stored):
        return False
    if place != _ARGUMENTS:
        return detection.could_have_been(stored, str(now))
    before = split_arguments(stored)
    after = split_arguments(str(now))
    return len(before) == len(after) and all(
        old.prefix == new.prefix and detection.could_have_been(old.value, new.value)
        for old, new in zip(before, after, strict=True)
    )


def _arguments_with_secrets(
    run: RunInfo, line: str, args: dict[str, Any], earlier_args: dict[str, Any]
) -> str:
    """Return the line with its secrets. One that is given as `script.args.NAME` moves there from `args`."""

    def restored(name: str, text: str) -> str:
        if not _is_incomplete(text):
            return text
        names = names_of(name)
        for key in args:
            if key not in earlier_args and detection.normal_name(key) in names:
                return str(args.pop(key))
        found = _from_environment(text, names)
        if found is not None:
            return found
        if not names:
            raise _missing(run, "one of the script's arguments", "script.arguments='...'", text, names)
        raise _missing(run, f"the argument {names[0]}", f"script.args.{names[0]}=...", text, names)

    return map_values(line, restored)


def _secret_at(run: RunInfo, place: Place, text: str, from_files: Callable[[], dict[str, Any]]) -> Any:
    keys = [part for part in place if isinstance(part, str)]
    names = names_of(detection.normal_name(keys[-1]))
    if holds_hidden(text):
        value = _get(from_files(), place)
        is_given = isinstance(value, str | int) and not _is_incomplete(str(value))
        if is_given and detection.could_have_been(text, str(value)):
            return value
    found = _from_environment(text, names)
    if found is not None:
        return found
    # An override cannot reach into a list.
    first_index = next((depth for depth, part in enumerate(place) if isinstance(part, int)), len(place))
    key = ".".join(map(str, place[:first_index]))
    raise _missing(run, ".".join(map(str, place)), f"{key}=...", text, names)


def _from_environment(text: str, names: list[str]) -> str | None:
    if not holds_hidden(text):
        is_complete = all(name in os.environ for name in VARIABLE_REFERENCE.findall(text))
        return VARIABLE_REFERENCE.sub(lambda found: os.environ[found[1]], text) if is_complete else None
    for variable in _variables(text, names):
        value = os.environ.get(variable)
        if value and detection.could_have_been(text, value):
            note(f"Taking {names[0]} from the environment variable {variable}.")
            return value
    return None


def _variables(text: str, names: list[str]) -> list[str]:
    """Return the environment variables that would give this text its secret."""
    if not holds_hidden(text):
        return [name for name in VARIABLE_REFERENCE.findall(text) if name not in os.environ]
    return [name.upper() for name in names if detection.may_name_a_secret(name)]


def _missing(run: RunInfo, what: str, override: str, text: str, names: list[str]) -> UserError:
    fix = f"Give it again as an override, {override}"
    if variables := _variables(text, names):
        fix += f" or set the environment variable {variables[0]}."
    return UserError(f"In {run.name}, {what} held a credential, which was not stored.\n{fix}")


def _require_variables_of_defaults(run: RunInfo, config: Config) -> None:
    """Require the variables that a script's defaults read, since it would go on silently without one."""
    given = {*config.script.args, *(each.name for each in split_arguments(config.script.arguments))}
    given = {detection.normal_name(name) for name in given}
    for key, text in run.params.items():
        reference = VARIABLE_REFERENCE.fullmatch(text)
        if not (key.startswith("script.args.") and reference) or reference[1] in os.environ:
            continue
        name = detection.normal_name(key.removeprefix("script.args."))
        if not given.intersection(names_of(name)):
            raise _missing(run, f"the argument {name}", f"{key}=...", text, [])


def _composed_again(store: Store, run: RunInfo, config_dir: ConfigDir) -> dict[str, Any]:
    """Return what the run's first command gives with the working folder's config files, if it still works."""
    with contextlib.suppress(UserError):
        while origin := run.tags.get(tags.RERUN_OF) or run.tags.get(tags.FORKED_FROM):
            run = store.get_run(origin)
        words = json.loads(run.tags.get(tags.OVERRIDES, "[]"))
        if words[:1] == ["--config-dir"] and not store.is_remote:
            config_dir = config_dir or words[1]
        # The words may come from a server, and must not make Hydra read the environment or import anything.
        overrides = [word for word in words if "=" in word and "$" not in word and "hydra" not in word]
        return as_dict(compose(overrides, config_dir))
    return {}


def _texts(value: Any, place: Place = ()) -> Iterator[tuple[Place, str]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _texts(item, (*place, key))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _texts(item, (*place, index))
    elif isinstance(value, str):
        yield place, value


def _get(values: Any, place: Place) -> Any:
    try:
        for part in place:
            values = values[part]
    except (KeyError, IndexError, TypeError):
        return None
    return values


def _put(values: Any, place: Place, value: Any) -> None:
    _get(values, place[:-1])[place[-1]] = value
