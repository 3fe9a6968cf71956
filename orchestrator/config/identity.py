"""What makes two commands the same run."""

import hashlib
import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl

from orchestrator.config.checks import INCIDENTAL
from orchestrator.config.schema import Config, as_dict, flatten, schema_keys
from orchestrator.config.script import FIT_CALL, Script
from orchestrator.config.targets import named_objects
from orchestrator.config.user_code import code_hash, user_modules
from orchestrator.redaction import without_secrets

LENGTH_KEYS = ("trainer.epochs", "trainer.max_steps")
_QUERY = re.compile(r"://[^\s?]*\?([^\s#\"]*)")
# What signed addresses and tokens put in a query. It is renewed while the address means the same.
_CREDENTIAL = re.compile(
    r"(?i)x-(amz|goog)-.*|.*(signature|token|secret|password|credential|accesskeyid|accessid)|(api_?)?key"
    r"|expires|policy|key-pair-id|sig|s[eprtv]|spr|sk[a-z]+"
)


@dataclass(frozen=True)
class Identity:
    settings: str  # a hash of all that counts in the config, but for the length
    length: str
    data: str
    code: str
    preset: str = ""  # a hash of a pretrained encoder's files


def identify(config: Config, data_fingerprint: str, preset: str = "") -> Identity:
    values = essential_values(config)
    defaults = {name: key.default for name, key in schema_keys().items()}
    # Defaults are left out, so that a key added by a later release does not rename unfinished runs.
    chosen = {
        key: value for key, value in values.items() if key not in LENGTH_KEYS and value != defaults.get(key)
    }
    # The values have lost their queries, which may say which file is meant. Only the hash keeps them.
    typed = flatten(as_dict(config))
    chosen |= {f"{key}?": query for key in chosen if (query := _query_parameters(typed.get(key)))}
    return Identity(
        settings=hashlib.sha256(json.dumps(chosen, sort_keys=True).encode()).hexdigest(),
        length=json.dumps([values[key] for key in LENGTH_KEYS]),
        data=data_fingerprint,
        code=code_hash(modules_of(config)),
        preset=preset,
    )


def modules_of(config: Config) -> dict[str, Path]:
    """The user's files that a run of this config executes."""
    if config.script.path in (None, FIT_CALL):
        return user_modules(named_objects(config))
    return Script(config.script).modules()


def _query_parameters(value: Any) -> list[tuple[str, str]]:
    """Of all addresses in a value, without the credentials."""
    queries = _QUERY.findall(json.dumps(value, sort_keys=True))
    pairs = (pair for query in queries for pair in sorted(parse_qsl(query, keep_blank_values=True)))
    return [(name, text) for name, text in pairs if not _CREDENTIAL.fullmatch(name)]


def lengthened(old: str, new: str) -> dict[str, int | None]:
    """The new values of the limits that rose from one `Identity.length` to another. Empty if any fell."""
    limits = zip(LENGTH_KEYS, json.loads(old), json.loads(new), strict=True)
    changed = {key: (before, now) for key, before, now in limits if before != now}
    has_fallen = any((now or math.inf) < (before or math.inf) for before, now in changed.values())
    return {} if has_fallen else {key: now for key, (_, now) in changed.items()}


def essential_values(config: Config) -> dict[str, Any]:
    """The config without paths, placement, labels and intervals."""
    incidental = tuple(f"{name}." for name, key in schema_keys().items() if key.metadata.get(INCIDENTAL))
    flat = flatten(without_secrets(as_dict(config)))
    return {key: value for key, value in flat.items() if not f"{key}.".startswith(incidental)}


def differences(old: dict[str, Any], new: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    keys = dict.fromkeys([*old, *new])
    return {key: (old.get(key), new.get(key)) for key in keys if old.get(key) != new.get(key)}
