"""Files that a user's source or step reads by itself. A store is built again when they change."""

import glob
import os
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

from orchestrator.config.user_code import user_modules
from orchestrator.data.cache import cache
from orchestrator.data.read.sources.files import File, list_files
from orchestrator.data.read.sources.fingerprint import digest_of, fingerprint
from orchestrator.data.read.sources.watch import Seen, reach_of
from orchestrator.errors import UserError
from orchestrator.files import read_versioned, write_versioned

_FILE = "side-files.json"
_LONGEST_PATH = 255


@dataclass(frozen=True)
class SideFiles:
    """What one function reads.

    Attributes:
        paths: Files, and folders whose listing counts. Those in the working folder are relative, so that a
            project may move.
        named: Paths and globs that count with all below them.
        unseen: The ways in which the function may read more than this.
    """

    paths: list[str]
    named: list[str]
    digest: str
    unseen: list[str]

    @classmethod
    def of(cls, function: str, seen: Seen, covered: Iterable[File], cache_dir: Path) -> "SideFiles":
        """Collect what was seen, but for the `covered` files, which are part of the store's key already."""
        reach = reach_of(function)
        unseen = [*reach.native, *sorted(seen.unseen)]
        left_out = seen.written | {str(file.path) for file in covered}
        paths = sorted(_portable(path) for path in seen.read - left_out if not _is_ours(path, cache_dir))
        named = []
        if reach.native or "a database" in seen.unseen:
            named = sorted(map(_portable, _paths_among(reach.texts, function, cache_dir) - left_out))
        return cls(paths, named, _digest(paths, named, cache_dir), unseen)

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(name for name in (*self.named, *self.paths) if not os.path.isdir(name)))

    def have_changed(self, cache_dir: Path) -> bool:
        return self.digest != _digest(self.paths, self.named, cache_dir)


@dataclass(frozen=True)
class OwnCode:
    """What a store knows of the user's functions.

    Attributes:
        rows: A hash of the rows that the source gave.
        random: Whether a second pass gave others.
    """

    files: dict[str, SideFiles]
    rows: str | None
    random: bool

    def save(self, store: Path) -> None:
        write_versioned(store / _FILE, cache.FORMAT, asdict(self))

    @classmethod
    def load(cls, store: Path) -> "OwnCode | None":
        """Return the store's record, or None if it was built without such functions or is damaged."""
        try:
            stored = read_versioned(store / _FILE, cache.FORMAT)
        except (FileNotFoundError, ValueError):
            return None
        files = {function: SideFiles(**values) for function, values in stored.pop("files").items()}
        return cls(files, **stored)

    def changed(self, cache_dir: Path) -> list[str]:
        """Return the functions whose files have changed."""
        return [function for function, files in self.files.items() if files.have_changed(cache_dir)]


def declared_digest(locations: list[str] | None, cache_dir: Path) -> str | None:
    """Hash the files that `data.reads` names. Raise `UserError` for one that is absent."""
    if not locations:
        return None
    return digest_of([fingerprint(list_files(location), cache_dir) for location in locations])


def _digest(paths: list[str], named: list[str], cache_dir: Path) -> str:
    below = [path for text in named for path in _files_below(text)]
    # The working folder gains entries from every run, so only folders of their own are listed.
    listings = [sorted(os.listdir(path)) for path in paths if path != "." and _can_read(path, os.path.isdir)]
    beside = []
    if "." in paths:
        suffixes = {glob.escape(Path(path).suffix) for path in paths if os.sep not in path}
        beside = [sorted(glob.glob(f"*{suffix}")) for suffix in sorted(suffixes) if suffix]
    readable = [path for path in (*paths, *below) if _can_read(path, os.path.isfile)]
    files = [File(Path(path).absolute(), path, ("",)) for path in readable]
    names = list(map(os.path.basename, readable))
    contents = fingerprint(files, cache_dir) if files else []
    return digest_of([listings, beside, names, contents])


def _can_read(path: str, is_kind: Callable[[str], bool]) -> bool:
    return is_kind(path) and os.access(path, os.R_OK)


def _files_below(location: str) -> list[str]:
    try:
        return [str(file.path) for file in list_files(location)]
    except UserError:
        return []


def _paths_among(texts: list[str], function: str, cache_dir: Path) -> set[str]:
    """Return the absolute paths that the strings name, from the working folder or from a module's own."""
    folders = {"", *(str(file.parent) for file in user_modules([function]).values())}
    found = set()
    for text in texts:
        # A pattern such as * or a separator such as / is seldom meant as a path on its own.
        if len(text) > _LONGEST_PATH or not text.isprintable() or not any(map(str.isalnum, text)):
            continue
        for folder in folders:
            path = os.path.abspath(os.path.join(folder, os.path.expanduser(text)))
            exists = os.path.exists(path) or ("*" in text and glob.glob(path))
            if exists and not _is_ours(path, cache_dir) and not Path.cwd().is_relative_to(path):
                found.add(path)
    return found


def _is_ours(path: str, cache_dir: Path) -> bool:
    return Path(path).is_relative_to(cache_dir) or (cache_dir.is_relative_to(path) and path != os.getcwd())


def _portable(path: str) -> str:
    if path == os.getcwd():
        return "."
    return path.removeprefix(os.getcwd() + os.sep)
