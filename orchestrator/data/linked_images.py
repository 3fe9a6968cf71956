"""Image files that a column names by their paths. They are data too, but only the rows tell which they are.

So they cannot be part of a store's key. The store lists them, and is built again when they change.
"""

import os
from dataclasses import asdict, dataclass
from pathlib import Path

from orchestrator.data import cache
from orchestrator.data.columns.images import local_path
from orchestrator.data.fingerprint import digest_of, fingerprint
from orchestrator.data.locate import File
from orchestrator.errors import UserError
from orchestrator.files import read_versioned, write_versioned

_FILE = "linked-images.json"


@dataclass(frozen=True)
class LinkedImages:
    """`paths` are as the cells spell them, so that a project may move."""

    paths: list[str]
    digest: str

    @classmethod
    def of(cls, paths: list[str], cache_dir: Path) -> "LinkedImages":
        # A file that cannot be read is a bad row, until it can be.
        local = list(map(local_path, paths))
        readable = [os.path.isfile(path) and os.access(path, os.R_OK) for path in local]
        files = [
            File(Path(path).absolute(), path, ("",)) for path, ok in zip(local, readable, strict=True) if ok
        ]
        return cls(paths, digest_of([readable, files and fingerprint(files, cache_dir)]))

    def have_changed(self, cache_dir: Path) -> bool:
        return self != LinkedImages.of(self.paths, cache_dir)

    def save(self, store: Path) -> None:
        write_versioned(store / _FILE, cache.FORMAT, asdict(self))


def images_changed(store: Path) -> bool:
    images = _linked_by(store)
    return images is not None and images.have_changed(store.parent)


def refuse_if_all_are_gone(store: Path) -> None:
    """An unmounted disk or another working folder must not cost the store, which others may be using."""
    images = _linked_by(store)
    if images and images.paths and not any(os.path.isfile(local_path(path)) for path in images.paths):
        raise UserError(
            f"None of the images that the data names is there, such as {images.paths[0]}.\n"
            "Run this in the folder that their paths start from, with their disk mounted."
        )


def _linked_by(store: Path) -> LinkedImages | None:
    try:
        return LinkedImages(**read_versioned(store / _FILE, cache.FORMAT))
    except (FileNotFoundError, ValueError):
        return None  # the store links none, or is damaged
