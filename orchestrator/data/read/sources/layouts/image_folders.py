"""Images in one folder for each class, with or without split folders above those."""

from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from orchestrator.data.read.sources.files import File
from orchestrator.data.read.sources.layouts.class_folders import ClassFolders
from orchestrator.data.read.sources.layouts.listing import Listing, Parts, folder_of
from orchestrator.data.read.tables.arrays import IMAGE, LABEL, table_of
from orchestrator.data.read.tables.pieces import Chunk, Origin, Piece, memory_pieces

IMAGES_PER_PIECE = 500


def recognises(listing: Listing) -> bool:
    images = listing.images
    others = listing.others
    if not others:
        return True
    if not images:
        return False
    # Many sets have a file of annotations for each image.
    stems = {file.path.stem for file in images}
    if len(images) < sum(file.path.stem not in stems for file in others):
        return False
    # A chart may lie beside a table. Images in no class folders have neither a target nor several inputs.
    wants_columns = listing.options.target if listing.role else listing.options.wanted[1:]
    return not wants_columns or ClassFolders(images).are_several or len(images) > 3 * len(others)


def read(listing: Listing) -> Parts:
    listing.leave_out(listing.others, "not images")
    folders = ClassFolders(listing.images)
    for split, members in folders.by_split(listing, listing.images, "images").items():
        labels = list(map(folders.class_of, members))
        columns = {}
        if any(labels) or not listing.role:
            columns[LABEL] = labels
        yield split, image_pieces(members, columns, LABEL)


def image_pieces(images: Sequence[File], columns: dict[str, Any], target: str) -> Iterator[Piece]:
    """Return pieces with the images' paths, and with further columns."""
    columns = {IMAGE: [file.path_text() for file in images]} | columns
    table = table_of(columns, "the images", {IMAGE: {"kind": "image"}})
    places = pa.array([file.name for file in images])
    return memory_pieces(Chunk(table, Origin(folder_of(images), target=target), places), IMAGES_PER_PIECE)
