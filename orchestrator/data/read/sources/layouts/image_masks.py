"""Images and their masks: of one name in two folders, or side by side as `1.jpg` and `1_mask.png`."""

import itertools
import re
from collections.abc import Iterable

import pyarrow as pa

from orchestrator.data.read.sources.files import File
from orchestrator.data.read.sources.layouts.image_folders import image_pieces
from orchestrator.data.read.sources.layouts.listing import Listing, Parts
from orchestrator.data.read.tables.split_names import split_in
from orchestrator.errors import UserError

MASK = "mask"
_MASKS = "masks?|labels?|annotations?|seg|segmentation[a-z]*|trimaps?|gt|마스크|라벨"
_MASK_FOLDER = re.compile(rf"(?i)(.*[_ .-])?({_MASKS})([_ .-].*)?")
_IMAGE_FOLDER = re.compile(r"(?i).*(images?|imgs?|photos?|이미지)([_ .-].*)?")
_MASK_ENDING = re.compile(rf"(?i)[_ .-]({_MASKS})$")


def recognises(listing: Listing) -> bool:
    """Recognise images with masks, unless the target is a column of a table beside them."""
    options = listing.options
    if options.target_kind != MASK or (listing.others and options.target not in (None, MASK)):
        return False
    return 0 < sum(map(_is_mask, listing.images)) < len(listing.images)


def read(listing: Listing) -> Parts:
    listing.leave_out(listing.others, "not images")
    images = _by_key(itertools.filterfalse(_is_mask, listing.images))
    masks = _by_key(filter(_is_mask, listing.images))
    listing.leave_out([file for key, file in masks.items() if key not in images], "masks of no image")
    splits = listing.by_split(list(images.values()))
    listing.understood("images and their masks", splits)
    target = listing.options.target or MASK
    for split, members in splits.items():
        paired = [masks.get(_key(file)) for file in members]
        listing.decided("masks", paired)
        paths = [mask.path_text() if mask else None for mask in paired]
        yield split, image_pieces(members, {target: pa.array(paths, pa.string())}, target)


def _is_mask(file: File) -> bool:
    return bool(_MASK_ENDING.search(file.path.stem)) or any(map(_MASK_FOLDER.fullmatch, file.folder))


def _key(file: File) -> tuple[str, ...]:
    """Return the part of their paths that an image and its mask have in common."""
    shared = []
    for folder in file.folder:
        if split := split_in(folder):
            shared.append(split)
        elif not _MASK_FOLDER.fullmatch(folder) and not _IMAGE_FOLDER.fullmatch(folder):
            shared.append(folder)
    return (*shared, _MASK_ENDING.sub("", file.path.stem))


def _by_key(files: Iterable[File]) -> dict[tuple[str, ...], File]:
    found: dict[tuple[str, ...], File] = {}
    for file in files:
        if (other := found.setdefault(_key(file), file)) is not file:
            raise UserError(
                f"{other.name} and {file.name} have one name, so images and masks cannot be paired.\n"
                "Keep one of them, or point data.path at a table with the columns image and mask."
            )
    return found
