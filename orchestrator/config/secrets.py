"""Credentials in a config: left out of its identity and its overrides, and put back from the environment."""

import os
import re
from typing import Any

from orchestrator.redaction import (
    HIDDEN,
    SECRET_VARIABLE,
    SHORTEST_SECRET,
    VARIABLE_REFERENCE,
    map_strings,
    redact,
)

_HASHED_USER_INFO = re.compile(r"(?<=://)[^/\s]*@")
_HASHED_QUERY = re.compile(r"(://[^\s?]*\?)[^\s'\")}\]]*")
_HIDDEN_PART = re.compile(rf"(\?|--[\w-]+[= ]){re.escape(HIDDEN)}")
_INNER_PAIR = re.compile(r"""(?<=[{,]) ?(\w+) ?: ?(\$\{.*?\}|'[^']*'|"[^"]*"|[^,{}[\]]+)""")


def without_secrets(value: Any) -> Any:
    """The form in which settings are hashed, so that a renewed token continues the same run.

    Stored runs are found by that hash, so these rules cannot change.
    """
    return map_strings(value, _as_hashed)


def _as_hashed(text: str) -> str:
    text = _HASHED_QUERY.sub(rf"\1{HIDDEN}", _HASHED_USER_INFO.sub("", text))
    for name, secret in os.environ.items() if len(text) >= SHORTEST_SECRET else ():
        if len(secret) >= SHORTEST_SECRET and secret in text and SECRET_VARIABLE.search(name):
            text = text.replace(secret, f"${{oc.env:{name}}}")
    return text


def override_without_secrets(override: str) -> str:
    """`redact` for `key=value` as typed, also within a value such as `{api_key:abc}`."""
    key, equals, value = override.partition("=")
    if not equals or "://" in key:
        return str(redact(override))
    return f"{key}={value_without_secrets(key, value)}"


def value_without_secrets(key: str, value: str) -> str:
    """`redact` for the text that an override gives to a dotted key."""
    leaf = key.rpartition(".")[2]
    value = _INNER_PAIR.sub(_redacted_pair, redact(value))
    return str(redact({leaf: value})[leaf])


def _redacted_pair(pair: re.Match[str]) -> str:
    return f"{pair[1]}:{HIDDEN}" if redact({pair[1]: pair[2]})[pair[1]] == HIDDEN else pair[0]


def holds_hidden(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(holds_hidden, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and (value == HIDDEN or bool(_HIDDEN_PART.search(value)))


def with_environment(value: Any) -> Any:
    """Put back the secrets that `redact` left as references. An address never gets one: a config
    from a shared server could otherwise send it anywhere."""
    if isinstance(value, dict):
        return {key: with_environment(item) for key, item in value.items()}
    if isinstance(value, list):
        return [with_environment(item) for item in value]
    if isinstance(value, str) and (match := VARIABLE_REFERENCE.fullmatch(value)):
        return os.environ.get(match[1], value)
    return value
