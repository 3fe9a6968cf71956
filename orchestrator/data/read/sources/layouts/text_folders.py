"""One text a file, in one folder for each class, as the IMDB reviews and the 20 Newsgroups are published."""

from collections.abc import Iterator, Sequence

import pyarrow as pa

from orchestrator.data.read.formats import arff, json_lines, libsvm
from orchestrator.data.read.formats.data_file import open_plain
from orchestrator.data.read.formats.encodings import UNICODE, detect, encoding_of
from orchestrator.data.read.formats.registry import BINARY_FORMATS, is_archive
from orchestrator.data.read.sources.files import File
from orchestrator.data.read.sources.layouts.class_folders import ClassFolders
from orchestrator.data.read.sources.layouts.listing import Listing, Parts, folder_of, has_header
from orchestrator.data.read.tables.arrays import LABEL
from orchestrator.data.read.tables.names import folded
from orchestrator.data.read.tables.pieces import (
    MOST_FIELD_BYTES,
    BadRow,
    Chunk,
    Origin,
    ParsedPiece,
    Piece,
    batched,
)
from orchestrator.errors import UserError

TEXT = "text"


def recognises(listing: Listing) -> bool:
    texts = _texts(listing)
    options = listing.options
    if 2 * len(texts) <= len(listing.files) or not texts[0].parts or options.columns:
        return False
    if not set(map(folded, options.wanted)) <= {TEXT, LABEL}:
        return False
    if listing.role and not any(file.folder for file in texts):
        return False
    starts = list(map(listing.opened, texts[:: max(1, len(texts) // 5)]))
    if any(is_archive(file) or any(known.recognises(file) for known in BINARY_FORMATS) for file in starts):
        return False
    if all(any(known.recognises(file) for known in (json_lines, libsvm, arff)) for file in starts):
        return False
    if options.wanted:
        return not all(has_header(file, options.wanted) for file in starts)
    # The parts of a table all start with its header.
    first_lines = {file.head.lstrip().partition(b"\n")[0] for file in starts}
    return len(first_lines) > 1 or all(b"\n" not in file.head.strip() for file in starts)


def read(listing: Listing) -> Parts:
    texts = _texts(listing)
    folders = ClassFolders(texts)
    if folders.are_several and listing.role:
        # Lists of addresses and the like lie beside the class folders.
        labelled = {folders.splits[folder] for folder, name in folders.classes.items() if name}
        texts = [
            file
            for file in texts
            if folders.class_of(file) or folders.splits[file.folder] not in {None, *labelled}
        ]
    listing.leave_out_all_but(texts, "no text in a class folder")
    for split, members in folders.by_split(listing, texts, "texts").items():
        yield split, _pieces(members, folders, listing)


def _texts(listing: Listing) -> list[File]:
    return [
        file
        for file in listing.others
        if file.path.suffix.lower() in ("", ".txt", ".text", ".eml") or file.path.suffix[1:].isdecimal()
    ]


def _pieces(files: Sequence[File], folders: ClassFolders, listing: Listing) -> Iterator[Piece]:
    origin = Origin(folder_of(files), kinds={TEXT: "text"}, target=LABEL)
    has_labels = listing.role is None or any(map(folders.class_of, files))
    for batch in batched(((file, _content(file)) for file in files), lambda read: len(read[1])):
        kept = []
        texts = []
        rejected = []
        encodings = _encodings([content for _, content in batch], origin, listing)
        for (file, content), encoding in zip(batch, encodings, strict=True):
            try:
                texts.append(content.decode(encoding).removeprefix("\ufeff"))
                kept.append(file)
            except UnicodeError:
                rejected.append(BadRow(file.name, f"it holds bytes that {encoding} does not allow"))
        places = pa.array([file.name for file in kept], pa.string())
        columns = {}
        if not listing.role:
            columns["file"] = places
        columns[TEXT] = pa.array(texts, pa.string())
        if has_labels:
            columns[LABEL] = pa.array(map(folders.class_of, kept), pa.string())
        yield ParsedPiece(Chunk(pa.table(columns), origin, places, rejected))


def _encodings(contents: list[bytes], origin: Origin, listing: Listing) -> list[str]:
    """Return each text's encoding. One text is too little to guess from, so all but Unicode share a guess."""
    found = [listing.options.encoding or detect(content, UNICODE) for content in contents]
    others = b"\n".join(content for content, encoding in zip(contents, found, strict=True) if not encoding)
    shared = encoding_of(others, f"Some text in {origin.file}", listing.options, listing.findings)
    return [encoding or shared for encoding in found]


def _content(file: File) -> bytes:
    with open_plain(file.path, file.name) as stream:
        content = stream.read(MOST_FIELD_BYTES + 1)
    if len(content) > MOST_FIELD_BYTES:
        raise UserError(
            f"{file.name} is longer than the limit of {MOST_FIELD_BYTES:,} bytes for one text.\n"
            "Cut it into parts. If it is a table, name its columns with data.inputs and data.target."
        )
    return content
