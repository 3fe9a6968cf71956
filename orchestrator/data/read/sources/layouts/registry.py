"""The layouts. Each is a module with `recognises(listing)` and `read(listing)`."""

import re
from dataclasses import replace

from orchestrator.data.read.formats import archive
from orchestrator.data.read.formats.registry import is_archive
from orchestrator.data.read.sources.files import NO_DATA, File, list_files
from orchestrator.data.read.sources.layouts import (
    array_pairs,
    image_folders,
    image_masks,
    image_table,
    parallel_text,
    saved_dataset,
    tables,
    text_folders,
)
from orchestrator.data.read.sources.layouts.listing import Listing, Parts

# The first that recognises the files reads them.
LAYOUTS = (
    saved_dataset,
    image_masks,
    image_table,
    image_folders,
    array_pairs,
    parallel_text,
    text_folders,
    tables,
)

_DESCRIPTION = re.compile(
    r"(?i)(.*[_ .-])?(read_?me|licen[cs]e|copying|citation|codebook|descriptions?|(data[_ -]?)?dictionary"
    r"|\w*(설명서?|안내서?|정의서|라이[선센]스))([_ .-].*)?\.(txt|rst|html?|docx?|hwpx?|rtf|cff)"
    r"|(.*[_ .-])?((sample|example|gender)[_ -]?submission|submission|\w*제출[_ ]?(양식|예시|샘플|파일)?)"
    r"([_ -]?(sample|example|format|v?\d))?\.\w+(\.\w+)?"
    r"|(data[_ -]?(dictionary|description)|codebook|\w*(컬럼|변수|데이터)[_ ]?(설명서?|정의서|명세서?))\.\w+"
    r"|.*\.(names|info|docx?|hwpx?|rtf|html?|ya?ml|bib|cff|lock)|index|copying|notice"
    r"|(dataset[_-](infos?|metadata)|datapackage|croissant)\.json"
)


def read_files(listing: Listing) -> Parts:
    """Return the files' pieces by split. Raise `UserError` if they fit no layout."""
    if len(listing.files) == 1 and is_archive(packed := listing.opened(listing.files[0])):
        folder = listing.scratch / f"unpacked-{listing.role}"
        archive.unpack(packed, folder)
        strays: list[File] = []
        members = list_files(str(folder), packed.name, strays)
        listing.leave_out(_named_within(packed.name, strays), NO_DATA)
        listing = replace(listing, files=_named_within(packed.name, members))
    if not saved_dataset.recognises(listing):
        listing = _without_descriptions(listing)
    return next(layout for layout in LAYOUTS if layout.recognises(listing)).read(listing)


def _named_within(archive_name: str, members: list[File]) -> list[File]:
    return [replace(file, name="/".join([archive_name, *file.parts])) for file in members]


def _without_descriptions(listing: Listing) -> Listing:
    descriptions = [
        file
        for file in listing.others
        if len(file.path.name) < 100 and _DESCRIPTION.fullmatch(file.path.name)
    ]
    total = len(listing.files)
    # Most files of a data set are data, whatever they are called.
    if len(descriptions) in (0, total) or len(descriptions) > max(10, total / 2):
        return listing
    listing.leave_out(descriptions, NO_DATA)
    listing.decided("descriptions", descriptions)
    described = set(descriptions)
    return replace(listing, files=[file for file in listing.files if file not in described])
