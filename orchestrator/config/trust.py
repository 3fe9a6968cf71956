"""What a stored config would run, or would read from the environment, beyond this package's own parts."""

import ast
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from orchestrator.config.user_code import module_file, parsed
from orchestrator.credentials.detection import VARIABLE_REFERENCE

_SECTIONS_WITH_CODE = ("model", "task", "optimizer", "hooks")
_DATA_KEYS_WITH_CODE = ("source", "transform", "batch_transform")
_NEVER_IMPORTED = ("preset", "revision")
_PACKAGE_ROOT = Path(__file__).parents[2]
_LABELS = ("name", "run_name", "notes")
_OF_KERAS = re.compile(r"(tensorflow\.)?keras\.(optimizers|losses|metrics)\.[A-Za-z]\w*")
_OF_THIS_PACKAGE = re.compile(r"orchestrator\.(models|tasks)\.[\w.]+")


def code_in_config(values: Mapping[str, Any], uses_own_modules: bool) -> list[str]:
    """Return, in words, what a config makes the machine do that needs the user's trust in its author.

    Args:
        values: The config as it is stored, or some of its sections.
        uses_own_modules: Whether the user's modules come from the working folder, and so are trusted.
    """
    data = values.get("data") or {}
    named = [*map(values.get, _SECTIONS_WITH_CODE), *map(data.get, _DATA_KEYS_WITH_CODE)]
    texts = texts_in(named, skipped=_NEVER_IMPORTED)
    found = [text for text in texts if "." in text and not _is_harmless(text, uses_own_modules)]
    script = (values.get("script") or {}).get("path")
    if script and not (uses_own_modules and _is_in_working_folder(Path(script))):
        found.append(script)
    if address := (values.get("ray") or {}).get("address"):
        found.append(f"whatever the Ray cluster at {address} sends back")
    settings = [value for key, value in values.items() if key not in _LABELS]
    for name in VARIABLE_REFERENCE.findall(repr(settings)):
        found.append(f"settings that read your environment variable {name}")
    return list(dict.fromkeys(found))


def texts_in(value: Any, skipped: Collection[str] = ()) -> Iterator[str]:
    """Yield the texts in nested lists and dicts, but not those that lie directly under a `skipped` key."""
    if isinstance(value, dict):
        value = [item for key, item in value.items() if key not in skipped or not isinstance(item, str)]
    if isinstance(value, list):
        for item in value:
            yield from texts_in(item, skipped)
    elif isinstance(value, str):
        yield value


def _is_harmless(dotted_name: str, uses_own_modules: bool) -> bool:
    if _OF_KERAS.fullmatch(dotted_name):
        return True
    if _OF_THIS_PACKAGE.fullmatch(dotted_name):
        return _is_defined_under(_PACKAGE_ROOT, dotted_name)
    return uses_own_modules and _is_defined_under(Path.cwd(), dotted_name)


def _is_defined_under(root: Path, dotted_name: str) -> bool:
    """Return whether a module defines the name. An import does not count, as `mine.os.system` shows."""
    module, _, name = dotted_name.rpartition(".")
    if not all(map(str.isidentifier, dotted_name.split("."))):
        return False
    file = module_file(root, module)
    if file is None or not (root == _PACKAGE_ROOT or _is_in_working_folder(file)):
        return False
    definitions = (node for node in parsed(file).body if isinstance(node, ast.FunctionDef | ast.ClassDef))
    return any(node.name == name for node in definitions)


def _is_in_working_folder(file: Path) -> bool:
    """Return whether the file is the user's own. Downloaded runs and installed packages may lie there too."""
    file = file.resolve()
    here = Path.cwd().resolve()
    if not (file.is_relative_to(here) and file.is_file()):
        return False
    folders = file.relative_to(here).parts[:-1]
    return not any(name.startswith(".") or name in ("site-packages", "mlruns") for name in folders)
