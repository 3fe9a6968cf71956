"""Tell a secret by its name, its value and its origin.

A name such as `password` is enough. One such as `token` or `key` also has meanings in machine learning, so
its value must look generated. The keys of well-known services, and passwords in addresses, need no name.
"""

import functools
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from orchestrator.credentials.connection_strings import ODD_USER_INFO, replace_passwords
from orchestrator.credentials.korean_names import in_english

HIDDEN = "***"
VARIABLE_REFERENCE = re.compile(r"\$\{oc\.env:(\w+)\}")
SHORTEST_TO_SEARCH_FOR = 8

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\W\x00-\x7f]+")
_CERTAIN_NAME = re.compile(
    r"password|passwd|passphrase|secret(?!ar|ion)|credential"
    r"|(?:^|_)(?:api|access|private|auth|license|subscription|signing|encryption)_?key"
    r"|(?:^|_)(?:api|access|auth|bearer|refresh|session|bot|hf|hub|github|gitlab|slack|wandb|db|smtp)"
    r"_?(?:token|pass|pwd|pw)(?:_|$)"
)
_POSSIBLE_NAME = re.compile(r"(?:^|_)(?:token|key|auth|authorization|pass|pwd|pw|login|cookie)(?:_\d+)?$")
_LOGIN_NAME = re.compile(r"(?:^|_)(?:login|auth|creds|credentials?)(?:_info|_pair)?$")
_MAIL_ADDRESS = re.compile(r"[\w.+-]+@[\w-]+(?:\.[\w-]+)+")
_APP_PASSWORD = re.compile(r"[a-z]{4}(?:[ -][a-z]{4}){3}")  # as Google and Apple issue them
_HARMLESS_NAME = re.compile(
    # Its last word only says where a secret is, or what it is like,
    r"(?:^|_)(?:file|path|dir|folder|name|env|var|variable|column|col|field|header|prompt|url|uri|type|kind"
    r"|mode|label|pattern|length|len|size|word|help|message|dataset|data|model|sha|hash|commit|revision)s?$"
    # or it is a token or a key as machine learning means them.
    r"|(?:^|_)(?:pad|padding|unk|unknown|oov|bos|eos|sos|cls|sep|mask|start|end|stop|special|split|input"
    r"|output|sort|cache|label|target|feature|column|metric|model|layer|data|group|primary|object|run|public)"
    r"_(?:token|key)$"
)
_PLACEHOLDER = re.compile(
    r"(?i)\s*|none|null|true|false|auto|\*+|\.+|x+|<.*>|\[.*\]|\{.*\}|\$\{.*\}|\$[a-z_]+|%(?:\(\w+\))?s"
    r"|your[\W_].*"
)
_FILE_NAME = re.compile(
    r"(?:\.{1,2}|~)/.*|.*\.(?:jsonl?|ya?ml|toml|txt|[ct]sv|pem|key|env|ini|cfg|py|parquet|np[yz]|h5|keras|gz|zip)"
)
# A word or a number as people write them, such as `word2vec`, `resnet101`, `MobileNetV3Small` or `2024`.
_WRITTEN_WORD = re.compile(
    r"\d{0,8}|\d{0,2}(?:[a-z]{1,20}|[A-Z]{1,20}|[a-z]*(?:[A-Z][a-z]{2,})+[A-Z]{0,4})(?:\d{1,3}[A-Za-z]{0,6})?"
)
_KNOWN_FORM = re.compile(
    r"""(?<![A-Za-z0-9])(?:
        gh[pousr]_[A-Za-z0-9]{16,} | github_pat_\w{20,} | glpat-[\w-]{16,}
      | (?:hf|npm|gsk|r8)_[A-Za-z0-9]{24,} | pypi-[\w-]{50,} | dapi[0-9a-f]{32}
      | sk-(?=[\w-]*[A-Za-z0-9]{16})[\w-]{20,} | [sr]k_(?:live|test)_\w{16,} | SG\.[\w-]{20,}\.[\w-]{20,}
      | xox[abeprs]-[\w-]{10,} | (?:AKIA|ASIA)[A-Z0-9]{16} | AIza[\w-]{30,} | ya29\.[\w-]{20,}
      | eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]* | \d{8,10}:AA[\w-]{30,}
      | -----BEGIN[A-Z ]*PRIVATE\ KEY-----[^-]*(?:-----END[A-Z ]*-----)?
    )
    | (?<=/bot)\d{8,10}:[\w-]{30,}
    | (?<=Bearer\ )(?=[\w.~+/-]*\d)[\w.~+/=-]{8,}
    | (?<=hooks\.slack\.com/services/)[\w/]{12,}
    | (?<=/api/webhooks/)\d+/[\w-]{12,}""",
    re.VERBOSE | re.ASCII,
)
_PASSWORD_IN_ADDRESS = re.compile(r"(?<=://)([^\s/?#:@\[]*):(?!\d+[/?#])((?:(?!://)\S){1,2000})(?=@)")
_QUERY_PARAMETER = re.compile(r"(?<=[?&])([\w-]+)=([^\s&#'\"]+)")
# What signed addresses and tokens put in a query. It is renewed while the address means the same.
CREDENTIAL_PARAMETER = re.compile(
    r"(?i)x-(amz|goog)-.*|.*(signature|token|secret|password|credential|accesskeyid|accessid)|(api_?)?key"
    r"|expires|policy|key-pair-id|sig|s[eprtv]|spr|sk[a-z]+"
)
# `name="text"` and `'name': 'text'`, as in a line of source. JSON's quotes are left alone.
_QUOTED_PAIR = re.compile(
    r"""\b(?P<name>\w{1,80})(?: ?= ?|': )(?P<quote>['"])(?P<text>[^'"\\\n]+)(?P=quote)"""
)
# `name=text` and `--name text`, as in a command or a connection string.
_BARE_PAIR = re.compile(
    r"(?:(?<![\w-])--(?P<flag>[\w-]{1,80})[= ]|\b(?P<name>\w{1,80})=)"
    r"""(?P<text>(?![$%])(?:(?!\$\{)[^\s'"\\,;&(){}\[\]<>])+)"""
)

# The secrets that this process has met, which are then recognised under any name.
_remembered: set[str] = set()
# Those in files that the user's code has read, each with its file and its label there.
_from_files: dict[str, tuple[str, str]] = {}
# The other names of the current script's arguments, such as `password` for `p`.
_aliases: dict[str, Sequence[str]] = {}


def masker(with_remembered: bool = True, with_files: bool = True) -> Callable[[str, str], str]:
    """Return a function from a name and a text to the text with `***` in place of each secret.

    It reads the environment once, so it suits many texts.
    """
    known = set(environment_secrets())
    if with_remembered:
        known |= _remembered
    if with_remembered and with_files:
        known.update(_from_files)
    longest_first = sorted(filter(is_distinctive, known), key=len, reverse=True)

    def masked(name: str, text: str) -> str:
        if is_named_secret(name, text):
            return HIDDEN
        for secret in longest_first:
            text = text.replace(secret, HIDDEN)
        return mask_by_form(_mask_addresses(text))

    return masked


def mask_by_form(text: str) -> str:
    """Hide the keys of well-known services, and the secrets that the text itself names."""
    if len(text) < SHORTEST_TO_SEARCH_FOR:
        return text
    text = _KNOWN_FORM.sub(HIDDEN, text)
    if "=" in text or "jdbc:" in text:
        text = replace_passwords(text, HIDDEN)
    if "=" in text or "': " in text or "--" in text:
        text = _QUOTED_PAIR.sub(_masked_quoted_pair, text)
        text = _BARE_PAIR.sub(_masked_bare_pair, text)
    return text


def is_named_secret(name: str, text: str, with_aliases: bool = True) -> bool:
    """Return whether the whole text is a secret, going by its name."""
    name = normal_name(name.rpartition(".")[2])
    if _is_secret_under(name, text):
        return True
    return with_aliases and any(_is_secret_under(other, text) for other in _aliases.get(name, ()))


def is_login(name: str, user: Any, password: Any) -> bool:
    """Return whether a pair under this name is a user and a password. An unknown item is None."""
    if _LOGIN_NAME.search(in_english(normal_name(name.rpartition(".")[2]))):
        return not isinstance(password, str) or password.isascii()
    if not (isinstance(user, str) and isinstance(password, str) and _MAIL_ADDRESS.fullmatch(user)):
        return False
    return not _MAIL_ADDRESS.fullmatch(password) and "/" not in password and _is_secret_under("pw", password)


def named_items(name: str, items: Sequence[Any]) -> list[tuple[str, Any]]:
    """Return the items of a list, each under the list's name, or under `password` if it is a login's."""
    if len(items) == 2 and is_login(name, *items):
        return [(name, items[0]), ("password", items[1])]
    return [(name, item) for item in items]


def may_name_a_secret(name: str) -> bool:
    """Return whether some value would be a secret under this name."""
    return _strength(normal_name(name)) is not None


def looks_generated(text: str) -> bool:
    """Return whether a text is long enough for a key, and is not made of words and small numbers."""
    if len(text) < SHORTEST_TO_SEARCH_FOR or not text.isascii() or " " in text:
        return False
    if re.search(r"[a-z][!@#$%^&][a-z0-9]", text, re.IGNORECASE):
        return True
    parts = re.findall(r"[A-Za-z0-9]+", text)
    return not all(_WRITTEN_WORD.fullmatch(part) for part in parts)


def looks_random(text: str) -> bool:
    """Return whether a text changes between capitals, small letters and digits as no name or hash does."""
    if not re.fullmatch(r"[A-Za-z0-9+=_-]{16,}", text) or text.islower() or text.isupper():
        return False
    runs = _WORD.findall(text)
    return looks_generated(text) and sum(map(len, runs)) < 2.5 * len(runs)


def is_distinctive(text: str) -> bool:
    """Return whether a secret can be searched for in other text. A password such as `training` cannot."""
    is_one_word = text.isalpha() and len(text) <= 12
    return len(text) >= SHORTEST_TO_SEARCH_FOR and not is_one_word


def remember(secrets: Iterable[str]) -> None:
    """Recognise these secrets from now on, under any name and within any text."""
    _remembered.update(text for text in secrets if is_distinctive(text) and HIDDEN not in text)


def remembered() -> list[str]:
    """Return the secrets that this process has met, the longest first."""
    return sorted(_remembered.union(filter(is_distinctive, from_files())), key=len, reverse=True)


def remember_from_file(secret: str, file: str, label: str) -> None:
    """Recognise a secret that the user's code has read. It does not bear on any run's identity."""
    _from_files[secret] = (file, label)


def from_files() -> dict[str, tuple[str, str]]:
    """Return the secrets that the user's code has read, each with its file and its label there."""
    return _from_files.copy()  # another thread may be reading a file


def set_aliases(aliases: Mapping[str, Sequence[str]]) -> None:
    """Judge a value under each of these names by the other names too."""
    _aliases.clear()
    _aliases.update(aliases)


def aliases() -> Mapping[str, Sequence[str]]:
    return _aliases


def environment_secrets() -> Mapping[str, str]:
    """Return the secrets in the environment, each with the name of its variable."""
    return _secrets_among(tuple(os.environ.items()))


def could_have_been(stored: str, text: str) -> bool:
    """Return whether `stored` is this text with some parts hidden."""
    kept_parts = VARIABLE_REFERENCE.sub(HIDDEN, stored).split(HIDDEN)
    pattern = ".+".join(map(re.escape, kept_parts))
    return re.fullmatch(pattern, text, re.DOTALL) is not None


def is_placeholder(text: str) -> bool:
    return _PLACEHOLDER.fullmatch(text) is not None


@functools.lru_cache(maxsize=4096)
def normal_name(name: str) -> str:
    """Return `api_key` for `--api-key`, `apiKey` and `API_KEY`. `-p` and `-P` stay two names."""
    if len(name.lstrip("-")) == 1:
        return name.lstrip("-")
    return "_".join(_WORD.findall(name)).lower()


@functools.lru_cache(maxsize=4)
def _secrets_among(variables: tuple[tuple[str, str], ...]) -> dict[str, str]:
    found = {}
    for name, text in variables:
        if len(text) >= SHORTEST_TO_SEARCH_FOR and _is_secret_variable(in_english(normal_name(name)), text):
            found[text] = name
    return found


def _is_secret_variable(name: str, text: str) -> bool:
    if _is_secret_under(name, text) or _KNOWN_FORM.search(text):
        return True
    if _HARMLESS_NAME.search(name) or name.endswith("id"):
        return False
    is_token_of_a_service = name.endswith("_token") and not is_placeholder(text)
    return is_token_of_a_service or looks_random(text)


@functools.lru_cache(maxsize=4096)
def _strength(name: str) -> str | None:
    name = in_english(name)
    if _HARMLESS_NAME.search(name):
        return None
    if _CERTAIN_NAME.search(name):
        return "certain"
    if _POSSIBLE_NAME.search(name):
        return "possible"
    return None


def _is_secret_under(name: str, text: str) -> bool:
    strength = _strength(name)
    if strength is None or is_placeholder(text) or HIDDEN in text or VARIABLE_REFERENCE.search(text):
        return False
    if _FILE_NAME.fullmatch(text) or (text.startswith("/") and os.path.exists(text)):
        return False
    is_name_of_a_variable = re.fullmatch(r"[A-Z]+(_[A-Z]+)+", text) and may_name_a_secret(text)
    if is_name_of_a_variable:
        return False
    is_korean_sentence = not name.isascii() and not text.isascii() and " " in text
    if is_korean_sentence:
        return False
    name = in_english(name)
    if strength == "certain" or looks_generated(text):
        return True
    if "key" in name.split("_"):  # the keys of dicts and tables are often words with numbers
        return False
    if _APP_PASSWORD.fullmatch(text) and "token" not in name:
        return True
    has_a_long_number = re.fullmatch(r"[\w-]*[A-Za-z][_-]?\d{3,}[\w-]*", text)
    return bool(has_a_long_number or re.search(r"(?i)\wsecret|secret[\w-]|-secret", text))


def _mask_addresses(text: str) -> str:
    if "://" not in text:
        return text
    text = ODD_USER_INFO.sub(_masked_user_info, text)
    text = _PASSWORD_IN_ADDRESS.sub(_masked_password, text)
    parameters = _QUERY_PARAMETER.findall(text)
    if any(name.lower().endswith(("sig", "signature")) for name, _ in parameters):
        return _QUERY_PARAMETER.sub(_masked_part_of_a_signature, text)
    return _QUERY_PARAMETER.sub(_masked_parameter, text)


def _masked_user_info(found: re.Match[str]) -> str:
    user, _, password = found[0].removesuffix("@").partition(":")
    if is_placeholder(password):
        return found[0]
    return f"{user}:{HIDDEN}@"


def _masked_password(found: re.Match[str]) -> str:
    user, password = found.groups()
    if is_placeholder(password):
        return found[0]
    return f"{user}:{HIDDEN}"


def _masked_part_of_a_signature(found: re.Match[str]) -> str:
    name = found[1]
    if CREDENTIAL_PARAMETER.fullmatch(name):
        return f"{name}={HIDDEN}"
    return found[0]


def _masked_parameter(found: re.Match[str]) -> str:
    name, value = found.groups()
    if is_named_secret(name, value, with_aliases=False):
        return f"{name}={HIDDEN}"
    return found[0]


def _masked_quoted_pair(pair: re.Match[str]) -> str:
    if not is_named_secret(pair["name"], pair["text"], with_aliases=False):
        return pair[0]
    before = pair[0][: pair.start("text") - pair.start()]
    return f"{before}{HIDDEN}{pair['quote']}"


def _masked_bare_pair(pair: re.Match[str]) -> str:
    text = pair["text"]
    # In a sentence such as "pass --api-key again", and in `login(password=options.password)`, it is no value.
    is_prose_or_code = re.fullmatch(r"[A-Za-z_.:-]+", text) and not looks_generated(text)
    if is_prose_or_code or not is_named_secret(pair["flag"] or pair["name"], text, with_aliases=False):
        return pair[0]
    return pair[0].removesuffix(text) + HIDDEN
