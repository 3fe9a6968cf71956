"""Holds out the latest rows, by a column of dates or numbers."""

import numpy as np

from orchestrator.data.build.folds import pieces_with_rows
from orchestrator.data.build.job import Job, with_rows
from orchestrator.data.build.plan import column_names, survey
from orchestrator.data.columns.kinds import Planner
from orchestrator.data.columns.numeric import Parsed
from orchestrator.data.read.tables import names
from orchestrator.data.read.tables.pieces import BadRow, CountedPiece
from orchestrator.errors import UserError


def latest_rows(job: Job, training: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The `training` rows with the highest `data.split_by`, and those that were rejected for having none.

    Raises:
        UserError: For a column that has no order or only one value, and for a training row without a value.
    """
    settings, column = job.settings, _ordered_column(job)
    calls = [(piece, column, rows) for piece, rows in pieces_with_rows(job, training)]
    parts = []
    for values, rejected in job.run(f"Reading {column.name}", _values, calls):
        job.reject(rejected)
        parts.append(values)
    rows, values = np.flatnonzero(training), np.concatenate(parts)
    known = ~np.isnan(values)
    held = latest(values[known], settings.validation_fraction)
    if not held.any():
        raise UserError(f"Every training row has the same {column.name}.\nChoose another data.split_by.")
    job.remarks.append(f"Validation has the rows with the latest {column.name}: {held.mean():.0%} of them.")
    return rows[known][held], rows[~known]


def latest(values: np.ndarray, fraction: float) -> np.ndarray:
    """The highest values, as near to the fraction as is possible without parting equal ones or taking all."""
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) < 2:
        return np.zeros(len(values), bool)
    later = len(values) - counts.cumsum()[:-1]
    return values > distinct[np.abs(later - fraction * len(values)).argmin()]


def _ordered_column(job: Job) -> Parsed:
    settings = job.settings
    (name,) = names.require([settings.split_by or ""], column_names(job), job.pieces[0].origin.file).values()
    planner = Planner(survey(job, [name]), settings)
    evidence = planner.evidence[name]
    kind = settings.kind_by_column().get(name) or planner.kind(name)
    if kind not in ("date", "number"):
        kind = "date" if evidence.share("dates") > evidence.share("numbers") else "number"
        if evidence.share(f"{kind}s") <= 0.5:
            raise UserError(
                f"data.split_by={name} holds neither dates nor numbers, so its rows have no order.\n"
                "Name another column, or make one with data.transform."
            )
    column = planner.column(name, kind)
    assert isinstance(column, Parsed)
    return column


def _values(piece: CountedPiece, column: Parsed, training: np.ndarray) -> tuple[np.ndarray, list[BadRow]]:
    """Of the training rows. A date's first number is its moment."""
    values = np.concatenate(
        [column.read(chunk.column(column.name)).fixed[:, 0] for chunk in piece.chunks([column.name])]
    )
    unusable, rejected = training & np.isnan(values), []
    reason = f"{column.name} is no {column.kind}, which data.split_by needs"
    # Read again with every column, so that a row is set aside whole.
    for chunk, rows in with_rows(piece.chunks(), unusable) if unusable.any() else ():
        rejected += [chunk.bad_row(row, reason) for row in np.flatnonzero(rows).tolist()]
    return values[training], rejected
