"""Images with a table of labels beside them, such as `train.csv` or `metadata.jsonl`."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from orchestrator.data.read.formats.data_file import DataFile
from orchestrator.data.read.formats.registry import read_file
from orchestrator.data.read.sources.files import File
from orchestrator.data.read.sources.layouts.class_folders import ClassFolders
from orchestrator.data.read.sources.layouts.listing import Listing, Parts, image_folders_of, split_of
from orchestrator.data.read.sources.layouts.tables import read_tables
from orchestrator.data.read.tables import names
from orchestrator.data.read.tables.arrays import scalar_text
from orchestrator.data.read.tables.image_paths import share_of_images
from orchestrator.data.read.tables.names import folded
from orchestrator.data.read.tables.pieces import Chunk, Findings
from orchestrator.errors import UserError

_TABLE_SUFFIXES = {".csv", ".tsv", ".txt", ".jsonl", ".json", ".parquet", ".xlsx"}
_USUAL_TARGETS = ("label", "labels", "class", "target", "라벨", "레이블")
_MOST_TRIED = 20


def recognises(listing: Listing) -> bool:
    if not listing.images or not (tables := _tables_of_images(listing)):
        return False
    wanted = listing.options.wanted
    has_wanted = any(len(names.find(wanted, columns)) == len(set(wanted)) for _, columns in tables.values())
    if wanted and has_wanted:
        return True
    if not ClassFolders(listing.images).are_several:
        return listing.role is not None
    table = next(iter(tables))
    listing.findings.remarks.append(
        f"The folders give the classes. To take them from {table.name}, name its column with data.target."
    )
    return False


def read(listing: Listing) -> Parts:
    tables = _tables_of_images(listing)
    listing.leave_out([file for file in listing.others if file not in tables], "naming no images")
    if listing.role == "train" and {None, "test"}.isdisjoint(map(split_of, tables)):
        unlisted = [file for file in listing.images if split_of(file) == "test"]
        listing.leave_out(unlisted, "test images that no table lists")
    # The tables' cells find the images by their names.
    listing.findings.decisions.append([file.parts for file in listing.images])
    opened = [
        listing.opened(file, kinds={image: "image"}, target=_target(image, columns))
        for file, (image, columns) in tables.items()
    ]
    return read_tables(listing, "images with a table of labels", opened)


def _tables_of_images(listing: Listing) -> dict[File, tuple[str, list[str]]]:
    """Return each table that names images, with the column that does so and all its columns."""
    stems = {file.path.stem for file in listing.images}
    candidates = [
        file
        for file in listing.others
        if _TABLE_SUFFIXES & set(file.path.suffixes) and file.path.stem not in stems
    ]
    tables: dict[File, tuple[str, list[str]]] = {}
    for tried, file in enumerate(candidates):
        if tried == _MOST_TRIED and not tables:
            break
        chunk = _first_chunk(replace(listing.opened(file), findings=Findings()))
        if chunk and (column := _image_column(chunk, file, listing.options.target)):
            tables[file] = column, chunk.table.column_names
    return tables


def _image_column(chunk: Chunk, table: File, target: str | None) -> str | None:
    folders = image_folders_of(table)
    scores = {}
    for name in chunk.table.column_names:
        if folded(name) == folded(target or ""):
            continue
        cells = chunk.column(name)
        share = share_of_images(cells, folders)
        if share > 0.5:
            # A column of file names goes before one of numbers that happen to be their stems.
            has_letters = any(map(str.isalpha, scalar_text(cells[0])))
            scores[name] = has_letters, share
    return max(scores, key=scores.__getitem__, default=None)


def _first_chunk(file: DataFile) -> Chunk | None:
    """Return the first chunk, or None for a file that is no table."""
    with suppress(UserError):
        for _, pieces in read_file(file):
            for piece in pieces:
                return next(piece.chunks(), None)
    return None


def _target(image: str, columns: Sequence[str]) -> str | None:
    others = [name for name in columns if name != image and not name.startswith("unnamed ")]
    candidates = [name for name in others if folded(name) in _USUAL_TARGETS] or others
    if len(candidates) == 1:
        return candidates[0]
    return None
