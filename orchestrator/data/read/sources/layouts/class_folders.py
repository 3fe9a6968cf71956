"""What the folders above a file say about it: its split and its class. Images and texts share this."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from orchestrator.data.read.sources.files import File
from orchestrator.data.read.sources.layouts.listing import Listing
from orchestrator.data.read.tables.split_names import split_in, words_in

Folder = tuple[str, ...]

_UNLABELLED = re.compile(r"(?i)un(sup(ervised)?|labell?ed)")
# AI Hub marks the folders of its training sources TS and those of its validation sources VS.
_SPLIT_MARK = re.compile(r"[TV]S\d*[_ .](?=.)")


@dataclass(frozen=True)
class ClassFolders:
    splits: dict[Folder, str | None]
    classes: dict[Folder, str | None]

    @classmethod
    def of(cls, files: Sequence[File]) -> Self:
        folders = list(dict.fromkeys(file.parts[:-1] for file in files))
        depth = _split_depth(folders)
        splits = {
            parts: split_in(parts[depth]) if depth is not None and len(parts) > depth else None
            for parts in folders
        }
        below: dict[str | None, dict[Folder, Folder]] = {}
        for parts, split in splits.items():
            # Classes lie below the splits, or else above them, as in cat/train and cat/test.
            rest = parts
            if split and depth is not None:
                rest = parts[depth + 1 :] or _above(parts, depth, splits)
            below.setdefault(split, {})[parts] = rest
        classes = {folder: name for own in below.values() for folder, name in _first_names(own).items()}
        if all(_SPLIT_MARK.match(name) for name in classes.values() if name):
            classes = {
                folder: name and _SPLIT_MARK.sub("", name, count=1) for folder, name in classes.items()
            }
        return cls(splits, classes)

    @property
    def are_several(self) -> bool:
        return (
            len({name for folder, name in self.classes.items() if self.splits[folder] != "test"} - {None}) > 1
        )

    def class_of(self, file: File) -> str | None:
        return self.classes[file.parts[:-1]]

    def by_split(self, listing: Listing, files: Sequence[File]) -> dict[str, Sequence[File]]:
        if listing.role and self.are_several:
            unlabelled = {
                folder for folder, name in self.classes.items() if _UNLABELLED.fullmatch(name or "")
            }
            listing.leave_out([file for file in files if file.parts[:-1] in unlabelled], "without labels")
            files = [file for file in files if file.parts[:-1] not in unlabelled] or files
        return listing.by_split(files, (self.splits[file.parts[:-1]] for file in files))


def _split_depth(folders: Sequence[Folder]) -> int | None:
    """How deep the split folders lie. The last folder of a path is mostly a class, which "train" may be."""
    inner = [at for parts in folders for at, part in enumerate(parts[:-1]) if split_in(part)]
    bare = []
    for depth in range(max(map(len, folders))):
        level = {parts[depth] for parts in folders if len(parts) > depth}
        named = [name for name in level if split_in(name)]
        if len(set(map(split_in, named))) > 1 and (depth in inner or 2 * len(named) >= len(level)):
            return depth
        if all(len(words_in(name)) == 1 for name in named) and len(named) == len(level):
            bare.append(depth)
    return min([*inner, *bare], default=None)


def _above(parts: Folder, depth: int, splits: dict[Folder, str | None]) -> Folder:
    """The folders above a split, if they differ from those above another."""
    return (
        parts[:depth]
        if any(split and other[:depth] != parts[:depth] for other, split in splits.items())
        else ()
    )


def _first_names(below: dict[Folder, Folder]) -> dict[Folder, str | None]:
    """For each folder, the first name in its path below the split and below what all images share."""
    paths, shared = [parts for parts in below.values() if parts], 0
    while paths and all(len(parts) > shared + 1 and parts[shared] == paths[0][shared] for parts in paths):
        shared += 1
    return {folder: parts[shared] if parts else None for folder, parts in below.items()}
