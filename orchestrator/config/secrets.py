"""Keep credentials out of whatever is stored or shown."""

import os
import re
from typing import Any

HIDDEN = "***"
_USER_INFO = re.compile(r"(?<=://)[^/\s]*@")
_QUERY = re.compile(r"(://[^\s?]*\?)[^\s'\")}\]]*")
_SECRET_VARIABLE = re.compile(
    r"TOKEN$|SECRET|PASSWORD|PASSWD|CREDENTIAL|(API|ACCESS|PRIVATE)_?KEY", re.IGNORECASE
)
_SECRET_KEY = re.compile(
    r"password|passwd|secret|(api|access)_?key|^((api|access|auth|hf)_)?token$", re.IGNORECASE
)
_VARIABLE_REFERENCE = re.compile(r"\$\{oc\.env:(\w+)\}")
_INNER_PAIR = re.compile(r"""(?<=[{,]) ?(\w+) ?: ?(\$\{.*?\}|'[^']*'|"[^"]*"|[^,{}[\]]+)""")
_SHORTEST_SECRET = 8


def without_secrets(value: Any) -> Any:
    """Hide an address's user and query. A secret from the environment becomes a reference to its variable."""
    if isinstance(value, dict):
        cleaned = {key: without_secrets(item) for key, item in value.items()}
        return {key: HIDDEN if _is_literal_secret(key, item) else item for key, item in cleaned.items()}
    if isinstance(value, list):
        return [without_secrets(item) for item in value]
    if not isinstance(value, str):
        return value
    value = _QUERY.sub(rf"\1{HIDDEN}", _USER_INFO.sub("", value))
    for name, secret in os.environ.items() if len(value) >= _SHORTEST_SECRET else ():
        if len(secret) >= _SHORTEST_SECRET and secret in value and _SECRET_VARIABLE.search(name):
            value = value.replace(secret, f"${{oc.env:{name}}}")
    return value


def override_without_secrets(override: str) -> str:
    """The same for `key=value` as typed, also within a value such as `{api_key:abc}`."""
    key, equals, value = override.partition("=")
    if not equals or "://" in key:
        return str(without_secrets(override))
    leaf = key.rpartition(".")[2]
    value = _INNER_PAIR.sub(lambda pair: f"{pair[1]}:{without_secrets({pair[1]: pair[2]})[pair[1]]}", value)
    return f"{key}={without_secrets({leaf: value})[leaf]}"


def holds_hidden(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(holds_hidden, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and (value == HIDDEN or f"?{HIDDEN}" in value)


def with_environment(value: Any) -> Any:
    """Put back the secrets that `without_secrets` left as references. An address never gets one: a config
    from a shared server could otherwise send it anywhere."""
    if isinstance(value, dict):
        return {key: with_environment(item) for key, item in value.items()}
    if isinstance(value, list):
        return [with_environment(item) for item in value]
    if isinstance(value, str) and (match := _VARIABLE_REFERENCE.fullmatch(value)):
        return os.environ.get(match[1], value)
    return value


def _is_literal_secret(key: object, value: object) -> bool:
    return (
        isinstance(value, str)
        and bool(_SECRET_KEY.search(str(key)))
        and not _VARIABLE_REFERENCE.fullmatch(value)
    )
