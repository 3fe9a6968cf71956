"""Reads each row's target and group, sets aside the rows without a target, and draws the splits."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orchestrator.data import limits, splits
from orchestrator.data.building.job import Job
from orchestrator.data.columns.base import Column, text_bytes, trimmed
from orchestrator.data.columns.labels import ClassTarget, counted
from orchestrator.data.hashing import mixed, row_hashes
from orchestrator.data.pieces import BadRow, CountedPiece
from orchestrator.data.preprocessor import Preprocessor
from orchestrator.data.splits import SPLITS
from orchestrator.errors import UserError
from orchestrator.terminal import count, listed

_REGRESSION = "If it is a quantity, use +experiment=regression."
# Not "none" or "-", which are more often real classes.
_OFTEN_MEANS_MISSING = {"na", "n/a", "#n/a", "<na>", "nan", "null", "\\n", "?"}


@dataclass
class _Targets:
    """Of one piece. `codes` index `labels`, and a group of 0 is none."""

    usable: np.ndarray
    codes: np.ndarray
    groups: np.ndarray
    labels: dict[str, int] = field(default_factory=dict)
    rejected: list[BadRow] = field(default_factory=list)


def split(job: Job, target: Column | None, group: str | None, given: Preprocessor | None) -> Column | None:
    """Settle `job.roles`, and return the target, with its classes if it has any."""
    settings, roles = job.settings, job.roles
    labels, codes, groups = _read_targets(job, target, group)
    classes = None
    if isinstance(target, ClassTarget):
        classes = _class_indices(target.with_classes(Counter(filter(None, labels))), labels, codes)
    if settings.limit:
        splits.apply_limit(roles, classes, settings.limit, settings.split_seed)
    if not (roles == splits.TRAIN).any():
        raise UserError(f"No row is left to train on. {job.first_bad_row}")
    if settings.validation_fraction and not (roles == splits.VALIDATION).any():
        job.drew_validation = True
        splits.hold_out(roles, classes, groups, settings.validation_fraction, settings.split_seed)
        if not (roles == splits.VALIDATION).any():
            job.warnings.append("There are no validation rows: no class or group has one to spare.")
    if groups is not None:
        for (earlier, later), shared in splits.shared_rows(groups, roles).items():
            rows = count(shared, f"{SPLITS[later]} row is", f"{SPLITS[later]} rows are")
            job.warnings.append(f"{rows} of a {group} that is also in {SPLITS[earlier]}.")
    return _with_classes(job, target, labels, codes, given) if isinstance(target, ClassTarget) else target


def _read_targets(
    job: Job, target: Column | None, group: str | None
) -> tuple[list[str], np.ndarray, np.ndarray | None]:
    labels: dict[str, int] = {}
    codes = np.zeros(len(job.roles) * isinstance(target, ClassTarget), np.int32)
    groups = np.zeros(len(job.roles) * bool(group), np.uint64)
    calls = [(piece, target, group) for piece in job.pieces if target or group]
    start = 0
    for part in job.run("Reading the targets", _targets, calls):
        rows = slice(start, start + len(part.usable))
        start = rows.stop
        job.reject(part.rejected)
        job.roles[rows][~part.usable] = splits.SET_ASIDE
        if target and part.labels:
            codes[rows] = _codes_among(labels, part.labels)[part.codes]
            if len(labels) > limits.CLASSES:
                raise _too_many_classes(target.name, f"more than {limits.CLASSES:,}")
        if group:
            groups[rows] = part.groups
    if alone := np.flatnonzero(groups == 0).size:
        job.warnings.append(
            f"{count(alone, 'row has', 'rows have')} no {group}. Such a row is a group of its own."
        )
        groups[groups == 0] = mixed(np.arange(alone))
    return list(labels), codes, groups if group else None


def _targets(piece: CountedPiece, target: Column | None, group: str | None) -> _Targets:
    found = _Targets(
        np.ones(piece.rows, bool),
        np.zeros(piece.rows * isinstance(target, ClassTarget), np.int32),
        np.zeros(piece.rows * bool(group), np.uint64),
    )
    wanted = list(dict.fromkeys(filter(None, [target.name if target else None, group])))
    start, unusable = 0, dict[int, str]()
    for chunk in piece.chunks(wanted):
        rows = slice(start, start + len(chunk))
        if target:
            reasons = target.unusable(chunk.column(target.name))
            unusable |= {start + row: reason for row, reason in reasons.items()}
        if isinstance(target, ClassTarget):
            labels, codes = target.spellings(chunk.column(target.name))
            found.codes[rows] = _codes_among(found.labels, labels)[codes]
        if group:
            found.groups[rows] = _group_hashes(chunk.column(group))
        start = rows.stop
    found.usable[list(unusable)] = False
    # Read again with every column, so that a row is set aside whole.
    start = 0
    for chunk in piece.chunks() if unusable else ():
        for row in np.flatnonzero(~found.usable[start : start + len(chunk)]).tolist():
            found.rejected.append(chunk.bad_row(row, unusable[start + row]))
        start += len(chunk)
    return found


def _codes_among(known: dict[str, int], labels: Iterable[str]) -> np.ndarray:
    """Each label's number in `known`, which gains those that it lacks."""
    return np.array([known.setdefault(label, len(known)) for label in labels])


def _group_hashes(cells: pa.Array) -> np.ndarray:
    text = text_bytes(pc.utf8_normalize(trimmed(cells), "NFC"))
    return np.where(np.diff(text.offsets) > 0, row_hashes([text]), 0)


def _class_indices(target: ClassTarget, labels: list[str], codes: np.ndarray) -> np.ndarray:
    # The smallest type, which NumPy sorts in linear time.
    return target.indices(labels).clip(0).astype(np.min_scalar_type(len(target.values)))[codes]


def _with_classes(
    job: Job, target: ClassTarget, labels: list[str], codes: np.ndarray, given: Preprocessor | None
) -> ClassTarget:
    counts = counted(labels, codes[job.roles <= splits.TEST])
    fitted = target.with_classes(counts)
    classes, rows = len(fitted.values), counts.total()
    fractions = (re.fullmatch(r"-?\d*[.,]\d+", label) for label in fitted.values)
    if classes > max(50, rows / 10) and any(fractions):
        raise _too_many_classes(target.name, f"{classes:,}")
    if classes > max(50, rows / 4):
        size = f"{classes:,} classes in {rows:,} rows"
        job.warnings.append(f"The target {target.name} has {size}. {_REGRESSION}")
    job.warnings.extend(_doubtful_classes(fitted, counts))
    if given and isinstance(given.target_column, ClassTarget):
        if (given.target_column.indices(fitted.values) >= 0).all():
            return replace(given.target_column, name=target.name)
        job.remarks.append(
            "This data has classes that the earlier run lacks, so its classes are numbered anew."
        )
    trained = set(fitted.indices(counted(labels, codes[job.roles == splits.TRAIN])).tolist())
    if untrained := [label for index, label in enumerate(fitted.values) if index not in trained]:
        lacking = count(len(untrained), "class has", "classes have")
        job.warnings.append(f"{lacking} no training rows: {', '.join(untrained[:10])}.")
    return fitted


def _doubtful_classes(target: ClassTarget, counts: Counter[str]) -> Iterator[str]:
    spellings = target.merged(counts)
    if merged := [" = ".join(group) for group in spellings if len(group) > 1]:
        yield (
            f"Spellings that count as one class: {listed(merged, 5, '; ')}. "
            "data.fold_case=false keeps letter cases apart."
        )
    known = set(target.values)
    if twins := [label for label in target.values if label[-1] in ".,;" and label[:-1] in known]:
        yield f"{twins[0]!r} and {twins[0][:-1]!r} are two classes. If they are one, mend the data."
    for group in spellings:
        if group[0].casefold() in _OFTEN_MEANS_MISSING:
            rows = count(sum(counts[label] for label in group), "row")
            yield (
                f"{group[0]!r} is a class of {target.name}, in {rows}. "
                "If it means no label, empty those cells and pass data.on_bad_row=skip."
            )


def _too_many_classes(name: str, amount: str) -> UserError:
    return UserError(f"The target {name} has {amount} different values, too many for classes.\n{_REGRESSION}")
