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

from orchestrator.data.build.job import TEST, TRAIN, VALIDATION, Job, with_rows
from orchestrator.data.build.split import shared_rows
from orchestrator.data.columns.base import Oddities
from orchestrator.data.columns.preprocessor import Preprocessor
from orchestrator.data.dataset import array_files, stored_type
from orchestrator.data.fields import SPLITS, input_fields
from orchestrator.data.sources.fingerprint import digest_of
from orchestrator.data.store.arrays import Ragged, map_array, row_hashes
from orchestrator.data.store.cache import require_room
from orchestrator.data.tables.pieces import BadRow, CountedPiece
from orchestrator.errors import UserError
from orchestrator.files import unfinished_name
from orchestrator.terminal import count, note

_RECEIPT = "receipt.json"
# Each row's place in its split, and while the store is built its hash and its split.
_INDEX_BYTES = 8 + 8 + 1
_ESTIMATE_ROWS = 256


def write_store(job: Job, preprocessor: Preprocessor, fingerprint: str) -> str:
    """Returns a hash of the validation rows' places."""
    # The pieces of a killed build are of no use once an image that the rows name has changed.
    pieces_folder = job.work / digest_of([preprocessor.digest, fingerprint])[:16]
    pieces_folder.mkdir(exist_ok=True)
    calls = [
        (piece, preprocessor, roles, pieces_folder / str(index))
        for index, (piece, roles) in enumerate(job.pieces_with_roles())
        if (roles <= TEST).any()
    ]
    missing = [call for call in calls if not _is_whole(call[3])]
    if len(missing) < len(calls):
        note(f"Continuing to prepare: {len(calls) - len(missing):,} of {len(calls):,} pieces are done.")
    if missing:
        rows = sum(int((roles <= TEST).sum()) for _, _, roles, _ in missing)
        size = rows * _bytes_per_row(missing[0][0], preprocessor)
        require_room(job.folder, size, f"The store of {rows:,} rows")
    oddities = Oddities()
    for receipt in job.run("Encoding", _encode, calls):
        job.reject([BadRow(**row) for row in receipt["rejected"]])
        oddities += Oddities(**receipt["oddities"])
    job.warnings.extend(oddities.sentences())

    folders = [call[3] for call in calls]
    roles = np.concatenate([np.fromfile(folder / "roles", np.uint8) for folder in folders])
    if not (roles == TRAIN).any():
        raise UserError(f"No row is left to train on. {job.first_bad_row}")
    _report_shared_rows(job, folders, roles)
    for role, split in enumerate(SPLITS):
        with (job.folder / f"{split}.rows").open("wb") as file:
            file.write(np.flatnonzero(roles == role).astype(np.int64, copy=False).data)
            _sync(file)
    _join(folders, job.folder, preprocessor)
    return hashlib.sha256(np.packbits(roles == VALIDATION).data).hexdigest()


def _bytes_per_row(piece: CountedPiece, preprocessor: Preprocessor) -> float:
    """Exact but for lists, whose mean length is taken from the first rows."""
    size = float(_INDEX_BYTES)
    fields = preprocessor.fields
    arrays = {}
    if any(field.ragged for field in fields.values()):
        chunk = next(iter(piece.chunks()))
        first_rows = chunk.where(np.arange(len(chunk)) < _ESTIMATE_ROWS)
        arrays = preprocessor.encode_chunk(first_rows, with_target=True).arrays
    for name, field in fields.items():
        item = np.dtype(stored_type(field)).itemsize
        if isinstance(array := arrays.get(name), Ragged):
            size += 8 + item * len(array.values) / max(len(array), 1)
        else:
            size += item * math.prod(length or 0 for length in field.shape)
    return size


def _encode(
    piece: CountedPiece, preprocessor: Preprocessor, roles: np.ndarray, folder: Path
) -> dict[str, Any]:
    if not _is_whole(folder):
        unfinished = unfinished_name(folder)
        unfinished.mkdir()
        _write_piece(piece, preprocessor, roles, unfinished)
        # A worker of a killed build may still finish this piece, with the same bytes.
        if not _is_whole(folder):
            shutil.rmtree(folder, ignore_errors=True)
            unfinished.replace(folder)
    return json.loads((folder / _RECEIPT).read_bytes())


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
                append(values.name, array.values if isinstance(array, Ragged) else array)
                if isinstance(array, Ragged):
                    append(lengths.name, np.diff(array.offsets))
            append("roles", chunk_roles[used][encoded.kept])
            append("hashes", row_hashes(encoded.arrays[name] for name in input_fields(preprocessor.fields)))
    receipt = {"rejected": list(map(asdict, rejected)), "oddities": asdict(oddities), "sums": sums}
    (folder / _RECEIPT).write_text(json.dumps(receipt), encoding="utf-8")


def _is_whole(folder: Path) -> bool:
    """Pieces are not flushed to the disk, so after a power cut only their checksums tell."""
    try:
        sums = json.loads((folder / _RECEIPT).read_bytes())["sums"]
        return all(zlib.crc32(map_array(folder / name, "uint8").data) == crc for name, crc in sums.items())
    except (FileNotFoundError, ValueError):
        return False


def _report_shared_rows(job: Job, folders: list[Path], roles: np.ndarray) -> None:
    hashes = np.concatenate([np.fromfile(folder / "hashes", np.uint64) for folder in folders])
    for (earlier, later), shared in shared_rows(hashes, roles).items():
        avoidable = job.drew_validation and later == VALIDATION and not job.settings.group
        advice = " data.group keeps related rows on one side." * avoidable
        rows = count(shared, f"{SPLITS[later]} row has", f"{SPLITS[later]} rows have")
        job.warnings.append(f"{rows} the same inputs as a row in {SPLITS[earlier]}.{advice}")


def _join(pieces: list[Path], store: Path, preprocessor: Preprocessor) -> None:
    """Each piece goes once it is copied, so that the disk never holds the store twice."""
    fields = list(preprocessor.fields.values())
    with ExitStack() as stack:
        paths = [array_files(store, position) for position in range(len(fields))]
        values = [stack.enter_context(path.open("wb")) for path, _ in paths]
        offsets = {
            at: stack.enter_context(paths[at][1].open("wb"))
            for at, field in enumerate(fields)
            if field.ragged
        }
        ends = dict.fromkeys(offsets, 0)
        for file in offsets.values():
            file.write(bytes(8))
        for piece in pieces:
            for position, file in enumerate(values):
                piece_values, piece_lengths = array_files(piece, position)
                with piece_values.open("rb") as source:
                    shutil.copyfileobj(source, file, 1 << 20)
                if position in offsets:
                    lengths = np.fromfile(piece_lengths, np.int64)
                    offsets[position].write((ends[position] + lengths.cumsum()).data)
                    ends[position] += int(lengths.sum())
            shutil.rmtree(piece, ignore_errors=True)
        for file in (*values, *offsets.values()):
            _sync(file)


def _sync(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())
