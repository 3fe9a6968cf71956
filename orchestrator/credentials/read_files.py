"""Learn the secrets in the small files that the user's code reads, such as `token.txt` or `config.yaml`."""

import collections
import contextlib
import functools
import json
import os
import re
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any

import yaml

from orchestrator.credentials import detection

_SETTINGS = (".json", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf", ".properties", ".env", ".txt", "")
_LARGEST_BYTES = 64 << 10
_MOST_LINES = 4  # of a file that holds nothing but a login
_MOST_FILES_IN_A_FOLDER = 30  # more are a data set
_PAIR = re.compile(r"""\s*(?:export )?['"]?([\w.-]+)['"]?\s*[=:]\s*(?:"(.*?)"|'(.*?)'|(.*?))\s*(?:\s#.*)?""")
_PACKAGE = os.path.join(Path(__file__).parents[1], "")
_STANDARD_LIBRARY = os.path.join(sysconfig.get_path("stdlib"), "")

_seen: dict[str, set[str]] = collections.defaultdict(set)  # the files that were looked into, by folder


@functools.cache
def watch_reads() -> None:
    """From now on, recognise the secrets of each file that the user's code opens."""
    sys.addaudithook(_on_event)  # for good: Python cannot remove one


def secrets_in(file: Path) -> dict[str, str]:
    """Return the secrets of a file by their labels, such as `db.password`. An unreadable one has none."""
    with contextlib.suppress(OSError, ValueError, RecursionError, yaml.YAMLError):
        if file.is_file() and file.stat().st_size <= _LARGEST_BYTES:
            return dict(_labelled_secrets(file, file.read_text("utf-8-sig")))
    return {}


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "open" or not isinstance(arguments[0], str | bytes | os.PathLike):
        return
    if arguments[2] & (os.O_WRONLY | os.O_RDWR):
        return
    with contextlib.suppress(OSError, ValueError):  # such as a working folder that is gone
        _learn_from(os.path.abspath(os.fsdecode(arguments[0])), sys._getframe(1))


def _learn_from(path: str, opener: FrameType | None) -> None:
    folder, name = os.path.split(path)
    stem, suffix = os.path.splitext(name)
    is_in_a_data_set = len(_seen.get(folder, ())) >= _MOST_FILES_IN_A_FOLDER and name not in _seen[folder]
    may_hold_settings = (suffix in _SETTINGS or stem == ".env") and not is_in_a_data_set
    if not (may_hold_settings or detection.may_name_a_secret(stem) or detection.may_name_a_secret(suffix)):
        return
    if _is_library_file(path) or path.startswith(("/proc/", "/sys/", "/dev/")):
        return
    if not _is_for_the_user(opener):
        return
    _seen[folder].add(name)
    for label, text in secrets_in(Path(path)).items():
        detection.remember_from_file(text, os.path.relpath(path), label)


def _is_for_the_user(frame: FrameType | None) -> bool:
    """Return whether the user's code, rather than ours, has called the libraries that open a file."""
    while frame:
        file = frame.f_code.co_filename
        if file.startswith(_PACKAGE):
            return False
        if not _is_library_file(file):
            return True
        frame = frame.f_back
    return False


def _is_library_file(path: str) -> bool:
    if path.startswith((_STANDARD_LIBRARY, "<frozen")):
        return True
    return "site-packages" in path or "dist-packages" in path


def _labelled_secrets(file: Path, source: str) -> Iterator[tuple[str, str]]:
    if file.suffix == ".json":
        yield from _nested_secrets(json.loads(source), ())
    elif file.suffix in (".yaml", ".yml"):
        yield from _nested_secrets(yaml.load(source, yaml.BaseLoader), ())  # which leaves all values as text
    else:
        yield from _secrets_in_lines(file, source.strip().splitlines())


def _nested_secrets(value: Any, keys: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    """Yield the secrets in parsed JSON or YAML. A long list holds records, whose `key` or `token` is data."""
    name = keys[-1] if keys else ""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _nested_secrets(item, (*keys, str(key)))
    elif isinstance(value, list) and keys and len(value) <= _MOST_LINES:
        for index, (item_name, item) in enumerate(detection.named_items(name, value)):
            yield from _nested_secrets(item, (*keys[:-1], str(index), item_name))
    elif isinstance(value, str) and detection.is_named_secret(name, value, with_aliases=False):
        yield ".".join(keys), value


def _secrets_in_lines(file: Path, lines: list[str]) -> Iterator[tuple[str, str]]:
    names = [file.stem, file.suffix]
    if file.parent.name == "secrets":
        names.append("secrets")
    for number, line in enumerate(map(str.strip, lines), 1):
        pair = _PAIR.fullmatch(line)
        if pair and detection.may_name_a_secret(pair[1]):
            text = pair[2] or pair[3] or pair[4] or ""
            if detection.is_named_secret(pair[1], text, with_aliases=False):
                yield f"{pair[1]} in line {number}", text
        elif len(lines) <= _MOST_LINES and not re.search(r"[=:] | =|^[#\[]", line):
            is_named = any(detection.is_named_secret(name, line, with_aliases=False) for name in names)
            if is_named or (len(lines) == 1 and detection.looks_random(line)):
                yield f"line {number}", line
