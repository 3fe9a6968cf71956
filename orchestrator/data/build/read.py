"""The first passes: parse what cannot be read in place, and run the user's preparation step."""

import itertools
import json
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from orchestrator.data.build.job import BuildJob
from orchestrator.data.build.plan import column_names, survey
from orchestrator.data.cache.cache import require_room
from orchestrator.data.columns.kinds import Planner
from orchestrator.data.columns.transform import Transform
from orchestrator.data.fields import SPLITS
from orchestrator.data.progress import ProgressBar
from orchestrator.data.read.formats.data_file import BLOCK_BYTES
from orchestrator.data.read.sources.layouts.listing import Parts
from orchestrator.data.read.sources.side_files import SideFiles
from orchestrator.data.read.sources.watch import Seen, watching
from orchestrator.data.read.tables.pieces import (
    PIECE_ROWS,
    Chunk,
    CountedPiece,
    Origin,
    Piece,
    StagedPiece,
    memory_pieces,
    stage,
)
from orchestrator.data.read.tables.totals import find_totals, totals_warnings
from orchestrator.errors import UserError
from orchestrator.files import write_atomically

_FEW_PIECES = 16
_SMALL_PIECE_ROWS = 2048


def read_pieces(job: BuildJob, parts: Parts, source_bytes: int, *, stage_all: bool) -> None:
    """Fill in the job's pieces, and each row's split as the source gives it."""
    settings = job.settings
    # With classes the limit is met by a draw over all rows, and a step of the user's may remove rows.
    enough = settings.limit
    if settings.target_kind == "class" or settings.transform:
        enough = None
    # Workers would read on beyond the limit, and the rows of the user's function are in this process.
    in_turn = bool(enough) or stage_all
    splits: list[str] = []
    pieces: dict[int, CountedPiece] = {}
    rows = Counter[str]()

    def keep(index: int, piece: CountedPiece) -> None:
        pieces[index] = piece
        rows[splits[index]] += piece.rows
        job.reject(piece.rejected)
        progress.advance(piece.rows)

    def calls() -> Iterator[tuple[int, Piece, Path]]:
        room_checked = in_turn
        for split, file_pieces in parts:
            for piece in file_pieces:
                if enough and rows[split] >= enough:
                    break
                index = len(splits)
                splits.append(split)
                if isinstance(piece, CountedPiece) and not stage_all:
                    keep(index, piece)
                    continue
                if not room_checked and not any(job.work.glob("read-*")):
                    require_room(job.work, source_bytes, "Parsing the data, before the store is built,")
                room_checked = True
                yield index, piece, job.work / f"read-{index}"

    with ProgressBar("Reading", None) as progress:
        staged: Iterator[tuple[int, StagedPiece]]
        if in_turn:
            staged = itertools.starmap(_stage, calls())
        else:
            staged = job.workers.map(_stage, calls(), source_bytes // BLOCK_BYTES, BLOCK_BYTES)
        for index, piece in staged:
            keep(index, piece)
    in_order = [pieces[index] for index in range(len(splits))]
    job.set_pieces(in_order, [SPLITS.index(split) for split in splits])
    job.rows_read = len(job.roles) + job.set_aside
    job.remarks.extend(filter(None, (piece.origin.remark for piece in in_order)))
    if not rows["train"]:
        file = in_order[0].origin.file if in_order else "The data"
        raise UserError(f"{file} has no rows to train on. {job.first_bad_row}".strip())
    job.warnings.extend(totals_warnings(_rows_of_totals(job.pieces)))


def run_transform(job: BuildJob, function: str) -> Transform:
    columns = column_names(job)
    planner = Planner(survey(job, columns), job.settings, keeps_numbers=True)
    kinds = {name: planner.kind(name) for name in columns}
    numbers = {}
    for name, evidence in planner.evidence.items():
        if evidence.counts["spelled"] and evidence.share("numbers") == 1 and kinds[name] == "number":
            dtype = "float64" if evidence.counts["fractions"] else "int64"
            numbers[name] = [dtype, planner.decimal(name)]
    step = Transform(function, kinds, numbers)
    if len(job.pieces) < _FEW_PIECES and len(job.roles) < _FEW_PIECES * PIECE_ROWS:
        # A slow step on a small file should have all cores too.
        chunks = (chunk for piece in job.pieces for chunk in piece.chunks() if len(chunk))
        job.pieces = [small for chunk in chunks for small in memory_pieces(chunk, _SMALL_PIECE_ROWS)]
    calls = [(piece, step, job.work / f"transformed-{index}") for index, piece in enumerate(job.pieces)]
    before = len(job.roles)
    splits = [roles[0] for _, roles in job.pieces_with(job.roles)]
    results = list(job.run(f"Running {function}", _transform, calls))
    job.set_pieces([piece for piece, _ in results], splits)
    for _, seen in results:
        job.seen_by_step.update(seen)
    if len(job.roles) != before:
        job.remarks.append(f"{function} turned {before:,} rows into {len(job.roles):,}.")
        job.rows_read += len(job.roles) - before
    if not len(job.roles):
        raise UserError(f"data.transform={function} left no rows.\nIt must return the rows to keep.")
    return step


def _rows_of_totals(pieces: Sequence[CountedPiece]) -> list[str]:
    files: dict[Origin, list[CountedPiece]] = {}
    for piece in pieces:
        if piece.origin.spreadsheet:
            files.setdefault(piece.origin, []).append(piece)
    found = []
    for own in files.values():
        *_, last = own[-1].chunks()
        found += find_totals(next(own[0].chunks()), last)
    return found


def _stage(index: int, piece: Piece, path: Path) -> tuple[int, StagedPiece]:
    return index, stage(piece.chunks(), piece.origin, path)


def _transform(piece: CountedPiece, step: Transform, path: Path) -> tuple[StagedPiece, Seen]:
    """Run the step on a piece. One that a killed build finished is kept, if its side files are the same."""
    seen = Seen()
    record = path.with_name(f"{path.name}-reads")
    cache_dir = path.parents[2]

    def chunks() -> Iterator[Chunk]:
        for chunk in filter(len, piece.chunks()):
            with watching(step.function, seen):
                result = step.apply(chunk)
            yield replace(result, rejected=())
        files = SideFiles.of(step.function, seen, [], cache_dir)
        write_atomically(record, json.dumps([asdict(files), sorted(seen.unseen)]))

    if path.exists() and record.exists():
        stored, unseen = json.loads(record.read_bytes())
        if not SideFiles(**stored).have_changed(cache_dir):
            seen = Seen(read=set(map(os.path.abspath, stored["paths"])), unseen=set(unseen))
            return stage((), piece.origin, path), seen
    path.unlink(missing_ok=True)
    return stage(chunks(), piece.origin, path), seen
