"""Command-line overrides, made fit for Hydra's parser.

Hydra cannot parse unquoted Korean, `~`, brackets or `=`, and reads `1.50` as a number. So the value of a
key that holds text is quoted for the user, and other values are quoted when they would not parse.
"""

import contextlib
import functools
import os
import re
import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from orchestrator.compat.hydra import overrides_parser
from orchestrator.config import ranges
from orchestrator.config.schema import OPEN_SECTIONS, schema_keys
from orchestrator.errors import UserError
from orchestrator.terminal import warn

_SWEEP_FUNCTION = re.compile(
    r"((int|float|str|bool)\()*(choice|range|interval|glob|tag|sort|shuffle)\(.*\)", re.DOTALL
)
# A quoted string, a bracketed list or an interpolation is one piece, whatever commas it holds.
_PIECE = re.compile(
    r"""\s*('(?:\\.|[^'])*'|"(?:\\.|[^"])*"|\[.*?\]|(?:\$\{.*?\}|[^,])*)\s*(?:,|$)""", re.DOTALL
)
_LISTS = (list[str], list[Any])
# Hydra only composes the config here, so of its own keys only these have anything to act on.
_USED_HYDRA_KEYS = ("hydra.sweeper.params", "hydra.searchpath", "hydra.help", "hydra.hydra_help")
_FILES = "A run's files go to the MLflow store, and tracking.uri=FOLDER moves that."
_LOGGING = "Progress goes to standard error, and the record to MLflow."
_PLACING = "-m places trials on Ray by itself. See search, search.parallel and ray.address."
# The run is the same without these.
_HARMLESS = {
    "hydra.run": _FILES,
    "hydra.sweep": _FILES,
    "hydra.output_subdir": _FILES,
    "hydra.job.name": "Name the experiment with name=..., and the run with run_name=...",
    "hydra.job.chdir": "A run stays in the working folder.",
    "hydra.job.config": _FILES,
    "hydra.job_logging": _LOGGING,
    "hydra.hydra_logging": _LOGGING,
    "hydra.verbose": _LOGGING,
    "hydra.launcher": _PLACING,
}
_FIXES = {
    "hydra.mode": "Add -m for a sweep, and leave it out for one run.",
    "hydra.job.env_set": "Set the variables in the shell.",
    "hydra.callbacks": "Use hooks=[...], which are called at each evaluation.",
    "hydra.sweeper": "Choose the search with search=random, tpe or asha, and its size with search.trials.",
}


def parse(text: str, multirun: bool = True) -> Override:
    return _parser().parse_override(quoted(text, multirun))


def script_overrides(words: Sequence[str]) -> list[str]:
    """Turn `[overrides] SCRIPT.py [args]` into overrides alone. Without a script, nothing changes."""
    places = [index for index, word in enumerate(words) if _names_a_program(word)]
    if not places:
        return list(words)
    place = places[0]
    path = os.path.expanduser(words[place])
    named = {
        "name": Path(path).stem,
        "script.path": path if os.path.isabs(path) else os.path.normpath(path),
        "script.arguments": shlex.join(words[place + 1 :]),
    }
    overrides = []
    for key, value in named.items():
        if value:
            # Doubled backslashes and one more keep `${` as text.
            text = re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
            overrides.append(f"{key}={QuotedString(text, Quote.single).with_quotes()}")
    return [*overrides, *words[:place]]


def _names_a_program(word: str) -> bool:
    return "=" not in word and (word.endswith(".py") or os.path.isfile(os.path.expanduser(word)))


def key_of(text: str) -> str:
    return text.partition("=")[0].lstrip("+~")


def keys_of(overrides: Iterable[str]) -> set[str]:
    return set(map(key_of, overrides))


def all_quoted(overrides: Iterable[str]) -> list[str]:
    return list(map(quoted, overrides))


def quoted(text: str, multirun: bool = False) -> str:
    """Return the override as Hydra must see it. In a multirun, commas separate the values to try."""
    left, equals, value = text.partition("=")
    if not text.startswith("~"):
        if not equals:
            raise UserError(f"{text} is not an override. Write key=value, as in trainer.epochs=5.")
        key = key_of(text)
        if key == "experiment":
            left = "+experiment"
        elif key.partition(".")[0] in OPEN_SECTIONS and "." in key:
            left = f"++{key}"
        text = f"{left}={_quoted_value(key, value, multirun)}"
    if not _parses(text):
        raise UserError(f"Cannot read the override {text}\nCheck its key, brackets, quotes and any range.")
    return text


def as_typed(text: str) -> str:
    """Return the override without quotes that `quoted` would put back."""
    left, _, value = text.partition("=")
    plain = f"{left}={value[1:-1]}"
    with contextlib.suppress(UserError):
        if len(value) > 2 and value[0] == value[-1] == "'" and quoted(plain) == quoted(text):
            return plain
    return text


def _quoted_value(key: str, value: str, multirun: bool) -> str:
    options = _types_for(key, value)
    is_list = any(option in _LISTS for option in options)
    if multirun and _SWEEP_FUNCTION.fullmatch(value):
        if value.startswith("choice(") and not _parses(f"key={value}"):
            return _quoted_value(key, value[len("choice(") : -1], multirun)
        return value
    is_text = options == (str,)
    needs_quotes = is_text or list[str] in options or (is_list and not value.startswith("["))
    if not needs_quotes and _parses(f"key={value}"):
        return value
    choices = [value]
    if multirun and not value.startswith("{"):
        choices = _pieces(value)
    return ",".join(_quoted_choice(choice, is_list, is_text) for choice in choices)


def _types_for(key: str, value: str) -> tuple[Any, ...]:
    """Return the types that a key takes. If it takes text or a container, the value's brackets decide."""
    if key not in schema_keys():
        return ()
    container = schema_keys()[key].container
    if not container:
        return schema_keys()[key].options
    brackets = value[:1] + value[-1:]
    if container in _LISTS:
        is_container = brackets == "[]" and "," in value  # a column may be called [kg]
    else:
        is_container = brackets == "{}"
    if is_container:
        return (container,)
    return (str,)


def _quoted_choice(value: str, is_list: bool, is_text: bool) -> str:
    if value == "null":
        return value
    if value.startswith("[") and value.endswith("]") and not is_text:
        return f"[{','.join(map(_quote, _pieces(value[1:-1])))}]"
    if is_list and not value.startswith("${"):
        return f"[{','.join(map(_quote, _pieces(value)))}]"
    return _quote(value)


def _pieces(value: str) -> list[str]:
    return [piece.strip() for piece in _PIECE.findall(value) if piece.strip()]


def _quote(value: str) -> str:
    if len(value) > 1 and value[0] == value[-1] and value[0] in "'\"" and _parses(f"key={value}"):
        return value
    return QuotedString(value, Quote.single).with_quotes()


@functools.lru_cache(maxsize=4096)
def _parses(text: str) -> bool:
    try:
        _parser().parse_overrides([text])
    except HydraException:
        return False
    return True


def check_hydra_keys(keys: Iterable[str]) -> None:
    """Warn of each of these keys that Hydra would use and we do not, or refuse it if the run would differ."""
    for key in sorted(key.replace("/", ".") for key in keys if key.startswith(("hydra.", "hydra/"))):
        parents = [".".join(key.split(".")[:length]) for length in (3, 2)]
        if any(parent in _USED_HYDRA_KEYS for parent in parents):
            continue
        if advice := next(filter(None, map(_HARMLESS.get, parents)), None):
            _warn_once(f"{key} has no effect here. {advice}")
        else:
            fix = next(filter(None, map(_FIXES.get, parents)), "Leave it out.")
            raise UserError(f"{key} is not supported.\n{fix}")


@functools.cache
def _parser() -> OverridesParser:
    casts = dict.fromkeys(("int", "float", "str", "bool"), ranges.exact_cast)
    return overrides_parser({"range": ranges.checked_range, "sort": ranges.exact_sort, **casts})


_warn_once = functools.cache(warn)  # a sweep composes many configs
