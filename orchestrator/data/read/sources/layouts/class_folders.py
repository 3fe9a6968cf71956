"""What the folders above a file say about it: its split and its class. Images and texts share this."""

import re
from collections.abc import Sequence

from orchestrator.data.read.sources.files import File
from orchestrator.data.read.sources.layouts.listing import Listing
from orchestrator.data.read.tables.split_names import split_in, words_in

Folder = tuple[str, ...]

_UNLABELLED = re.compile(r"(?i)un(sup(ervised)?|labell?ed)")
# AI Hub marks the folders of its training sources TS and those of its validation sources VS.
_SPLIT_MARK = re.compile(r"[TV]S\d*[_ .](?=.)")


class ClassFolders:
    """The split and the class of each folder that holds some of the files."""

    def __init__(self, files: Sequence[File]) -> None:
        self.splits: dict[Folder, str | None] = dict.fromkeys(file.folder for file in files)
        depth = _split_depth(list(self.splits))
        for folder in self.splits:
            if depth is not None and len(folder) > depth:
                self.splits[folder] = split_in(folder[depth])
        below: dict[str | None, dict[Folder, Folder]] = {}
        for folder, split in self.splits.items():
            # Classes lie below the splits, or else above them, as in cat/train and cat/test.
            rest = folder
            if split and depth is not None:
                rest = folder[depth + 1 :] or self._above(folder, depth)
            below.setdefault(split, {})[folder] = rest
        self.classes: dict[Folder, str | None] = {}
        for own in below.values():
            self.classes |= _first_names(own)
        if all(map(_SPLIT_MARK.match, filter(None, self.classes.values()))):
            for folder, name in self.classes.items():
                if name:
                    self.classes[folder] = _SPLIT_MARK.sub("", name, count=1)

    @property
    def are_several(self) -> bool:
        trained = {name for folder, name in self.classes.items() if self.splits[folder] != "test"}
        return len(trained - {None}) > 1

    def class_of(self, file: File) -> str | None:
        return self.classes[file.folder]

    def by_split(self, listing: Listing, files: Sequence[File], kind: str) -> dict[str, Sequence[File]]:
        """Return the files of each split, and record the layout as one of this `kind` of file."""
        if self.are_several:
            kind += " in class folders"
            if listing.role:
                unlabelled = {
                    folder for folder, name in self.classes.items() if _UNLABELLED.fullmatch(name or "")
                }
                listing.leave_out([file for file in files if file.folder in unlabelled], "without labels")
                files = [file for file in files if file.folder not in unlabelled] or files
        splits = listing.by_split(files, lambda file: self.splits[file.folder])
        listing.understood(kind, splits)
        return splits

    def _above(self, folder: Folder, depth: int) -> Folder:
        """Return the folders above a split, if they differ from those above another."""
        if any(split and other[:depth] != folder[:depth] for other, split in self.splits.items()):
            return folder[:depth]
        return ()


def _split_depth(folders: Sequence[Folder]) -> int | None:
    """Return how deep the split folders lie. A path's last folder is mostly a class, which "train" may be."""
    inner = [at for parts in folders for at, part in enumerate(parts[:-1]) if split_in(part)]
    bare = []
    for depth in range(max(map(len, folders))):
        level = {parts[depth] for parts in folders if len(parts) > depth}
        named = list(filter(split_in, level))
        if len(set(map(split_in, named))) > 1 and (depth in inner or 2 * len(named) >= len(level)):
            return depth
        if all(len(words_in(name)) == 1 for name in named) and len(named) == len(level):
            bare.append(depth)
    return min([*inner, *bare], default=None)


def _first_names(below: dict[Folder, Folder]) -> dict[Folder, str | None]:
    """Return for each folder the first name in its path below the split, and below what all files share."""
    paths = list(filter(None, below.values()))
    shared = 0
    while paths and all(len(parts) > shared + 1 and parts[shared] == paths[0][shared] for parts in paths):
        shared += 1
    return {folder: parts[shared] if parts else None for folder, parts in below.items()}
