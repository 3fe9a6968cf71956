"""From a path, a folder or a glob to the files that hold data."""

import glob
import itertools
import os
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from orchestrator.errors import UserError, did_you_mean

_HIDDEN = re.compile(r"\..*|__MACOSX|__pycache__")
_SYSTEM_FILE = re.compile(
    r"(?i)~\$.*|_(SUCCESS|metadata|common_metadata|committed.*|started.*)|thumbs\.db|desktop\.ini|batches\.meta|.*\.crc"
)
# These are no part of the fingerprint. A layout leaves out further descriptions, which are.
_STRAY_FILE = re.compile(r"(?i)(readme|licen[cs]e)(\.txt|\.rst|\.html)?|.*\.(md|py|ipynb|pdf|sha256|md5)")
_LIKE_A_PATH = re.compile(r"\S*[/\\*]\S*|.*\.[A-Za-z]\w*")
NO_DATA = "descriptions and the like"


@dataclass(frozen=True, slots=True)
class File:
    """A file of the data.

    Attributes:
        name: What messages call it.
        parts: The names that lead to it from the folder that the user named.
    """

    path: Path
    name: str
    parts: tuple[str, ...] = ()

    @property
    def folder(self) -> tuple[str, ...]:
        return self.parts[:-1]

    def path_text(self) -> str:
        try:
            return os.fsencode(self.path).decode()
        except UnicodeDecodeError:
            raise UserError(f"The name of {self.name} is not valid UTF-8.\nRename it.") from None


def list_files(
    location: str, name: str | None = None, strays: list[File] | None = None, if_text: str = ""
) -> list[File]:
    """Return the data files at a path, in a folder or under a glob.

    Args:
        name: What messages call the location.
        strays: A list that READMEs and the like are added to.
        if_text: The advice for a location that does not exist, and may be a text instead of a path.
    """
    if _LIKE_A_PATH.fullmatch(location):
        if_text = ""
    if not location:
        raise UserError("The data's path is empty.\nName a file, a folder, a glob or an address.")
    path = Path(os.path.expanduser(location))
    try:
        is_file = path.is_file()
    except OSError as error:
        raise UserError(f"Cannot use {location}: {error.strerror}.\n{if_text or 'Check the path.'}") from None
    if is_file:
        return [File(path.absolute(), _shown(path))]
    if path.is_dir():
        root = path
        paths = list(_walk(path))
    elif path.exists():
        raise UserError(
            f"{location} is a pipe or a device, and data is read more than once.\nSave it to a file."
        )
    else:
        root, paths = _matches(path, location, if_text)
    depth = len(root.parts)
    files = []
    for path in paths:
        file = File(path.absolute(), _shown(path), tuple(map(_readable, path.parts[depth:])))
        if not _STRAY_FILE.fullmatch(path.name):
            files.append(file)
        elif strays is not None:
            strays.append(file)
    if not files:
        raise UserError(f"{name or location} holds no data files.")
    return files


def _matches(pattern: Path, location: str, advice: str) -> tuple[Path, list[Path]]:
    """Return a glob's folder and files. A folder that exists is no pattern, even if it has brackets."""
    root = next((parent for parent in pattern.parents if parent.is_dir()), Path())
    names = glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)
    if not names:
        message = f"There is no file or folder {location}. "
        if root == pattern.parent:
            message += did_you_mean(pattern.name, itertools.filterfalse(_HIDDEN.fullmatch, os.listdir(root)))
        raise UserError(f"{message.strip()}\n{advice}".strip())
    matches = sorted(root / name for name in names)
    return root, list(dict.fromkeys(file for match in matches for file in _data_files(match, frozenset())))


def _walk(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yield the files in the order of their names. Links are followed, but not in circles."""
    if (real := folder.resolve()) not in above:
        for name in sorted(os.listdir(folder), key=_readable):
            yield from _data_files(folder / name, above | {real})


def _data_files(path: Path, above: frozenset[Path]) -> Iterator[Path]:
    if _HIDDEN.fullmatch(path.name):
        return
    if path.is_file():
        if not _SYSTEM_FILE.fullmatch(path.name):
            yield path
    elif path.is_dir():
        yield from _walk(path, above)
    elif not path.exists():
        raise UserError(f"{_shown(path)} is a link to a file that does not exist.\nMend or remove it.")


def _shown(path: Path) -> str:
    """Name a path relatively if possible, so that stored messages stay true when the project moves."""
    return _readable(str(path).removeprefix(os.getcwd() + os.sep))


def _readable(name: str) -> str:
    if name.isascii():
        return name
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="replace"))
