"""Encodes each piece into a folder of its own, and joins those into the store's arrays."""

import hashlib
import json
import math
import os
import shutil
import zlib
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from orchestrator.data.build.job import TEST, VALIDATION, BuildJob, with_rows
from orchestrator.data.build.joined import HASHES, RECEIPT, ROLES, JoinedPieces
from orchestrator.data.build.split import shared_rows
from orchestrator.data.cache.arrays import Ragged, map_array, row_hashes
from orchestrator.data.cache.cache import require_room
from orchestrator.data.columns.base import Oddities
from orchestrator.data.columns.preprocessor import Preprocessor
from orchestrator.data.dataset import array_files, stored_type
from orchestrator.data.fields import SPLITS, input_fields
from orchestrator.data.read.sources.fingerprint import digest_of
from orchestrator.data.read.tables.pieces import BadRow, CountedPiece
from orchestrator.files import unfinished_name
from orchestrator.terminal import count, note

# Each row's place in its split, and while the store is built its hash and its split.
_INDEX_BYTES = 8 + 8 + 1
_ESTIMATE_ROWS = 256


def write_store(job: BuildJob, preprocessor: Preprocessor, fingerprint: str) -> str:
    """Write the store's arrays, and return a hash of the validation rows' places."""
    # The pieces of a killed build are of no use once an image that the rows name has changed.
    pieces_folder = job.work / digest_of([preprocessor.digest, fingerprint])[:16]
    pieces_folder.mkdir(exist_ok=True)
    calls = [
        (piece, preprocessor, roles, pieces_folder / str(index))
        for index, (piece, roles) in enumerate(job.pieces_with(job.roles))
        if (roles <= TEST).any()
    ]
    joined = JoinedPieces(pieces_folder / "joined", preprocessor.fields)
    later = calls[joined.count :]
    missing = [call for call in later if not _is_whole(call[3])]
    if len(missing) < len(calls):
        note(f"Continuing to prepare: {len(calls) - len(missing):,} of {len(calls):,} pieces are done.")
    if missing:
        rows = sum(int((roles <= TEST).sum()) for _, _, roles, _ in missing)
        size = rows * _bytes_per_row(missing[0][0], preprocessor)
        require_room(job.folder, size, f"The store of {rows:,} rows")
    oddities = Oddities()
    for receipt in joined.receipts():
        oddities += _report_piece(job, receipt)
    for folder in job.run("Encoding", _encode, later):
        oddities += _report_piece(job, json.loads((folder / RECEIPT).read_bytes()))
        joined.append(folder)
    job.warnings.extend(oddities.sentences())

    roles = np.fromfile(joined.folder / ROLES, np.uint8)
    job.require_training_rows(roles)
    _report_shared_rows(job, map_array(joined.folder / HASHES, "uint64"), roles)
    for role, split in enumerate(SPLITS):
        with (job.folder / f"{split}.rows").open("wb") as file:
            file.write(np.flatnonzero(roles == role).astype(np.int64, copy=False).data)
            file.flush()
            os.fsync(file.fileno())
    joined.move_to(job.folder)
    return hashlib.sha256(np.packbits(roles == VALIDATION).data).hexdigest()


def _report_piece(job: BuildJob, receipt: dict[str, Any]) -> Oddities:
    job.reject([BadRow(**row) for row in receipt["rejected"]])
    return Oddities(**receipt["oddities"])


def _bytes_per_row(piece: CountedPiece, preprocessor: Preprocessor) -> float:
    """Estimate a row's size. It is exact but for lists, whose mean length is taken from the first rows."""
    size = float(_INDEX_BYTES)
    fields = preprocessor.fields
    arrays = {}
    if any(field.ragged for field in fields.values()):
        chunk = next(piece.chunks())
        first_rows = chunk.where(np.arange(len(chunk)) < _ESTIMATE_ROWS)
        arrays = preprocessor.encode_chunk(first_rows, with_target=True).arrays
    for name, field in fields.items():
        item = np.dtype(stored_type(field)).itemsize
        array = arrays.get(name)
        if isinstance(array, Ragged):
            size += 8 + item * len(array.values) / max(len(array), 1)
        else:
            size += item * math.prod(length or 0 for length in field.shape)
    return size


def _encode(piece: CountedPiece, preprocessor: Preprocessor, roles: np.ndarray, folder: Path) -> Path:
    if not _is_whole(folder):
        unfinished = unfinished_name(folder)
        unfinished.mkdir()
        _write_piece(piece, preprocessor, roles, unfinished)
        # A worker of a killed build may still finish this piece, with the same bytes.
        if not _is_whole(folder):
            shutil.rmtree(folder, ignore_errors=True)
            unfinished.replace(folder)
    return folder


def _write_piece(piece: CountedPiece, preprocessor: Preprocessor, roles: np.ndarray, folder: Path) -> None:
    rejected: list[BadRow] = []
    oddities = Oddities()
    sums: dict[str, int] = {}
    with ExitStack() as stack:
        files: dict[str, BinaryIO] = {}

        def append(name: str, array: np.ndarray) -> None:
            if name not in files:
                files[name] = stack.enter_context((folder / name).open("wb"))
            data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
            files[name].write(data)
            sums[name] = zlib.crc32(data, sums.get(name, 0))

        chunks = piece.chunks(preprocessor.stored_columns)
        for chunk, chunk_roles in with_rows(chunks, roles):
            used = chunk_roles <= TEST
            if not used.any():
                continue
            encoded = preprocessor.encode_chunk(chunk.where(used), with_target=True)
            rejected += encoded.rejected
            oddities += encoded.oddities
            for position, array in enumerate(encoded.arrays.values()):
                values, lengths = array_files(folder, position)
                if isinstance(array, Ragged):
                    append(values.name, array.values)
                    append(lengths.name, np.diff(array.offsets))
                else:
                    append(values.name, array)
            append(ROLES, chunk_roles[used][encoded.kept])
            append(HASHES, row_hashes(encoded.arrays[name] for name in input_fields(preprocessor.fields)))
    receipt = {"rejected": list(map(asdict, rejected)), "oddities": asdict(oddities), "sums": sums}
    (folder / RECEIPT).write_text(json.dumps(receipt) + "\n", encoding="utf-8")


def _is_whole(folder: Path) -> bool:
    """Whether a piece's checksums hold.

    Pieces are not flushed to the disk, so after a power cut only those tell.
    """
    try:
        sums = json.loads((folder / RECEIPT).read_bytes())["sums"]
        return all(zlib.crc32(map_array(folder / name, "uint8").data) == crc for name, crc in sums.items())
    except (FileNotFoundError, ValueError):
        return False


def _report_shared_rows(job: BuildJob, hashes: np.ndarray, roles: np.ndarray) -> None:
    for (earlier, later), shared in shared_rows(hashes, roles).items():
        rows = count(shared, f"{SPLITS[later]} row has", f"{SPLITS[later]} rows have")
        warning = f"{rows} the same inputs as a row in {SPLITS[earlier]}."
        if job.drew_validation and later == VALIDATION and not job.settings.group:
            warning += " data.group keeps related rows on one side."
        job.warnings.append(warning)
