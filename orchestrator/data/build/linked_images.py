"""Image files that a column names by their paths. They are data too, but only the rows tell which they are.

So they cannot be part of a store's key. The store lists them, and is built again when they change.
"""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from orchestrator.data.build.job import TEST, BuildJob, marked_chunks
from orchestrator.data.cache import cache
from orchestrator.data.columns.base import Column
from orchestrator.data.columns.images import paths_in
from orchestrator.data.read.sources.files import File
from orchestrator.data.read.sources.fingerprint import digest_of, fingerprint
from orchestrator.data.read.tables.image_paths import local_path, located
from orchestrator.data.read.tables.pieces import CountedPiece
from orchestrator.errors import UserError
from orchestrator.files import read_versioned, write_versioned

_FILE = "linked-images.json"


@dataclass(frozen=True)
class LinkedImages:
    """The image files that a store's rows name.

    `paths` are as the cells spell them, so that a project may move.
    """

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
    """Keep an unmounted disk or another working folder from costing the store, which others may be using."""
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


def link_images(
    job: BuildJob, columns: Sequence[Column], fingerprinted: Sequence[File]
) -> LinkedImages | None:
    names = [column.name for column in columns if column.names_files]
    if not names:
        return None
    # The fingerprint already covers an image folder, and an archive that was unpacked here.
    covered = {str(file.path) for file in fingerprinted}
    unpacked = f"{job.work}{os.sep}"
    paths: dict[str, None] = {}
    for part in job.run_on_rows("Listing the images", _paths, job.roles <= TEST, names):
        for path in part:
            local = local_path(path)
            if local not in covered and not local.startswith(unpacked):
                paths[path.removeprefix(os.getcwd() + os.sep)] = None
    if not paths:
        return None
    return LinkedImages.of(list(paths), job.folder.parent)


def _paths(piece: CountedPiece, used: np.ndarray, names: Sequence[str]) -> list[str]:
    paths = []
    for chunk in marked_chunks(piece, used, names):
        for name in names:
            paths += paths_in(located(chunk, name))
    return paths
