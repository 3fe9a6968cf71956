"""Take credentials out of what is printed, recorded or hashed, and put them back from the environment.

Every message (`terminal.note`), every param and tag (as it is written, and as it is read) and every stored
config passes through here. `credentials/` says what a secret is, and takes secrets out of stored code.
"""

import os
import re
from collections.abc import Callable
from typing import Any

from orchestrator.credentials import detection
from orchestrator.credentials.arguments import map_values
from orchestrator.credentials.connection_strings import ODD_USER_INFO
from orchestrator.credentials.detection import HIDDEN, VARIABLE_REFERENCE

HASHED_SECRET = "<secret>"
ARGUMENTS = "arguments"  # the last part of the key that holds a script's command line
# A password may hold any of /?#@, and so may a path. These are tried in order.
USER_INFO = re.compile(
    ODD_USER_INFO.pattern
    + r"""| (?<=://)(?:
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
_HASHED_USER_INFO = re.compile(r"(?<=://)[^/\s]*@")
_HASHED_QUERY = re.compile(r"(://[^\s?]*\?)[^\s'\")}\]]*")
# Three stars in place of a value. Between spaces, or among more stars, they are the user's own.
_HIDDEN_PART = re.compile(
    r"^\*\*\*$|(?:[?=:/'\"]|(?<=\S),(?=\*\*\*\])|--[\w-]+ |Bearer |/bot)\*\*\*(?![*\w])"
)
_INNER_PAIR = re.compile(r"""(?<=[{,]) ?(\w+) ?: ?(\$\{.*?\}|'[^']*'|"[^"]*"|[^,{}[\]]+)""")
_TWO_ITEMS = re.compile(r"""\[ ?('[^']*'|"[^"]*"|[^,[\]]+), ?('[^']*'|"[^"]*"|[^,[\]]+)\]""")
_PARSED_ARGUMENT = "script.args."  # the start of such a param's key
# What `without_secrets` leaves out. Stored hashes depend on these.
_EARLIER_VARIABLE = re.compile(r"(?i)TOKEN$|SECRET|PASSWORD|PASSWD|CREDENTIAL|(API|ACCESS|PRIVATE)_?KEY")
_EARLIER_KEY = re.compile(r"(?i)password|passwd|secret|(api|access)_?key|^((api|access|auth|hf)_)?token$")


def text_redactor(marks_users: bool = False) -> Callable[[str], str]:
    """Return a function that redacts a string. It reads the environment once, so it suits many."""
    variables = detection.environment_secrets()
    longest_first = sorted(variables, key=len, reverse=True)
    remembered = detection.remembered()

    def in_place_of_user(found: re.Match[str]) -> str:
        is_credential = ":" in found[0] or HIDDEN in found[0] or detection.looks_generated(found[0][:-1])
        if marks_users and is_credential:
            return f"{HIDDEN}@"
        return ""

    def redact_text(text: str) -> str:
        for secret in longest_first:
            text = text.replace(secret, f"${{oc.env:{variables[secret]}}}")
        for secret in remembered:
            text = text.replace(secret, HIDDEN)
        if "://" in text:
            text = _QUERY.sub(rf"\1{HIDDEN}", USER_INFO.sub(in_place_of_user, text))
        return detection.mask_by_form(text)

    return redact_text


def redact(value: Any, name: str = "", marks_users: bool = False) -> Any:
    """Return a copy of a string, or of nested lists and dicts, without credentials.

    An address loses its user, password and query. A secret from the environment becomes `${oc.env:NAME}`,
    and any other `***`. The secrets that their names reveal are remembered, and later hidden anywhere.

    Args:
        name: What the value is held under.
        marks_users: Whether an address keeps `***@`, which shows that its password has to be given again.
    """
    redact_text = text_redactor(marks_users)

    def redact_named(name: str, text: str) -> str:
        # A default may come from a file. A password that is a plain word is looked for only here.
        if name.startswith(_PARSED_ARGUMENT) and text in detection.from_files():
            return HIDDEN
        cleaned = redact_text(text)
        if VARIABLE_REFERENCE.fullmatch(cleaned) or not detection.is_named_secret(name, text):
            return cleaned
        detection.remember([text])
        return HIDDEN

    return map_texts(value, redact_named, name)


def map_texts(value: Any, change: Callable[[str, str], str], name: str = "") -> Any:
    """Return a copy of nested lists and dicts with `change(name, text)` in place of each text.

    The values in a script's command line are changed one by one, each under the name of its flag.
    """
    if isinstance(value, dict):
        return {key: map_texts(item, change, str(key)) for key, item in value.items()}
    if isinstance(value, list) or type(value) is tuple:
        items = [map_texts(item, change, held_as) for held_as, item in detection.named_items(name, value)]
        if isinstance(value, list):
            return items
        return tuple(items)
    if isinstance(value, str):
        if name.rpartition(".")[2] == ARGUMENTS:
            return map_values(value, change)
        return change(name, value)
    is_pin = type(value) is int and value > 999 and re.search("(?i)pass", name)
    if is_pin and detection.is_named_secret(name, str(value)):
        return change(name, str(value))
    return value


def hashed_form(value: Any) -> Any:
    """Return the form in which settings are hashed, so that a renewed secret continues the same run.

    Stored runs are found by that hash, so a change of these rules needs a way to find the earlier ones.
    """
    masked = detection.masker(with_files=False)

    def hashed(name: str, text: str) -> str:
        if detection.is_named_secret(name, text):
            return HASHED_SECRET
        text = ODD_USER_INFO.sub("", text)
        without_credentials = _HASHED_QUERY.sub(r"\1", _HASHED_USER_INFO.sub("", text))
        cleaned = masked("", without_credentials)
        if cleaned != without_credentials or holds_hidden(cleaned):
            cleaned = cleaned.replace(HIDDEN, HASHED_SECRET)
        return _HASHED_QUERY.sub(rf"\1{HIDDEN}", cleaned)

    return map_texts(value, hashed)


def without_secrets(value: Any) -> Any:
    """Return the form in which a sweep's values are hashed, and in which earlier releases hashed a run's."""
    if isinstance(value, dict):
        cleaned = {key: without_secrets(item) for key, item in value.items()}
        return {key: HIDDEN if _was_hidden(key, item) else item for key, item in cleaned.items()}
    if isinstance(value, list):
        return [without_secrets(item) for item in value]
    if not isinstance(value, str):
        return value
    text = _HASHED_QUERY.sub(rf"\1{HIDDEN}", _HASHED_USER_INFO.sub("", value))
    for name, secret in os.environ.items():
        if len(secret) >= 8 and secret in text and _EARLIER_VARIABLE.search(name):
            text = text.replace(secret, f"${{oc.env:{name}}}")
    return text


def _was_hidden(key: object, value: object) -> bool:
    if not isinstance(value, str) or VARIABLE_REFERENCE.fullmatch(value):
        return False
    return _EARLIER_KEY.search(str(key)) is not None


def needs_its_password(key: str) -> bool:
    """Return whether a stored address under this key must show that its password was left out.

    Data is found among the downloads without one, each command names its store, and notes do nothing.
    """
    return key.lstrip("+").partition(".")[0] not in ("data", "tracking", "name", "run_name", "notes")


def override_without_secrets(override: str, marks_users: bool = False) -> str:
    """Redact `key=value` as typed, also within a value such as `{api_key:abc}`."""
    key, equals, value = override.partition("=")
    if not equals or "://" in key:
        return str(redact(override))
    return f"{key}={value_without_secrets(key, value, marks_users and needs_its_password(key))}"


def value_without_secrets(key: str, value: str, marks_users: bool = False) -> str:
    """Redact the text that an override gives to a dotted key."""
    quoted = re.fullmatch(r"""(['"])((?:\\.|(?!\1).)*)\1""", value, re.DOTALL)
    if pair := _TWO_ITEMS.fullmatch(value):
        user = pair[1].strip("'\"")
        password = pair[2].strip("'\"")
        if detection.is_login(key, user, password) and redact(password, "password") == HIDDEN:
            return f"[{value_without_secrets(key, pair[1])},{HIDDEN}]"
    if not quoted:
        value = _INNER_PAIR.sub(_redacted_pair, value)
        return str(redact(value, key, marks_users))
    quote = quoted[1]
    text = quoted[2].replace(f"\\{quote}", quote)
    cleaned = str(redact(text, key, marks_users))
    if cleaned == text:
        return value
    if cleaned == HIDDEN:
        return HIDDEN
    return quote + cleaned.replace(quote, f"\\{quote}") + quote


def _redacted_pair(pair: re.Match[str]) -> str:
    is_hidden = redact(pair[2].strip("'\""), pair[1]) == HIDDEN
    if is_hidden:
        return f"{pair[1]}:{HIDDEN}"
    return pair[0]


def holds_hidden(value: Any) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return any(map(holds_hidden, value))
    return isinstance(value, str) and bool(_HIDDEN_PART.search(value))


def with_environment(value: Any) -> Any:
    """Put back the secrets that `redact` left as references.

    An address never gets one: a config from a shared server could otherwise send it anywhere.
    """
    return map_texts(value, _from_environment)


def _from_environment(_name: str, text: str) -> str:
    if reference := VARIABLE_REFERENCE.fullmatch(text):
        return os.environ.get(reference[1], text)
    return text
