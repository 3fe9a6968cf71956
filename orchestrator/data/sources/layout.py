"""What the names of files and folders say about their rows: the split, the class, the partition."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa

from orchestrator.data.fields import SPLITS
from orchestrator.data.formats import archive
from orchestrator.data.formats.data_file import DataFile, is_image
from orchestrator.data.formats.idx import idx_labels_path
from orchestrator.data.formats.registry import is_archive, read_file
from orchestrator.data.sources.files import File, list_files
from orchestrator.data.tables.arrays import IMAGE, LABEL, table_of
from orchestrator.data.tables.pieces import Chunk, Origin, Piece, ReadOptions, memory_pieces
from orchestrator.errors import UserError

IMAGES_PER_PIECE = 500
SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("dev", "val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing", "t10k"), "test"),
}
_IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".webp", ".tif", ".tiff"}

Parts = Iterator[tuple[str, Iterator[Piece]]]
"""Stretches of pieces, each with its split."""


def split_in(name: str) -> str | None:
    words = re.findall("t10k|[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())
    splits = {SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS}
    return splits.pop() if len(splits) == 1 else None


def read_files(
    files: Sequence[File], role: str | None, options: ReadOptions, scratch: Path, remarks: list[str]
) -> Parts:
    """`role` is the split that the user gave the files for. With "train" their names decide, and with None,
    for prediction, all are taken."""
    if len(files) == 1 and is_archive(DataFile(files[0].path, files[0].name)):
        files = _unpacked(files[0], scratch / f"unpacked-{role}")
    images, others = list[File](), list[File]()
    for file in files:
        (images if _is_image(file, by_content=len(files) == 1) else others).append(file)
    if len(images) >= len(others):
        _leave_out(others, "not images", remarks)
        return _image_parts(images, role, remarks)
    _leave_out(images, "images among tables", remarks)
    return _table_parts(others, role, options, scratch, remarks)


def _is_image(file: File, by_content: bool) -> bool:
    """An image's suffix is enough, so that a damaged image is reported and not passed over."""
    suffix = file.path.suffix.lower()
    if suffix in _IMAGE_SUFFIXES:
        return True
    return (by_content or not suffix) and is_image(DataFile(file.path, file.name).start)


def _table_parts(
    files: Sequence[File], role: str | None, options: ReadOptions, scratch: Path, remarks: list[str]
) -> Parts:
    paired = {idx_labels_path(file.path) for file in files if re.search("images.*idx", file.path.name)}
    files = [file for file in files if file.path not in paired]
    splits = [next(filter(None, map(split_in, reversed(file.parts))), None) for file in files]
    for split, members in _by_split(files, splits, role, remarks).items():
        for file in members:
            folders = (part.partition("=") for part in file.parts[:-1])
            partition = {key: unquote(value) for key, _, value in folders if value}
            parts = list(read_file(DataFile(file.path, file.name, options, scratch, partition)))
            # A file that holds several splits gives only its own to data.validation_path or data.test_path.
            own = [part for part in parts if part[0] == role != "train"]
            for inner, pieces in own or parts:
                yield inner if inner and role == "train" else split, iter(pieces)


def _image_parts(files: Sequence[File], role: str | None, remarks: list[str]) -> Parts:
    folders = {file.parts[:-1] for file in files}
    # The last folder of a path is a class, and "train" may well be one.
    depths = [depth for parts in folders for depth, part in enumerate(parts[:-1]) if split_in(part)]
    depth = min(depths, default=None)
    named = {
        parts: split_in(parts[depth]) if depth is not None and len(parts) > depth else None
        for parts in folders
    }
    for split, members in _by_split(files, [named[file.parts[:-1]] for file in files], role, remarks).items():
        own = {file.parts[:-1] for file in members}
        classes = _classes({parts: parts[(depth or 0) + 1 :] if named[parts] else parts for parts in own})
        columns = {
            IMAGE: [file.path_text() for file in members],
            LABEL: [classes[file.parts[:-1]] for file in members],
        }
        table = table_of(columns, "the images", {IMAGE: {"kind": "image"}})
        chunk = Chunk(table, Origin("the image folder"), pa.array([file.name for file in members]))
        yield split, memory_pieces(chunk, IMAGES_PER_PIECE)


def _classes(below: dict[tuple[str, ...], tuple[str, ...]]) -> dict[tuple[str, ...], str | None]:
    """For each folder, the first name in its path below the split and below what all images share."""
    paths, shared = [parts for parts in below.values() if parts], 0
    while paths and all(len(parts) > shared + 1 and parts[shared] == paths[0][shared] for parts in paths):
        shared += 1
    return {folder: parts[shared] if parts else None for folder, parts in below.items()}


def _by_split(
    files: Sequence[File], splits: Sequence[str | None], role: str | None, remarks: list[str]
) -> dict[str, Sequence[File]]:
    named: dict[str | None, list[File]] = {}
    for file, split in zip(files, splits, strict=True):
        named.setdefault(split, []).append(file)
    if role is None or len(named) == 1:
        return {role or "test": files}
    if role != "train":
        if role not in named:
            raise UserError(
                f"data.{role}_path holds files of several splits, and none is named {role}.\nName one file."
            )
        return {role: named[role]}
    unnamed = named.pop(None, [])
    if "train" in named:
        _leave_out(unnamed, "named neither train, dev, valid nor test", remarks)
    elif unnamed:
        named["train"] = unnamed
    else:
        raise UserError(
            "data.path holds validation and test files, and none to train on.\n"
            f"Name the training file itself, as in data.path={files[0].name}."
        )
    return {split: named[split] for split in SPLITS if split in named}


def _unpacked(file: File, folder: Path) -> list[File]:
    archive.unpack(file.path, file.name, folder)
    members = list_files(str(folder), file.name)
    return [replace(member, name="/".join([file.name, *member.parts])) for member in members]


def _leave_out(files: Sequence[File], why: str, remarks: list[str]) -> None:
    if files:
        more = f" and {len(files) - 3:,} more" if len(files) > 3 else ""
        remarks.append(f"Left out, as {why}: {', '.join(file.name for file in files[:3])}{more}.")
