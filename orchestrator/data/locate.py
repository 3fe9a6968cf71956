"""From a path, a folder or a glob to the files that hold data, and the split of each."""

import glob
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa

from orchestrator.data.arrays import IMAGE, LABEL, table_of
from orchestrator.data.formats import archive, numeric
from orchestrator.data.formats.detect import format_of, read_file
from orchestrator.data.pieces import Chunk, Origin, Piece, ReadOptions, memory_pieces
from orchestrator.errors import UserError, did_you_mean

IMAGES_PER_PIECE = 500
SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("dev", "val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing", "t10k"), "test"),
}
_IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".webp", ".tif", ".tiff"}
_STRAY = re.compile(
    r"(?i)\..*|~\$.*|__MACOSX|__pycache__|_(SUCCESS|metadata|common_metadata|committed.*|started.*)"
    r"|thumbs\.db|desktop\.ini|(readme|licen[cs]e)(\.\w+)?|batches\.meta|.*\.(md|crc|py|ipynb|pdf|sha256|md5)"
)


@dataclass(frozen=True)
class File:
    """`name` is for messages. `parts` lead to the file from the folder that the user named."""

    path: Path
    name: str
    parts: tuple[str, ...] = ()

    @property
    def is_image(self) -> bool:
        suffix = self.path.suffix.lower()
        return suffix in _IMAGE_SUFFIXES or (not suffix and format_of(self.path, self.name) == "image")

    def named_split(self) -> str | None:
        if self.is_image:
            return next(filter(None, (SPLIT_WORDS.get(part.lower()) for part in self.parts[:-1])), None)
        for part in reversed(self.parts):
            words = re.findall("t10k|[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", part).lower())
            if len(splits := {SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS}) == 1:
                return splits.pop()
        return None


def list_files(location: str) -> list[File]:
    path = Path(location).expanduser()
    if path.is_file():
        return [File(path.absolute(), _shown(path))]
    if path.is_dir():
        root, paths = path, list(_walk(path))
    elif path.exists():
        raise UserError(
            f"{location} is a pipe or a device, and data is read more than once. Save it to a file."
        )
    elif matches := sorted(map(Path, glob.glob(str(path), recursive=True))):
        root = next(parent for parent in path.parents if not re.search(r"[*?[]", str(parent)))
        found = (
            _walk(match) if match.is_dir() else [match]
            for match in matches
            if not _STRAY.fullmatch(match.name)
        )
        paths = list(dict.fromkeys(file for files in found for file in files))
    else:
        siblings = os.listdir(path.parent) if path.parent.is_dir() else []
        raise UserError(f"There is no file or folder {location}. {did_you_mean(path.name, siblings)}".strip())
    if not paths:
        raise UserError(f"{location} holds no data files.")
    depth = len(root.parts)
    return [File(file.absolute(), _shown(file), tuple(map(_readable, file.parts[depth:]))) for file in paths]


def read_files(
    files: Sequence[File], role: str | None, options: ReadOptions, scratch: Path, remarks: list[str]
) -> Iterator[tuple[str, Iterator[Piece]]]:
    """The pieces of each file with their split. `role` is the split that the user gave the files for.

    "train" lets names decide. None, for prediction, takes every file.
    """
    if len(files) == 1 and format_of(files[0].path, files[0].name) == "archive":
        files = _unpacked(files[0], scratch / f"unpacked-{role}")
    images = [file for file in files if file.is_image]
    of_images = 2 * len(images) > len(files) or (
        len(files) == 1 and format_of(files[0].path, files[0].name) == "image"
    )
    if of_images:
        _leave_out([file for file in files if images and not file.is_image], "not images", remarks)
        files = images or files
    else:
        _leave_out(images, "images among tables", remarks)
        paired = {
            numeric.idx_labels_path(file.path) for file in files if re.search("images.*idx", file.path.name)
        }
        files = [file for file in files if not file.is_image and file.path not in paired]
    for split, members in _by_split(files, role, remarks).items():
        if of_images:
            yield split, _image_pieces(members)
            continue
        for file in members:
            partition = {
                key: unquote(value) for key, _, value in (p.partition("=") for p in file.parts[:-1]) if value
            }
            parts = list(read_file(file.path, file.name, options, scratch, partition))
            # A file that holds several splits gives only its own to data.validation_path or data.test_path.
            own = [part for part in parts if part[0] == role != "train"]
            for inner, pieces in own or parts:
                yield inner if inner and role == "train" else split, iter(pieces)


def _by_split(files: Sequence[File], role: str | None, remarks: list[str]) -> dict[str, Sequence[File]]:
    named: dict[str | None, list[File]] = {}
    for file in files:
        named.setdefault(file.named_split(), []).append(file)
    if role is None or len(named) == 1:
        return {role or "test": files}
    if role != "train":
        if role not in named:
            raise UserError(
                f"data.{role}_path holds files of several splits, and none is named {role}. Name one file."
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
    return {split: named[split] for split in ("train", "validation", "test") if split in named}


def _image_pieces(files: Sequence[File]) -> Iterator[Piece]:
    paths = [_path_text(file.path) for file in files]
    table = table_of({IMAGE: paths, LABEL: _classes(files)}, "the images", {IMAGE: {"kind": "image"}})
    chunk = Chunk(table, Origin("the image folder"), pa.array([file.name for file in files]))
    return memory_pieces(chunk, IMAGES_PER_PIECE)


def _classes(files: Sequence[File]) -> list[str | None]:
    """The first folder below the split's, or below those that all images share."""
    folders = []
    for file in files:
        splits = [index for index, part in enumerate(file.parts[:-1]) if part.lower() in SPLIT_WORDS]
        folders.append(file.parts[splits[0] + 1 if splits else 0 : -1])
    shared = 0
    while all(len(parts) > shared + 1 and parts[shared] == folders[0][shared] for parts in folders):
        shared += 1
    return [parts[shared] if parts else None for parts in folders]


def _unpacked(file: File, folder: Path) -> list[File]:
    archive.unpack(file.path, file.name, folder)
    if not any(_walk(folder)):
        raise UserError(f"{file.name} holds no data files.")
    return [replace(member, name="/".join([file.name, *member.parts])) for member in list_files(str(folder))]


def _walk(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Files in the order of their names. Links are followed, but not in circles."""
    real = folder.resolve()
    if real in above:
        return
    with os.scandir(folder) as scan:
        entries = sorted(scan, key=lambda entry: _readable(entry.name))
    for entry in entries:
        if _STRAY.fullmatch(entry.name):
            continue
        if entry.is_dir():
            yield from _walk(Path(entry), above | {real})
        elif entry.is_file():
            yield Path(entry)
        elif entry.is_symlink():
            raise UserError(f"{entry.path} is a link to a file that does not exist. Mend or remove it.")


def _leave_out(files: Sequence[File], why: str, remarks: list[str]) -> None:
    if files:
        more = f" and {len(files) - 3:,} more" if len(files) > 3 else ""
        remarks.append(f"Left out, as {why}: {', '.join(file.name for file in files[:3])}{more}.")


def _shown(path: Path) -> str:
    """Relative where that is possible, so that stored messages stay true when the project moves."""
    return _readable(str(path).removeprefix(os.getcwd() + os.sep))


def _readable(name: str) -> str:
    return (
        name if name.isascii() else unicodedata.normalize("NFC", os.fsencode(name).decode(errors="replace"))
    )


def _path_text(path: Path) -> str:
    try:
        return os.fsencode(path).decode()
    except UnicodeDecodeError:
        raise UserError(f"The name of {_shown(path)} is not valid UTF-8. Rename it.") from None
