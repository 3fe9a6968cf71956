"""Take credentials out of text before it is printed or recorded.

Every message (`terminal.note`), every param and tag (as it is written, and as it is read) and every stored
config passes through here. Users' data, code, checkpoints and predictions do not, and stay byte for byte.
"""

import os
import re
from collections.abc import Callable
from typing import Any

HIDDEN = "***"
SHORTEST_SECRET = 8
SECRET_VARIABLE = re.compile(
    r"TOKEN$|SECRET|PASSWORD|PASSWD|CREDENTIAL|(API|ACCESS|PRIVATE)_?KEY", re.IGNORECASE
)
VARIABLE_REFERENCE = re.compile(r"\$\{oc\.env:(\w+)\}")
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


def text_redactor() -> Callable[[str], str]:
    """`redact` for many strings: it reads the environment once."""
    names = {
        secret: name
        for name, secret in os.environ.items()
        if len(secret) >= SHORTEST_SECRET and SECRET_VARIABLE.search(name)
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
    return map_strings(value, text_redactor())


def map_strings(value: Any, redact_text: Callable[[str], str]) -> Any:
    """Apply `redact_text` to every string in `value`, and hide the strings under keys that name a secret."""
    if isinstance(value, dict):
        cleaned = {key: map_strings(item, redact_text) for key, item in value.items()}
        return {key: HIDDEN if _is_literal_secret(key, item) else item for key, item in cleaned.items()}
    if isinstance(value, list):
        return [map_strings(item, redact_text) for item in value]
    return redact_text(value) if isinstance(value, str) else value


def _is_literal_secret(key: object, value: object) -> bool:
    return (
        isinstance(value, str)
        and bool(_SECRET_KEY.search(str(key)))
        and not VARIABLE_REFERENCE.fullmatch(value)
    )
