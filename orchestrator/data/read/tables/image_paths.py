"""Finds the image that a cell names: from the working folder, beside its table, or by its bare name."""

import functools
import os
import unicodedata
from collections.abc import Callable
from pathlib import Path

import pyarrow as pa

from orchestrator.data.read.tables.arrays import trimmed
from orchestrator.data.read.tables.pieces import Chunk, ImageFolders
from orchestrator.data.read.tables.split_names import split_in
from orchestrator.errors import UserError

IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".webp", ".tif", ".tiff"}
_SAMPLE_CELLS = 32
_DEEPEST_FOLDER = 4


def local_path(cell: str) -> str:
    """Return a cell as a path. File names are taken to be UTF-8, whatever the locale says."""
    return os.path.expanduser(os.fsdecode(cell.encode()))


def located(chunk: Chunk, column: str) -> pa.Array:
    """Return the column's cells as paths to open. A cell whose image is not found stays as it is.

    One way serves the whole chunk, so that a missing image is not replaced by another of the same name.
    """
    cells = chunk.column(column)
    folders = chunk.origin.images
    if folders is None or not _can_name_files(cells):
        return cells
    texts = trimmed(cells).to_pylist()
    ways = [_as_written, _beside]
    if "image" in chunk.origin.kinds.values():
        # A table that was found among its images means those, whatever the working folder holds.
        ways.reverse()
    sample = _sample(texts)
    way: Callable[..., str | None] = max(ways, key=lambda way: len(_found(way, sample, folders)))
    if not _found(way, sample, folders):
        way = _by_name
    if way is _as_written:
        return cells
    paths = ((text and way(text, folders)) or text or None for text in texts)
    return pa.array([path and os.fsencode(path).decode(errors="replace") for path in paths], pa.string())


def share_of_images(cells: pa.Array, folders: ImageFolders) -> float:
    """Return the share of a sample of the cells that each name an image of their own."""
    if not _can_name_files(cells):
        return 0
    sample = _sample(trimmed(cells).to_pylist())
    found = set(filter(_has_image_suffix, _found(_beside, sample, folders)))
    if not found:
        found = {paths[0] for text in sample if (paths := _named(text, folders))}
    return len(found) / max(len(sample), 1)


def _can_name_files(cells: pa.Array) -> bool:
    return cells.type in (pa.string(), pa.large_string()) or pa.types.is_integer(cells.type)


def _sample(texts: list[str]) -> list[str]:
    present = list(filter(None, texts))
    return present[:: max(1, len(present) // _SAMPLE_CELLS)]


def _found(way: Callable[..., str | None], sample: list[str], folders: ImageFolders) -> list[str]:
    return [path for text in sample if (path := way(text, folders)) and os.path.isfile(path)]


def _as_written(text: str, folders: ImageFolders) -> str:
    return local_path(text)


def _beside(text: str, folders: ImageFolders) -> str:
    return os.path.normpath(os.path.join(folders.folder, local_path(text.replace("\\", "/"))))


def _by_name(text: str, folders: ImageFolders) -> str | None:
    paths = _named(text, folders)
    if len(paths) > 1:
        raise UserError(
            f"The table's image {text} may be {paths[0]} or {paths[1]}.\n"
            "Write each image's path from the table's folder, or move one of the two folders away."
        )
    return next(iter(paths), None)


def _named(text: str, folders: ImageFolders) -> list[str]:
    """Return the images whose path ends in `text`, with or without a suffix."""
    ending = "/" + unicodedata.normalize("NFC", text).replace("\\", "/").removeprefix("./")
    namesakes = _images_below(folders.root, folders.token).get(ending.rpartition("/")[2], ())
    matches = [
        (path, split)
        for path, below, split in namesakes
        if below.endswith(ending) or os.path.splitext(below)[0].endswith(ending)
    ]
    own = [path for path, split in matches if split == (folders.split or "train")]
    # Validation rows are often drawn from the training images. Test images are numbered from the start again.
    shared = (None, "train") if folders.split == "validation" else (None,)
    return own or [path for path, split in matches if split in shared or folders.split is None]


@functools.lru_cache(maxsize=2)
def _images_below(root: str, token: str) -> dict[str, list[tuple[str, str, str | None]]]:
    """Index the images by name and by stem, each as its path, its path from `root` and its folder's split."""
    index: dict[str, list[tuple[str, str, str | None]]] = {}
    for folder, inner, files in os.walk(root, followlinks=True):
        parts = [unicodedata.normalize("NFC", part) for part in Path(folder).relative_to(root).parts]
        inner[:] = sorted(name for name in inner if len(parts) < _DEEPEST_FOLDER and name[0] not in "._")
        split = next(filter(None, map(split_in, parts)), None)
        for file in sorted(filter(_has_image_suffix, files)):
            name = unicodedata.normalize("NFC", file)
            entry = (os.path.join(folder, file), "/".join(["", *parts, name]), split)
            for key in (name, os.path.splitext(name)[0]):
                index.setdefault(key, []).append(entry)
    return index


def _has_image_suffix(path: str) -> bool:
    return os.path.splitext(path)[1].lower() in IMAGE_SUFFIXES
