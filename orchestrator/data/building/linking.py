"""Finds the image files that the rows in use name, beyond the source's own files."""

import os
from collections.abc import Sequence

import numpy as np

from orchestrator.data import splits
from orchestrator.data.building.job import Job, with_rows
from orchestrator.data.columns.base import Column
from orchestrator.data.columns.images import ImageColumn, local_path, paths_in
from orchestrator.data.linked_images import LinkedImages
from orchestrator.data.locate import File
from orchestrator.data.pieces import CountedPiece


def link(job: Job, inputs: Sequence[Column], fingerprinted: Sequence[File]) -> LinkedImages | None:
    names = [column.name for column in inputs if isinstance(column, ImageColumn)]
    if not names:
        return None
    calls = [(piece, names, roles <= splits.TEST) for piece, roles in job.pieces_with_roles()]
    # The fingerprint already covers an image folder, and an archive that was unpacked here.
    covered, unpacked = {str(file.path) for file in fingerprinted}, f"{job.work}{os.sep}"
    paths = {
        path: None
        for part in job.run("Listing the images", _paths, calls)
        for path in part
        if (local := local_path(path)) not in covered and not local.startswith(unpacked)
    }
    return LinkedImages.of(list(paths), job.folder.parent) if paths else None


def _paths(piece: CountedPiece, names: Sequence[str], used: np.ndarray) -> list[str]:
    paths = []
    for chunk, rows in with_rows(piece.chunks(names), used):
        for name in names:
            paths += paths_in(chunk.where(rows).column(name))
    return paths
