"""Files that are each a table. This layout takes whatever no other does."""

import re
from collections.abc import Sequence
from dataclasses import replace

from orchestrator.data.read.formats.data_file import DataFile
from orchestrator.data.read.formats.idx import idx_labels_path
from orchestrator.data.read.formats.registry import read_file
from orchestrator.data.read.sources.layouts.listing import Listing, Parts
from orchestrator.data.read.tables.conversations import as_pairs


def recognises(listing: Listing) -> bool:
    return True


def read(listing: Listing) -> Parts:
    listing.leave_out(listing.images, "images among tables")
    files = listing.others
    paired = {idx_labels_path(file.path) for file in files if re.search("images.*idx", file.path.name)}
    tables = [listing.opened(file) for file in files if file.path not in paired]
    return read_tables(listing, "tables" if len(tables) > 1 else "one file", tables)


def read_tables(listing: Listing, layout: str, tables: Sequence[DataFile]) -> Parts:
    """Read some of the listing's files, by the splits that their names give."""
    by_path = {table.path: table for table in tables}
    splits = listing.by_split([file for file in listing.others if file.path in by_path])
    listing.understood(layout, splits)
    for split, members in splits.items():
        for file in members:
            # A copy, so that the start of each file is not kept in memory.
            parts = list(read_file(replace(by_path[file.path])))
            # A file that holds several splits gives only its own to data.validation_path or data.test_path.
            if listing.role != "train":
                own = [part for part in parts if part[0] == listing.role] or parts
                parts = [(split, pieces) for _, pieces in own]
            for inner, pieces in parts:
                yield inner or split, as_pairs(iter(pieces), listing.options, listing.findings)
