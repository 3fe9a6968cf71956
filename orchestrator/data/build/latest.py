"""Holds out the latest rows, by a column of dates or numbers."""

import numpy as np

from orchestrator.data.build.job import TRAIN, BuildJob, bad_rows
from orchestrator.data.build.plan import column_names, survey
from orchestrator.data.columns.kinds import Planner
from orchestrator.data.columns.numeric import Parsed
from orchestrator.data.read.tables import names
from orchestrator.data.read.tables.pieces import BadRow, CountedPiece
from orchestrator.errors import UserError


def latest_rows(job: BuildJob) -> tuple[np.ndarray, np.ndarray]:
    """Return the training rows with the highest `data.split_by`, and those that were rejected for having
    none.

    Raises:
        UserError: For a column that has no order or only one value, and for a training row without a value.
    """
    column = _ordered_column(job)
    training = job.roles == TRAIN
    parts = []
    for values, rejected in job.run_on_rows(f"Reading {column.name}", _values, training, column):
        job.reject(rejected)
        parts.append(values)
    rows = np.flatnonzero(training)
    values = np.concatenate(parts)
    known = ~np.isnan(values)
    held = latest(values[known], job.settings.validation_fraction)
    if not held.any():
        raise UserError(f"Every training row has the same {column.name}.\nChoose another data.split_by.")
    job.remarks.append(f"Validation has the rows with the latest {column.name}: {held.mean():.0%} of them.")
    return rows[known][held], rows[~known]


def latest(values: np.ndarray, fraction: float) -> np.ndarray:
    """Mark the highest values, as near to the fraction as is possible without parting equal ones or taking
    all.
    """
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) < 2:
        return np.zeros(len(values), bool)
    later = len(values) - counts.cumsum()[:-1]
    return values > distinct[np.abs(later - fraction * len(values)).argmin()]


def _ordered_column(job: BuildJob) -> Parsed:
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


def _values(piece: CountedPiece, training: np.ndarray, column: Parsed) -> tuple[np.ndarray, list[BadRow]]:
    """Read the training rows' values. A date's first number is its moment."""
    parts = [column.read(column.cells(chunk)).fixed[:, 0] for chunk in piece.chunks([column.name])]
    values = np.concatenate(parts)
    unusable = np.flatnonzero(training & np.isnan(values)).tolist()
    reason = f"{column.name} is no {column.kind}, which data.split_by needs"
    return values[training], bad_rows(piece, dict.fromkeys(unusable, reason))
