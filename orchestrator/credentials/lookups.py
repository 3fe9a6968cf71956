"""Find the secrets that a stored copy of the user's Python or YAML file lacks.

`stored_files` puts a call of `secret` in place of each, which names the file in the working folder and the
secret's label in it. So a stored copy runs in any process that can see that folder or has the secret in its
environment.
"""

import ast
import hashlib
import json
import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrator.credentials import detection
from orchestrator.credentials.detection import HIDDEN
from orchestrator.credentials.literals import LOOKUP, is_lookup, parse_python, python_literals, yaml_literals
from orchestrator.errors import UserError
from orchestrator.files import refuse_newer_format

FORMAT = 1
RESOLVER = "orchestrator.secret"  # the name of `resolve_in_yaml` among OmegaConf's resolvers
_FIRST_FOLDER = Path.cwd()  # a script may leave it
_DIGEST = "sha256:"

# By the folders that were searched, since the function that holds a call may run at each step.
_found: dict[tuple[tuple[Path, ...], "Lookup"], Any] = {}


@dataclass(frozen=True)
class Lookup:
    """Where to find a text that was left out of a stored file.

    Attributes:
        file: The path of the user's own file, from the working folder.
        label: The text's label in that file.
        outline: What the text must be like: itself with `***` for each secret, or else its digest.
        variable: The environment variable that may give it instead.
        kind: `str`, `bytes` or `int`.
    """

    file: str
    label: str
    outline: str
    variable: str
    kind: str = "str"


def secret(version: int, *fields: str) -> Any:
    """Return the text that a stored module lacks. Stored modules call this, with the fields of a `Lookup`.

    Raises:
        UserError: Neither the working folder nor the environment has it.
    """
    refuse_newer_format("This stored code", version, FORMAT)
    lookup = Lookup(*fields)
    key = (_working_folders(), lookup)
    if key not in _found:
        _found[key] = _find(lookup)
    return _found[key]


def resolve_in_yaml(encoded: str) -> Any:
    """Return the value that a stored config file lacks. Its lookup is in hex, which needs no quoting."""
    version, *fields = json.loads(bytes.fromhex(encoded.removeprefix("x")))
    refuse_newer_format("This stored config file", version, FORMAT)
    return _find(Lookup(*fields))


def require_secrets(folder: Path, given: Collection[str] = ()) -> None:
    """Look for all that the stored modules in a folder lack, but for the labels that are `given` otherwise.

    Raises:
        UserError: A secret is missing. The message names it.
    """
    _found.clear()
    for file in sorted(folder.rglob("*.py")):
        source = file.read_bytes()
        if LOOKUP.encode() not in source:
            continue
        for node in ast.walk(parse_python(source)):
            if isinstance(node, ast.Call) and is_lookup(node):
                version, *fields = map(ast.literal_eval, node.args)
                if Lookup(*fields).label not in given:
                    secret(version, *fields)


def digest_of(text: str) -> str:
    return _DIGEST + hashlib.sha256(text.encode("utf-8", "surrogatepass")).hexdigest()[:8]


def is_likely_a_secret(text: str) -> bool:
    """Return whether a text from a git-ignored module is to be hidden wherever the program passes it."""
    return detection.looks_generated(text) and "/" not in text


def _find(lookup: Lookup) -> Any:
    candidates = [*_texts_in_working_folder(lookup), os.environ.get(lookup.variable, "")]
    for text in candidates:
        if not detection.is_placeholder(text) and _fits(lookup.outline, text):
            if lookup.outline == HIDDEN or is_likely_a_secret(text):
                detection.remember([text])
            return _typed(text, lookup.kind)
    what = "a secret, so it was not stored"
    if lookup.outline.startswith(_DIGEST):
        what = "not stored, because git ignores that file"
    raise UserError(
        f"{lookup.label} in {lookup.file} was {what}, and the working folder does not have it as it was.\n"
        f"Put it back in that file, or set the environment variable {lookup.variable}."
    )


def _fits(outline: str, text: str) -> bool:
    if outline.startswith(_DIGEST):
        return digest_of(text) == outline
    return detection.could_have_been(outline, text)


def _typed(text: str, kind: str) -> Any:
    if kind == "bytes":
        return text.encode("latin-1")
    if kind == "int" and text.isdecimal():
        return int(text)
    return text


def _texts_in_working_folder(lookup: Lookup) -> Iterator[str]:
    for folder in _working_folders():
        try:
            source = (folder / lookup.file).read_bytes()
            if lookup.file.endswith(".yaml"):
                literals = yaml_literals(source.decode())
            else:
                literals = python_literals(parse_python(source))
        except (OSError, SyntaxError, ValueError):
            continue
        yield from (literal.text for literal in literals if literal.label == lookup.label)


def _working_folders() -> tuple[Path, ...]:
    """Return the folders to search. A script's trial runs in a view, inside the real folder's workspace."""
    folders = []
    for start in (Path.cwd(), _FIRST_FOLDER):
        folders += [folder.parent for folder in start.parents if folder.name == ".orchestrator"]
        folders.append(start)
    return tuple(folders)
