"""IDX files, as MNIST and Fashion-MNIST are published."""

import math
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from orchestrator.data.read.formats.data_file import DataFile, Part, open_plain
from orchestrator.data.read.tables.arrays import examples_table
from orchestrator.errors import UserError

_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}


def recognises(file: DataFile) -> bool:
    return _is_idx(file.start)


def read(file: DataFile) -> Iterator[Part]:
    """Yield the images, with the labels of their sibling file where there is one."""
    images = _read_idx(file.path, file.name)
    sibling = idx_labels_path(file.path)
    labels = None
    if sibling != file.path and sibling.exists():
        labels = _read_idx(sibling, sibling.name)
    yield file.part(examples_table(images, labels, file.name))


def idx_labels_path(images: Path) -> Path:
    return images.with_name(re.sub(r"idx\d", "idx1", images.name.replace("images", "labels")))


def _is_idx(start: bytes) -> bool:
    return len(start) >= 8 and start[:2] == b"\0\0" and start[2] in _IDX_TYPES and 1 <= start[3] <= 4


def _read_idx(path: Path, file: str) -> np.ndarray:
    with open_plain(path, file) as stream:
        content = stream.read()
    if _is_idx(content):
        dtype = np.dtype(_IDX_TYPES[content[2]])
        start = 4 + 4 * content[3]
        shape = [int.from_bytes(content[at : at + 4]) for at in range(4, start, 4)]
        if len(content) - start == math.prod(shape) * dtype.itemsize:
            return np.frombuffer(content, dtype, offset=start).reshape(shape)
    raise UserError(
        f"{file} is a damaged IDX file: its size does not fit its header.\nCopy or download it again."
    )
