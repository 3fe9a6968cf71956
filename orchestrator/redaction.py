"""Take credentials out of what is printed, recorded or hashed, and put them back from the environment.

Every message (`terminal.note`), every param and tag (as it is written, and as it is read) and every stored
config passes through here. Users' data, code, checkpoints and predictions do not, and stay byte for byte.
"""

import os
import re
from collections.abc import Callable
from typing import Any

HIDDEN = "***"
_SHORTEST_SECRET = 8
_SECRET_VARIABLE = re.compile(
    r"TOKEN$|SECRET|PASSWORD|PASSWD|CREDENTIAL|(API|ACCESS|PRIVATE)_?KEY", re.IGNORECASE
)
_VARIABLE_REFERENCE = re.compile(r"\$\{oc\.env:(\w+)\}")
_SECRET_KEY = re.compile(
    r"password|passwd|secret|(api|access)_?key|^((api|access|auth|hf)_)?token$", re.IGNORECASE
)
# A password may hold any of /?#@, and so may a path. These are tried in order.
USER_INFO = re.compile(
    r"""(?<=://)(?:
        # A password that ends at the first @ before a host with a dot or a port,
        [^\s/?\#:\[]*:(?!\d+[/?\#]) (?:(?!://)\S){0,2000}? @(?=[\w-]+(?:\.[\w.-]+|:\d+)(?![^\s/?\#]*@))
        # or else at the last @.
      | [^\s/?\#:\[]*:(?!\d+[/?\#]) (?:(?!://)\S){0,2000} @
        # Digits and a slash are a port, unless another host and port follow.
      | [^\s/?\#:\[]*: (?:(?!://)\S){0,2000} @(?=[\w.-]+:\d)
        # A user or a token alone.
      | [^\s/?\#]*@
    )""",
    re.VERBOSE,
)
_QUERY = re.compile(r"(://[^\s?]{0,2000}\?)[^\s'\")}\]\\]*")
_FLAG = re.compile(r"""(--([\w-]+)[= ])([^\s'"-][^\s'"]*|'[^']*')""")  # among a script's arguments
_HASHED_USER_INFO = re.compile(r"(?<=://)[^/\s]*@")
_HASHED_QUERY = re.compile(r"(://[^\s?]*\?)[^\s'\")}\]]*")
_HIDDEN_PART = re.compile(rf"(\?|--[\w-]+[= ]){re.escape(HIDDEN)}")
_INNER_PAIR = re.compile(r"""(?<=[{,]) ?(\w+) ?: ?(\$\{.*?\}|'[^']*'|"[^"]*"|[^,{}[\]]+)""")


def text_redactor() -> Callable[[str], str]:
    """`redact` for many strings: it reads the environment once."""
    names = {
        secret: name
        for name, secret in os.environ.items()
        if len(secret) >= _SHORTEST_SECRET and _SECRET_VARIABLE.search(name)
    }
    longest_first = sorted(names, key=len, reverse=True)

    def redact_text(text: str) -> str:
        for secret in longest_first:
            text = text.replace(secret, f"${{oc.env:{names[secret]}}}")
        if "--" in text:
            text = _FLAG.sub(
                lambda flag: (
                    f"{flag[1]}{HIDDEN}"
                    if _is_literal_secret(flag[2].replace("-", "_"), flag[3])
                    else flag[0]
                ),
                text,
            )
        return _QUERY.sub(rf"\1{HIDDEN}", USER_INFO.sub("", text)) if "://" in text else text

    return redact_text


def redact(value: Any) -> Any:
    """A copy of a string, or of nested lists and dicts, without credentials.

    An address loses its user, password and query. The value of an environment variable that is named like a
    secret becomes `${oc.env:NAME}`. A string under a key such as `password` becomes `***`.
    """
    return _map_strings(value, text_redactor())


def _map_strings(value: Any, redact_text: Callable[[str], str]) -> Any:
    """Apply `redact_text` to every string in `value`, and hide the strings under keys that name a secret."""
    if isinstance(value, dict):
        cleaned = {key: _map_strings(item, redact_text) for key, item in value.items()}
        return {key: HIDDEN if _is_literal_secret(key, item) else item for key, item in cleaned.items()}
    if isinstance(value, list):
        return [_map_strings(item, redact_text) for item in value]
    return redact_text(value) if isinstance(value, str) else value


def _is_literal_secret(key: object, value: object) -> bool:
    return (
        isinstance(value, str)
        and bool(_SECRET_KEY.search(str(key)))
        and not _VARIABLE_REFERENCE.fullmatch(value)
    )


def without_secrets(value: Any) -> Any:
    """The form in which settings are hashed, so that a renewed token continues the same run.

    Stored runs are found by that hash, so these rules cannot change.
    """
    return _map_strings(value, _as_hashed)


def _as_hashed(text: str) -> str:
    text = _HASHED_QUERY.sub(rf"\1{HIDDEN}", _HASHED_USER_INFO.sub("", text))
    for name, secret in os.environ.items() if len(text) >= _SHORTEST_SECRET else ():
        if len(secret) >= _SHORTEST_SECRET and secret in text and _SECRET_VARIABLE.search(name):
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
    if isinstance(value, str) and (match := _VARIABLE_REFERENCE.fullmatch(value)):
        return os.environ.get(match[1], value)
    return value
