"""Text files whose lines belong together, such as `train.ko` and `train.en`. Their names are the columns."""

import itertools
import re
from collections.abc import Iterable, Iterator

import pyarrow as pa

from orchestrator.data.read.sources.files import File
from orchestrator.data.read.sources.layouts.listing import Listing, Parts, has_header, place_of
from orchestrator.data.read.tables.names import folded
from orchestrator.data.read.tables.pieces import BadRow, Chunk, Origin, ParsedPiece, Piece, batched
from orchestrator.errors import UserError

_TABLE_SUFFIXES = {".csv", ".tsv", ".json", ".jsonl", ".xlsx", ".parquet", ".arrow", ".npy", ".npz", ".arff"}


def recognises(listing: Listing) -> bool:
    """Raises `UserError` for such files if the settings name other columns than theirs."""
    wanted = listing.options.wanted
    if (
        listing.options.columns
        or not wanted
        or any(_TABLE_SUFFIXES & set(file.path.suffixes) for file in listing.files)
    ):
        return False
    groups = _groups(listing)
    if len(wanted) > bool(listing.role) and any(len(group) == len(set(wanted)) for group in groups):
        return not all(has_header(listing.opened(file), [name]) for name, file in groups[0].items())
    suffixes = sorted({file.path.suffix[1:] for file in listing.files})
    are_languages = all(
        re.fullmatch(r"[a-z]{2}([-_][A-Za-z]{2})?|src|tgt|trg", suffix) for suffix in suffixes
    )
    if not are_languages or len(suffixes) < 2 or {"gz", "xz"} & set(suffixes):
        return False
    if not has_header(listing.opened(listing.files[0]), wanted[:1]):
        raise UserError(
            f"{listing.files[0].name} is a side of parallel text, whose columns are {', '.join(suffixes)}.\n"
            f"Name them, as in 'data.inputs=[{suffixes[0]}]' data.target={suffixes[1]}."
        )
    return False


def read(listing: Listing) -> Parts:
    groups = _groups(listing)
    used = {file for group in groups for file in group.values()}
    listing.leave_out([file for file in listing.files if file not in used], "named for no column in use")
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
    """Files by their column, where their paths differ only in its name."""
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
    origin = Origin(place_of(list(files.values())), "line")
    for batch in batched(_rows(files, listing), lambda row: sum(map(len, row[1]))):
        good = [(number, lines) for number, lines in batch if _is_text(lines)]
        reason = "it holds bytes that the file's encoding does not allow"
        rejected = [BadRow(origin.place(number), reason) for number, lines in batch if not _is_text(lines)]
        columns = {
            name: pa.array([lines[at] for _, lines in good], pa.string()) for at, name in enumerate(files)
        }
        positions = pa.array([number for number, _ in good], pa.int64())
        yield ParsedPiece(Chunk(pa.table(columns), origin, positions, rejected))


def _rows(files: dict[str, File], listing: Listing) -> Iterator[tuple[int, tuple[bytes, ...]]]:
    """Each line's number, and its text in each file. Lines that are blank in all files are no rows."""
    sides = [
        (line for block in listing.opened(file).blocks() for line in block.split(b"\n")[:-1])
        for file in files.values()
    ]
    for number, lines in enumerate(itertools.zip_longest(*sides), 1):
        is_record = listing.keeps_empty_rows and None not in lines and any(lines)
        if not is_record and not any(line and line.strip() for line in lines):
            continue
        if None in lines:
            short = list(files.values())[lines.index(None)]
            raise UserError(
                f"{short.name} ends after {number - 1:,} lines, and the other side goes on.\n"
                "Parallel files need the same number of lines. Look for one that is missing or broken in two."
            )
        yield number, lines


def _is_text(lines: Iterable[bytes]) -> bool:
    try:
        b"\n".join(lines).decode()
    except UnicodeError:
        return False
    return True
