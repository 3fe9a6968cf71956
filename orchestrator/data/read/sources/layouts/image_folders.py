"""Images in one folder for each class, with or without split folders above those."""

from typing import Any

import pyarrow as pa

from orchestrator.data.read.sources.layouts.class_folders import ClassFolders
from orchestrator.data.read.sources.layouts.listing import Listing, Parts, folder_of
from orchestrator.data.read.tables.arrays import IMAGE, LABEL, table_of
from orchestrator.data.read.tables.pieces import Chunk, Origin, memory_pieces

IMAGES_PER_PIECE = 500


def recognises(listing: Listing) -> bool:
    images, others = listing.images, listing.others
    if not images or not others:
        return len(images) >= len(others)
    # Many sets have a file of annotations for each image.
    stems = {file.path.stem for file in images}
    if len(images) < sum(file.path.stem not in stems for file in others):
        return False
    # A chart may lie beside a table. Images in no class folders have neither a target nor several inputs.
    wants_columns = listing.options.target if listing.role else listing.options.wanted[1:]
    return not wants_columns or ClassFolders.of(images).are_several or len(images) > 3 * len(others)


def read(listing: Listing) -> Parts:
    listing.leave_out(listing.others, "not images")
    folders = ClassFolders.of(listing.images)
    splits = folders.by_split(listing, listing.images)
    listing.understood("images in class folders" if folders.are_several else "images", splits)
    for split, members in splits.items():
        columns: dict[str, list[Any]] = {
            IMAGE: [file.path_text() for file in members],
            LABEL: list(map(folders.class_of, members)),
        }
        if listing.role and not any(columns[LABEL]):
            del columns[LABEL]
        table = table_of(columns, "the images", {IMAGE: {"kind": "image"}})
        chunk = Chunk(
            table, Origin(folder_of(members), target=LABEL), pa.array([file.name for file in members])
        )
        yield split, memory_pieces(chunk, IMAGES_PER_PIECE)
