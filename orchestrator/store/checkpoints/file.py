"""One checkpoint: a NumPy `.npz` with no pickles, whose zip comment is the SHA-256 of all before it.

Its frozen weights may be in another such file beside it, which a run's checkpoints share.
"""

import contextlib
import functools
import hashlib
import itertools
import json
import os
import re
import zipfile
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from orchestrator.files import link_or_copy, sync_folder, whole_file
from orchestrator.store import migrations

FROZEN_FILES = "frozen-*.npz"
KINDS = ("model", "optimizer", "other")
_DIGEST_LENGTH = 64
_HEADER = "checkpoint.json"
_ARRAY = "$array"

Place = tuple[str, int]  # an array's owner, and its position there


class DamagedCheckpoint(Exception):
    """The file is missing, cut short or altered."""


@dataclass(frozen=True, eq=False)
class Frozen:
    """The arrays of a checkpoint that training does not change."""

    arrays: dict[Place, np.ndarray]

    @functools.cached_property
    def file_name(self) -> str:
        """Return a name that follows from the content, so that a resumed run finds its earlier file."""
        digest = hashlib.sha256()
        for place, array in self.arrays.items():
            digest.update(repr((place, array.shape, array.dtype.name)).encode())
            digest.update(np.ascontiguousarray(array).data)
        return FROZEN_FILES.replace("*", digest.hexdigest()[:24])


@dataclass(frozen=True)
class Checkpoint:
    """`arrays` holds variables by position, for each of `model/<name>`, `optimizer/<name>` and `other`.

    `names` has Keras's names for them, which serve messages only. `frozen` is set only by a running
    training, and `arrays` is always whole.
    """

    step: int
    arrays: dict[str, list[np.ndarray]]
    names: dict[str, list[str]]
    progress: dict[str, Any]
    frozen: Frozen | None = None


def write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    """Write all but its `frozen` arrays, which `write_frozen` must have put in the same folder."""
    dtypes = {owner: [array.dtype.name for array in arrays] for owner, arrays in checkpoint.arrays.items()}
    header = {
        "format": migrations.CHECKPOINT.version,
        "step": checkpoint.step,
        "names": checkpoint.names,
        "dtypes": dtypes,
        "progress": checkpoint.progress,
        "frozen": None,
    }
    frozen = checkpoint.frozen
    if frozen:
        header["frozen"] = {"file": frozen.file_name, "places": list(frozen.arrays)}
    in_progress: list[np.ndarray] = []

    def reference(array: np.ndarray) -> dict[str, Any]:
        in_progress.append(np.asarray(array))
        return {_ARRAY: [len(in_progress) - 1, str(array.dtype)]}

    text = json.dumps(header, default=reference)
    arrays = {}
    for owner, own in (checkpoint.arrays | {"progress": in_progress}).items():
        for position, array in enumerate(own):
            if not (frozen and (owner, position) in frozen.arrays):
                arrays[owner, position] = array
    _write(path, text, arrays)


def write_frozen(folder: Path, frozen: Frozen) -> None:
    """Write the frozen weights, unless the folder has that file already, undamaged."""
    path = folder / frozen.file_name
    try:
        with _checked(path):
            pass
    except DamagedCheckpoint:
        _write(path, json.dumps({"format": migrations.CHECKPOINT.version}), frozen.arrays)


def read_checkpoint(
    path: Path, kinds: Collection[str] = KINDS, beside: Callable[[str], Path] | None = None
) -> Checkpoint:
    """Check the whole file, then read the arrays of these kinds of object.

    `beside` gives a local path for another file of its folder, or raises FileNotFoundError.
    """
    with _opened(path, kinds, beside) as (header, stored):
        arrays = {owner: list(own) for owner, own in stored.items()}
    return Checkpoint(header["step"], arrays, header["names"], header["progress"])


def each_array(path: Path, kinds: Collection[str]) -> Iterator[tuple[Place, np.ndarray]]:
    """Check the whole file, then read one array at a time, so that they need not all be in memory."""
    with _opened(path, kinds) as (_, stored):
        for owner, own in stored.items():
            for position, array in enumerate(own):
                yield (owner, position), array


def frozen_file_of(path: Path) -> str | None:
    """Return the name of the file with this checkpoint's frozen weights, or None if that cannot be read."""
    with (
        contextlib.suppress(OSError, ValueError, KeyError, zipfile.BadZipFile),
        zipfile.ZipFile(path) as file,
    ):
        return _frozen_name(json.loads(file.read(_HEADER)))
    return None


def link_checkpoint(source: Path, path: Path) -> None:
    """Put a checkpoint in another folder, with the file of its frozen weights."""
    if name := frozen_file_of(source):
        link_or_copy(source.with_name(name), path.with_name(name))
    link_or_copy(source, path)


def _frozen_name(header: dict[str, Any]) -> str | None:
    if not header.get("frozen"):
        return None
    name: str = header["frozen"]["file"]
    if not re.fullmatch(r"frozen-[0-9a-f]+\.npz", name):
        raise DamagedCheckpoint(f"of step {header['step']} names {name}, which is no file of frozen weights")
    return name


def _write(path: Path, header: str, arrays: dict[Place, np.ndarray]) -> None:
    with whole_file(path) as unfinished, unfinished.open("w+b") as file:
        with zipfile.ZipFile(file, "w") as archive:
            archive.comment = b"0" * _DIGEST_LENGTH
            archive.writestr(_HEADER, header)
            for (owner, position), array in arrays.items():
                with archive.open(f"{owner}/{position}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array, allow_pickle=False)
        digest = _digest(file)
        file.write(digest)
        file.flush()
        os.fsync(file.fileno())
    sync_folder(path.parent)


@contextlib.contextmanager
def _opened(
    path: Path, kinds: Collection[str], beside: Callable[[str], Path] | None = None
) -> Iterator[tuple[dict[str, Any], dict[str, Iterator[np.ndarray]]]]:
    """Yield the header, and each owner's arrays, which are read as they are taken."""
    with contextlib.ExitStack() as stack:
        archive = stack.enter_context(_checked(path))
        elsewhere: dict[Place, zipfile.ZipFile] = {}

        def array(owner: str, position: int, dtype: str) -> np.ndarray:
            with elsewhere.get((owner, position), archive).open(f"{owner}/{position}.npy") as member:
                # The .npy format has no name for bfloat16, and keeps it as plain bytes.
                return np.lib.format.read_array(member, allow_pickle=False).view(dtype)

        header = json.loads(
            archive.read(_HEADER),
            object_hook=lambda part: array("progress", *part[_ARRAY]) if _ARRAY in part else part,
        )
        header = migrations.CHECKPOINT.upgrade(header, path)
        if name := _frozen_name(header):
            try:
                shared = stack.enter_context(_checked((beside or path.with_name)(name)))
            except FileNotFoundError:
                raise DamagedCheckpoint(f"{name} is missing") from None
            elsewhere = dict.fromkeys(map(tuple, header["frozen"]["places"]), shared)
        stored: dict[str, Iterator[np.ndarray]] = {
            owner: map(functools.partial(array, owner), itertools.count(), dtypes)
            for owner, dtypes in header["dtypes"].items()
            if owner.partition("/")[0] in kinds
        }
        yield header, stored


@contextlib.contextmanager
def _checked(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        file = path.open("rb")
    except FileNotFoundError:
        raise DamagedCheckpoint(f"{path.name} is missing") from None
    with file:
        if _digest(file) != file.read():
            raise DamagedCheckpoint(f"{path.name} does not match its checksum")
        with zipfile.ZipFile(file) as archive:
            yield archive


def _digest(file: IO[bytes]) -> bytes:
    """Hash all but the comment, and leave the position at the comment."""
    remaining = file.seek(0, os.SEEK_END) - _DIGEST_LENGTH
    file.seek(0)
    digest = hashlib.sha256()
    while remaining > 0 and (chunk := file.read(min(remaining, 1 << 22))):
        digest.update(chunk)
        remaining -= len(chunk)
    return digest.hexdigest().encode()
