"""The formats of tables. Each is a module with `recognises(file)` and `read(file)`."""

from collections.abc import Iterator

from orchestrator.data.read.formats import (
    arff,
    arrow,
    cifar,
    conll,
    delimited,
    excel,
    idx,
    json_document,
    json_lines,
    libsvm,
    npz,
    parquet,
)
from orchestrator.data.read.formats.data_file import DataFile, Part, is_image
from orchestrator.errors import UserError

# The first that recognises a file reads it. Binary formats come first, as the others decode the file.
BINARY_FORMATS = (parquet, arrow, excel, npz, idx, cifar)
TEXT_FORMATS = (json_lines, json_document, conll, arff, libsvm, delimited)


def is_archive(file: DataFile) -> bool:
    """Return whether the file is to be unpacked. Workbooks and .npz files are zip files too, and are not."""
    is_packed = file.start.startswith(b"PK\x03\x04") or file.start[257:262] == b"ustar"
    return is_packed and not any(known.recognises(file) for known in BINARY_FORMATS)


def read_file(file: DataFile) -> Iterator[Part]:
    """Return the file's pieces by split. Raise `UserError` if it is no table."""
    if is_archive(file) or is_image(file.start):
        kind = "archive" if is_archive(file) else "image"
        raise UserError(
            f"{file.name} is an {kind} among tables.\n"
            "Point data.path at the files to read, as in 'data/*.csv'."
        )
    for known in (*BINARY_FORMATS, *TEXT_FORMATS):
        if known.recognises(file):
            return known.read(file)
    raise UserError(f"{file.name} is a web page or XML, not a table.\nPoint data.path at the data itself.")
