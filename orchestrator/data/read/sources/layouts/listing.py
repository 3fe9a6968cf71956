"""The files that the user named, and what all layouts do with them: tell their splits, and leave some out."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from orchestrator.data.fields import SPLITS
from orchestrator.data.read.formats.data_file import DataFile, is_image
from orchestrator.data.read.sources.files import File
from orchestrator.data.read.tables.image_paths import IMAGE_SUFFIXES
from orchestrator.data.read.tables.names import folded
from orchestrator.data.read.tables.pieces import Findings, ImageFolders, Piece, ReadOptions
from orchestrator.data.read.tables.split_names import split_in, words_in
from orchestrator.errors import UserError

Parts = Iterator[tuple[str, Iterator[Piece]]]
"""Stretches of pieces, each with its split."""


def split_of(file: File) -> str | None:
    """Return the split that the file's name gives, or else the nearest folder above it."""
    return next(filter(None, map(split_in, reversed(file.parts))), None)


def image_folders_of(table: File) -> ImageFolders:
    root = table.path.parents[len(table.folder)]
    return ImageFolders(str(table.path.parent), str(root), split_of(table) or split_in(table.path.name))


@dataclass(frozen=True)
class Listing:
    """The files at one location.

    Attributes:
        role: The split that the user gave the files for. With "train" their names decide the splits. With
            None, which is for prediction, all are taken.
    """

    files: Sequence[File]
    role: str | None
    options: ReadOptions
    scratch: Path
    findings: Findings
    keeps_empty_rows: bool = False

    @cached_property
    def images(self) -> list[File]:
        return [file for file in self.files if _is_image(file, by_content=len(self.files) == 1)]

    @cached_property
    def others(self) -> list[File]:
        """The files that are no images."""
        images = set(self.images)
        return [file for file in self.files if file not in images]

    def opened(self, file: File, **declared: Any) -> DataFile:
        """Return the file for a format to read. `declared` are fields of `Origin` that the layout knows."""
        folders = (part.partition("=") for part in file.folder)
        partition = {key: unquote(value) for key, _, value in folders if value}
        declared["images"] = image_folders_of(file)
        declared["keeps_empty_rows"] = self.keeps_empty_rows
        return DataFile(file.path, file.name, self.options, self.scratch, partition, self.findings, declared)

    def by_split(
        self, files: Sequence[File], named_split: Callable[[File], str | None] = split_of
    ) -> dict[str, Sequence[File]]:
        """Return the files of each split.

        Raises:
            UserError: If there are files of several splits, and none of the one that is needed.
        """
        named: dict[str | None, list[File]] = {}
        for file in files:
            named.setdefault(named_split(file), []).append(file)
        role = self.role
        if role is None or len(named) == 1:
            return {role or "test": files}
        if role != "train":
            if role not in named:
                raise UserError(
                    f"data.{role}_path holds files of several splits, and none is named {role}.\n"
                    "Name one file."
                )
            return {role: named[role]}
        unnamed = named.pop(None, [])
        if "train" in named:
            # Beside a validation split, eval may as well mean the test split.
            if "validation" not in named:
                named["validation"] = list(filter(_is_named_eval, unnamed))
                unnamed = [file for file in unnamed if not _is_named_eval(file)]
            self.leave_out(unnamed, "named neither train, dev, valid nor test")
        elif unnamed:
            named["train"] = unnamed
        else:
            raise UserError(
                "data.path holds validation and test files, and none to train on.\n"
                f"Name the training file itself, as in data.path={files[0].name}."
            )
        return {split: named[split] for split in SPLITS if named.get(split)}

    def leave_out(self, files: Sequence[File], why: str) -> None:
        self.findings.leave_out([file.name for file in files], why)

    def leave_out_all_but(self, used: Iterable[File | None], why: str) -> None:
        kept = set(used)
        self.leave_out([file for file in self.files if file not in kept], why)

    def understood(self, layout: str, files: Mapping[str, Sequence[File]]) -> None:
        """Record the layout, with where each split comes from."""
        places = [f"{split} from {place_of(members)}" for split, members in files.items()]
        if list(files) == ["train"]:
            places = [place_of(files["train"])]
        self.findings.layouts.append(f"{layout} ({'; '.join(places)})")
        for split, members in files.items():
            self.decided(split, members)

    def decided(self, meaning: str, files: Iterable[File | None]) -> None:
        """Record what the names of these files meant. The fingerprint then changes if a renaming matters."""
        numbers = [self._numbers[file] if file else None for file in files]
        self.findings.decisions.append([self.role, meaning, numbers])

    @cached_property
    def _numbers(self) -> dict[File, int]:
        return {file: number for number, file in enumerate(self.files)}


def has_header(file: DataFile, wanted: Sequence[str]) -> bool:
    """Return whether one of the first lines names these columns, as in a table and unlike in plain text."""
    lines = file.head.decode(errors="replace").split("\n", 10)[:10]
    return any(set(map(folded, wanted)) <= set(map(folded, re.split(r'[,;|\t"]', line))) for line in lines)


def place_of(files: Sequence[File]) -> str:
    """Name a few files one by one, and many by their folder."""
    if len(files) <= 3:
        return " and ".join(file.name for file in files)
    return f"{len(files):,} files in {folder_of(files)}"


def folder_of(files: Sequence[File]) -> str:
    parents = {os.path.dirname(file.name) for file in files}
    with suppress(ValueError):  # some are relative, and some not
        return os.path.commonpath(list(parents)) or "."
    return "."


def _is_named_eval(file: File) -> bool:
    return not {"eval", "evaluation"}.isdisjoint(words_in(" ".join(file.parts)))


def _is_image(file: File, by_content: bool) -> bool:
    """Tell an image by its suffix if possible, so that a damaged one is reported and not passed over."""
    suffix = file.path.suffix.lower()
    if suffix in IMAGE_SUFFIXES:
        return True
    return (by_content or not suffix) and is_image(DataFile(file.path, file.name).start)
