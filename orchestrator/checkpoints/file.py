"""One checkpoint: a NumPy `.npz` with no pickles, whose zip comment is the SHA-256 of all before it."""

import hashlib
import json
import os
import zipfile
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from orchestrator.files import refuse_newer_format, sync_folder, whole_file

FORMAT = 2  # format 1 had no arrays in `progress`
KINDS = ("model", "optimizer", "other")
_DIGEST_LENGTH = 64
_HEADER, _ARRAY = "checkpoint.json", "$array"


class DamagedCheckpoint(Exception):
    """The file is missing, cut short or altered."""


@dataclass(frozen=True)
class Checkpoint:
    """`arrays` holds variables by position, for each of `model/<name>`, `optimizer/<name>` and `other`.

    `names` has Keras's names for them, which serve messages only.
    """

    step: int
    arrays: dict[str, list[np.ndarray]]
    names: dict[str, list[str]]
    progress: dict[str, Any]


def write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    dtypes = {owner: [array.dtype.name for array in arrays] for owner, arrays in checkpoint.arrays.items()}
    header = {
        "format": FORMAT,
        "step": checkpoint.step,
        "names": checkpoint.names,
        "dtypes": dtypes,
        "progress": checkpoint.progress,
    }
    in_progress: list[np.ndarray] = []

    def reference(array: np.ndarray) -> dict[str, Any]:
        in_progress.append(np.asarray(array))
        return {_ARRAY: [len(in_progress) - 1, str(array.dtype)]}

    text = json.dumps(header, default=reference)
    with whole_file(path) as unfinished, unfinished.open("w+b") as file:
        with zipfile.ZipFile(file, "w") as archive:
            archive.comment = b"0" * _DIGEST_LENGTH
            archive.writestr(_HEADER, text)
            for owner, arrays in (checkpoint.arrays | {"progress": in_progress}).items():
                for position, array in enumerate(arrays):
                    with archive.open(f"{owner}/{position}.npy", "w", force_zip64=True) as member:
                        np.lib.format.write_array(member, array, allow_pickle=False)
        digest = _digest(file)
        file.write(digest)
        file.flush()
        os.fsync(file.fileno())
    sync_folder(path.parent)


def read_checkpoint(path: Path, kinds: Collection[str] = KINDS) -> Checkpoint:
    """Check the whole file, then read the arrays of these kinds of object."""
    try:
        file = path.open("rb")
    except FileNotFoundError:
        raise DamagedCheckpoint(f"{path.name} is missing") from None
    with file:
        if _digest(file) != file.read():
            raise DamagedCheckpoint(f"{path.name} does not match its checksum")
        with zipfile.ZipFile(file) as archive:

            def array(owner: str, position: int, dtype: str) -> np.ndarray:
                with archive.open(f"{owner}/{position}.npy") as member:
                    # The .npy format has no name for bfloat16, and keeps it as plain bytes.
                    return np.lib.format.read_array(member, allow_pickle=False).view(dtype)

            header = json.loads(
                archive.read(_HEADER),
                object_hook=lambda part: array("progress", *part[_ARRAY]) if _ARRAY in part else part,
            )
            refuse_newer_format(path, header["format"], FORMAT)
            arrays = {
                owner: [array(owner, position, dtype) for position, dtype in enumerate(dtypes)]
                for owner, dtypes in header["dtypes"].items()
                if owner.partition("/")[0] in kinds
            }
    return Checkpoint(header["step"], arrays, header["names"], header["progress"])


def _digest(file: IO[bytes]) -> bytes:
    """Hash all but the comment, and leave the position at the comment."""
    remaining = file.seek(0, os.SEEK_END) - _DIGEST_LENGTH
    file.seek(0)
    digest = hashlib.sha256()
    while remaining > 0 and (chunk := file.read(min(remaining, 1 << 22))):
        digest.update(chunk)
        remaining -= len(chunk)
    return digest.hexdigest().encode()
