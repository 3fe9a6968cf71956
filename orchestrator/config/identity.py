"""What makes two commands the same run."""

import contextlib
import hashlib
import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl

from orchestrator.config.checks import INCIDENTAL
from orchestrator.config.schema import Config, as_dict, flatten, schema_keys
from orchestrator.config.script import FIT_CALL, Script
from orchestrator.config.targets import named_objects
from orchestrator.config.user_code import code_hash, parsed, user_modules
from orchestrator.credentials.arguments import declared_aliases
from orchestrator.credentials.detection import CREDENTIAL_PARAMETER, set_aliases
from orchestrator.credentials.read_files import watch_reads
from orchestrator.credentials.stored_files import stored_modules
from orchestrator.errors import UserError
from orchestrator.redaction import hashed_form, redact

LENGTH_KEYS = ("trainer.epochs", "trainer.max_steps")
_QUERY = re.compile(r"://[^\s?]*\?([^\s#\"]*)")


@dataclass(frozen=True)
class Identity:
    settings: str  # a hash of all that counts in the config, but for the length
    length: str
    data: str
    code: str
    preset: str = ""  # a hash of a pretrained encoder's files


def forked_hash(settings: str, origin: str) -> str:
    """Return the settings' hash for a run that starts from the checkpoint `origin`."""
    return hashlib.sha256(f"{settings} {origin}".encode()).hexdigest()


def identify(config: Config, data_fingerprint: str, preset: str = "") -> Identity:
    values = essential_values(config)
    return Identity(
        settings=settings_hash(config, values),
        length=json.dumps([values[key] for key in LENGTH_KEYS]),
        data=data_fingerprint,
        code=code_hash(modules_of(config)),
        preset=preset,
    )


def learn_secrets(config: Config) -> None:
    """Find the secrets in a config and its code, so that all that is recorded later can leave them out."""
    set_aliases({})
    watch_reads()
    # A stored config may name code that is gone. Whatever needs that code reports it.
    with contextlib.suppress(UserError, OSError, SyntaxError):
        modules = modules_of(config)
        stored_modules(modules)
        if config.script.path:
            set_aliases(declared_aliases(tuple(map(parsed, modules.values()))))
    redact(as_dict(config))


def settings_hash(config: Config, values: dict[str, Any]) -> str:
    defaults = {name: key.default for name, key in schema_keys().items()}
    # Defaults are left out, so that a key added by a later release does not rename unfinished runs.
    chosen = {
        key: value for key, value in values.items() if key not in LENGTH_KEYS and value != defaults.get(key)
    }
    # The values have lost their queries, which may say which file is meant. Only the hash keeps them.
    typed = flatten(as_dict(config))
    chosen |= {f"{key}?": query for key in chosen if (query := _query_parameters(typed.get(key)))}
    return hashlib.sha256(json.dumps(chosen, sort_keys=True).encode()).hexdigest()


def modules_of(config: Config) -> dict[str, Path]:
    """Return the user's files that a run of this config executes."""
    if config.script.path in (None, FIT_CALL):
        return user_modules(named_objects(config))
    return Script(config.script).modules()


def _query_parameters(value: Any) -> list[tuple[str, str]]:
    """Return the query parameters of all addresses in a value, without the credentials."""
    queries = _QUERY.findall(json.dumps(value, sort_keys=True))
    pairs = (pair for query in queries for pair in sorted(parse_qsl(query, keep_blank_values=True)))
    return [(name, text) for name, text in pairs if not CREDENTIAL_PARAMETER.fullmatch(name)]


def lengthened(old: str, new: str) -> dict[str, int | None]:
    """Return the limits that rose from one `Identity.length` to another, or nothing if any fell."""
    risen = {}
    for key, before, now in zip(LENGTH_KEYS, json.loads(old), json.loads(new), strict=True):
        if (now or math.inf) < (before or math.inf):
            return {}
        if now != before:
            risen[key] = now
    return risen


def essential_values(config: Config, hide: Callable[[Any], Any] = hashed_form) -> dict[str, Any]:
    """Return the config without paths, placement, labels and intervals, its secrets hidden by `hide`."""
    incidental = tuple(f"{name}." for name, key in schema_keys().items() if key.metadata.get(INCIDENTAL))
    learn_secrets(config)
    flat = flatten(hide(as_dict(config)))
    return {key: value for key, value in flat.items() if not f"{key}.".startswith(incidental)}


def differences(old: dict[str, Any], new: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    keys = dict.fromkeys([*old, *new])
    return {key: (old.get(key), new.get(key)) for key in keys if old.get(key) != new.get(key)}
