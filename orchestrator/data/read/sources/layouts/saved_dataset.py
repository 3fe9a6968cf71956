"""The folder that Hugging Face's `save_to_disk` writes: Arrow files, which each `state.json` lists."""

import json

from orchestrator.data.read.sources.layouts.listing import Listing, Parts
from orchestrator.data.read.sources.layouts.tables import read_tables
from orchestrator.data.read.tables.typed import class_names_in
from orchestrator.errors import UserError

_STATE = "state.json"
_INFO = "dataset_info.json"


def recognises(listing: Listing) -> bool:
    folders = {file.path.parent for file in listing.files if file.path.name == _STATE}
    if not folders:
        return False
    return any(file.path.suffix == ".arrow" and file.path.parent in folders for file in listing.files)


def read(listing: Listing) -> Parts:
    present = {file.path: file for file in listing.files}
    tables = []
    for state in listing.files:
        if state.path.name != _STATE:
            continue
        info = state.path.with_name(_INFO)
        class_names = class_names_in(info.read_bytes() if info in present else None)
        try:
            listed = json.loads(state.path.read_bytes())["_data_files"]
            shards = [present[state.path.with_name(shard["filename"])] for shard in listed]
        except (ValueError, KeyError, TypeError, RecursionError):
            raise UserError(
                f"{state.name} is damaged, or lists a file that is not there.\n"
                "Copy or save the data set again."
            ) from None
        tables += [listing.opened(shard, class_names=class_names) for shard in shards]
    used = {table.path for table in tables}
    # Among them are the cache files of `map`, which hold the same rows again.
    unlisted = [
        file
        for file in listing.files
        if file.path not in used and file.path.name not in (_STATE, _INFO, "dataset_dict.json")
    ]
    listing.leave_out(unlisted, f"no {_STATE} lists them")
    return read_tables(listing, "a Hugging Face data set", tables)
