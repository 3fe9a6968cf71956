"""Text files whose lines belong together, such as `train.ko` and `train.en`. Their names are the columns."""

import itertools
import re
from collections.abc import Iterator

import pyarrow as pa

from orchestrator.data.read.formats.encodings import BROKEN_BYTES
from orchestrator.data.read.sources.files import File
from orchestrator.data.read.sources.layouts.listing import Listing, Parts, has_header, place_of
from orchestrator.data.read.tables.names import folded
from orchestrator.data.read.tables.pieces import BadRow, Chunk, Origin, ParsedPiece, Piece, batched
from orchestrator.errors import UserError

_TABLE_SUFFIXES = {".csv", ".tsv", ".json", ".jsonl", ".xlsx", ".parquet", ".arrow", ".npy", ".npz", ".arff"}
_LANGUAGE = re.compile(r"(?!(gz|xz)$)[a-z]{2}([-_][A-Za-z]{2})?|src|tgt|trg")


def recognises(listing: Listing) -> bool:
    """Recognise parallel text. Raise `UserError` for such files if the settings name other columns."""
    wanted = listing.options.wanted
    if listing.options.columns or not wanted:
        return False
    if any(_TABLE_SUFFIXES & set(file.path.suffixes) for file in listing.files):
        return False
    groups = _groups(listing)
    # Training needs two sides, and prediction may have one.
    has_enough_sides = len(wanted) > 1 or not listing.role
    if has_enough_sides and len(set(wanted)) in map(len, groups):
        return not all(has_header(listing.opened(file), [name]) for name, file in groups[0].items())
    suffixes = sorted({file.path.suffix[1:] for file in listing.files})
    are_languages = len(suffixes) > 1 and all(map(_LANGUAGE.fullmatch, suffixes))
    if are_languages and not has_header(listing.opened(listing.files[0]), wanted[:1]):
        raise UserError(
            f"{listing.files[0].name} is a side of parallel text, whose columns are {', '.join(suffixes)}.\n"
            f"Name them, as in 'data.inputs=[{suffixes[0]}]' data.target={suffixes[1]}."
        )
    return False


def read(listing: Listing) -> Parts:
    groups = _groups(listing)
    used = (file for group in groups for file in group.values())
    listing.leave_out_all_but(used, "named for no column in use")
    by_first = {next(iter(group.values())): group for group in groups}
    splits = listing.by_split(list(by_first))
    files = {
        split: [file for first in firsts for file in by_first[first].values()]
        for split, firsts in splits.items()
    }
    listing.understood("parallel text", files)
    for column in sorted({name for group in groups for name in group}):
        listing.decided(column, [group.get(column) for group in groups])
    for split, firsts in splits.items():
        for first in firsts:
            yield split, _pieces(by_first[first], listing)


def _groups(listing: Listing) -> list[dict[str, File]]:
    """Group the files whose paths differ only in a column's name, each by its column."""
    wanted = {folded(name): name for name in listing.options.wanted}
    groups: dict[tuple[str, ...], dict[str, File]] = {}
    for file in listing.others:
        words = re.findall(r"[^\W_]+", "/".join(file.parts or file.path.parts[-2:]).casefold())
        # The last such word, as in europarl.de-en.en
        if places := [at for at, word in enumerate(words) if word in wanted]:
            column = wanted[words.pop(places[-1])]
            group = groups.setdefault(tuple(words), {})
            if group.setdefault(column, file) != file:
                raise UserError(
                    f"{group[column].name} and {file.name} are both named for {column}.\nMove one away."
                )
    return list(groups.values())


def _pieces(files: dict[str, File], listing: Listing) -> Iterator[Piece]:
    sides = list(files.values())
    origin = Origin(place_of(sides), "line")
    for batch in batched(_rows(sides, listing), lambda row: sum(map(len, row[1]))):
        good = {}
        rejected = []
        for number, lines in batch:
            try:
                b"\n".join(lines).decode()
                good[number] = lines
            except UnicodeError:
                rejected.append(BadRow(origin.place(number), BROKEN_BYTES))
        columns = {}
        for side, name in enumerate(files):
            columns[name] = pa.array([lines[side] for lines in good.values()], pa.string())
        yield ParsedPiece(Chunk(pa.table(columns), origin, pa.array(list(good), pa.int64()), rejected))


def _rows(files: list[File], listing: Listing) -> Iterator[tuple[int, tuple[bytes, ...]]]:
    """Yield each line's number, and its text in each file. Lines that are blank in all files are no rows."""
    sides = [
        (line for block in listing.opened(file).blocks() for line in block.split(b"\n")[:-1])
        for file in files
    ]
    for number, lines in enumerate(itertools.zip_longest(*sides), 1):
        is_record = listing.keeps_empty_rows and None not in lines and any(lines)
        if not is_record and not any(line and line.strip() for line in lines):
            continue
        if None in lines:
            short = files[lines.index(None)]
            raise UserError(
                f"{short.name} ends after {number - 1:,} lines, and the other side goes on.\n"
                "Parallel files need the same number of lines. Look for one that is missing or broken in two."
            )
        yield number, lines
