"""Reads each row's target and group, and draws the splits. Only the rows' order and the seed decide."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orchestrator.data.build.folds import rows_of_fold
from orchestrator.data.build.job import BEYOND_LIMIT, SET_ASIDE, TEST, TRAIN, VALIDATION, BuildJob, bad_rows
from orchestrator.data.build.labels import require_learnable, with_class_names, without_stray_punctuation
from orchestrator.data.build.latest import latest_rows
from orchestrator.data.build.plan import ColumnPlan
from orchestrator.data.cache.arrays import mixed, row_hashes
from orchestrator.data.columns.class_target import ClassTarget
from orchestrator.data.columns.labels import counted
from orchestrator.data.columns.preprocessor import Preprocessor
from orchestrator.data.columns.target import Target
from orchestrator.data.fields import SPLITS
from orchestrator.data.read.tables.arrays import text_bytes, trimmed
from orchestrator.data.read.tables.pieces import BadRow, CountedPiece
from orchestrator.errors import UserError
from orchestrator.terminal import count

MOST_CLASSES = 100_000
_REGRESSION = "If it is a quantity, use +experiment=regression."


@dataclass
class _PieceTargets:
    """What one piece's rows say of their split. The lists have an array for each chunk.

    `codes` index `labels`, and a group of 0 is none. `unusable` has the reasons of the `rejected` rows.
    """

    labels: dict[str, int] = field(default_factory=dict)
    codes: list[np.ndarray] = field(default_factory=list)
    groups: list[np.ndarray] = field(default_factory=list)
    unusable: dict[int, str] = field(default_factory=dict)
    rejected: list[BadRow] = field(default_factory=list)


def split_rows(job: BuildJob, plan: ColumnPlan, given: Preprocessor | None, is_sample: bool) -> Target | None:
    """Fill in `job.roles`, and return the target, with its classes if the splits are drawn by class.

    A sample of the rows, which may lack classes, is not checked for them.
    """
    target = plan.target
    if not isinstance(target, ClassTarget):
        _, _, groups = _read_targets(job, target, plan.group)
        _draw_splits(job, target, None, plan.group, groups)
        return target

    if not job.settings.transform:
        target = with_class_names(job, target)
    labels, codes, groups = _read_targets(job, target, plan.group)
    target, labels = without_stray_punctuation(job, target, labels, codes)
    found = target.with_classes(Counter(filter(None, labels)))
    # The smallest type, which NumPy sorts in linear time.
    classes = found.indices(labels).clip(0).astype(np.min_scalar_type(len(found.values)))[codes]
    _draw_splits(job, found, classes, plan.group, groups)
    fitted = _with_classes(job, target, labels, codes, given)
    if not is_sample:
        counts = {split: counted(labels, codes[job.roles == role]) for role, split in enumerate(SPLITS)}
        require_learnable(job, target, counts)
    return fitted


def _draw_splits(
    job: BuildJob,
    target: Target | None,
    classes: np.ndarray | None,
    group: str | None,
    groups: np.ndarray | None,
) -> None:
    settings = job.settings
    roles = job.roles
    if settings.limit:
        apply_limit(roles, classes, settings.limit, settings.split_seed)
    job.require_training_rows(roles)
    if settings.folds:
        _require_rows_to_divide(job, "data.folds")
        roles[rows_of_fold(job, target, classes, groups)] = VALIDATION
    elif settings.split_by:
        _require_rows_to_divide(job, "data.split_by")
        latest, undated = latest_rows(job)
        roles[latest] = VALIDATION
        roles[undated] = SET_ASIDE
    elif settings.validation_fraction and not (roles == VALIDATION).any():
        job.drew_validation = True
        hold_out(roles, classes, groups, settings.validation_fraction, settings.split_seed)
        if not (roles == VALIDATION).any():
            job.warnings.append("There are no validation rows: no class or group has one to spare.")
    if groups is not None:
        for (earlier, later), shared in shared_rows(groups, roles).items():
            rows = count(shared, f"{SPLITS[later]} row is", f"{SPLITS[later]} rows are")
            job.warnings.append(f"{rows} of a {group} that is also in {SPLITS[earlier]}.")


def _require_rows_to_divide(job: BuildJob, key: str) -> None:
    if (job.roles == VALIDATION).any():
        raise UserError(
            f"{key} chooses the validation rows, and this data has its own.\n"
            "Name only the training rows in data.path. data.test_path may name the others."
        )


def _read_targets(
    job: BuildJob, target: Target | None, group: str | None
) -> tuple[list[str], np.ndarray, np.ndarray | None]:
    """Set the rows without a target aside. Return the labels, and each row's label and group."""
    labels: dict[str, int] = {}
    # Zeros that are never written take no memory.
    codes = np.zeros(len(job.roles), np.int32)
    groups = np.zeros(len(job.roles), np.uint64)
    calls = [(piece, target, group) for piece in job.pieces if target or group]
    start = 0
    for index, part in enumerate(job.run("Reading the targets", _targets, calls)):
        rows = slice(start, start + job.pieces[index].rows)
        start = rows.stop
        job.reject(part.rejected)
        job.roles[rows][list(part.unusable)] = SET_ASIDE
        if target and part.labels:
            codes[rows] = _codes_among(labels, part.labels)[np.concatenate(part.codes)]
            if len(labels) > MOST_CLASSES:
                raise _too_many_classes(target.name, f"more than {MOST_CLASSES:,}")
        if group:
            groups[rows] = np.concatenate(part.groups)
    if not group:
        return list(labels), codes, None
    if alone := np.count_nonzero(groups == 0):
        job.warnings.append(
            f"{count(int(alone), 'row has', 'rows have')} no {group}. Such a row is a group of its own."
        )
        groups[groups == 0] = mixed(np.arange(alone))
    return list(labels), codes, groups


def _targets(piece: CountedPiece, target: Target | None, group: str | None) -> _PieceTargets:
    found = _PieceTargets()
    wanted = [target.name] if target else []
    if group and group not in wanted:
        wanted.append(group)
    start = 0
    for chunk in piece.chunks(wanted):
        if target:
            cells = chunk.column(target.name)
            found.unusable |= {start + row: reason for row, reason in target.unusable(cells).items()}
            if strata := target.strata(cells):
                labels, rows = strata
                found.codes.append(_codes_among(found.labels, labels)[rows])
        if group:
            found.groups.append(_group_hashes(chunk.column(group)))
        start += len(chunk)
    found.rejected = bad_rows(piece, found.unusable)
    return found


def _codes_among(known: dict[str, int], labels: Iterable[str]) -> np.ndarray:
    """Return each label's number in `known`, which gains those that it lacks."""
    return np.array([known.setdefault(label, len(known)) for label in labels], np.int32)


def _group_hashes(cells: pa.Array) -> np.ndarray:
    text = text_bytes(pc.utf8_normalize(trimmed(cells), "NFC"))
    return np.where(np.diff(text.offsets) > 0, row_hashes([text]), 0)


def _with_classes(
    job: BuildJob, target: ClassTarget, labels: list[str], codes: np.ndarray, given: Preprocessor | None
) -> ClassTarget:
    counts = counted(labels, codes[job.roles <= TEST])
    fitted = target.with_classes(counts)
    classes = len(fitted.values)
    rows = counts.total()
    fractions = (re.fullmatch(r"-?\d*[.,]\d+", label) for label in fitted.values)
    if classes > max(50, rows / 10) and any(fractions):
        raise _too_many_classes(target.name, f"{classes:,}")
    if classes > max(50, rows / 4):
        size = f"{classes:,} classes in {rows:,} rows"
        job.warnings.append(f"The target {target.name} has {size}. {_REGRESSION}")
    job.warnings.extend(fitted.warnings(counts, "empty those cells and pass data.on_bad_row=skip"))
    if given and isinstance(given.target_column, ClassTarget):
        if (given.target_column.indices(fitted.values) >= 0).all():
            return replace(given.target_column, name=target.name, aliases=target.aliases)
        job.remarks.append(
            "This data has classes that the earlier run lacks, so its classes are numbered anew."
        )
    trained = set(fitted.indices(counted(labels, codes[job.roles == TRAIN])).tolist())
    if untrained := [label for index, label in enumerate(fitted.values) if index not in trained]:
        lacking = count(len(untrained), "class has", "classes have")
        job.warnings.append(f"{lacking} no training rows: {', '.join(untrained[:10])}.")
    return fitted


def _too_many_classes(name: str, amount: str) -> UserError:
    return UserError(f"The target {name} has {amount} different values, too many for classes.\n{_REGRESSION}")


def apply_limit(roles: np.ndarray, classes: np.ndarray | None, limit: int, seed: int) -> None:
    """Keep each split's first rows. With classes, keep a share of each: files are often sorted by label."""
    for split in (TRAIN, VALIDATION, TEST):
        rows = np.flatnonzero(roles == split)
        if len(rows) > limit:
            surplus = np.arange(len(rows)) >= limit
            if classes is not None:
                keys = mixed(np.arange(len(rows)), ~seed)
                surplus = _draw(keys, classes[rows], len(rows) - limit, spare_one=False)
            roles[rows[surplus]] = BEYOND_LIMIT


def hold_out(
    roles: np.ndarray, classes: np.ndarray | None, groups: np.ndarray | None, fraction: float, seed: int
) -> None:
    """Move a fraction of each class from training to validation, in whole groups."""
    training = roles == TRAIN
    count = int(training.sum())
    if groups is None:
        keys = mixed(np.arange(count, dtype=np.uint64), seed)
    else:
        keys = mixed(groups[training], seed)
    strata = np.zeros(count, np.uint8) if classes is None else classes[training]
    if groups is not None and classes is not None:
        strata = _one_class_per_group(keys, strata)
    held = _draw(keys, strata, max(1, round(fraction * count)), spare_one=True)
    roles[training] = np.where(held, np.uint8(VALIDATION), np.uint8(TRAIN))


def _draw(keys: np.ndarray, strata: np.ndarray, wanted: int, spare_one: bool) -> np.ndarray:
    """Mark about `wanted` rows: those with the lowest keys in each stratum. Rows with one key go together."""
    drawn = np.zeros(len(keys), bool)
    seen = taken = 0
    for rows in _members(strata):
        own = keys[rows]
        seen += len(own)
        # What rounding or a large group adds in one stratum is made up for in the next.
        quota = min(round(wanted * seen / len(keys)) - taken, len(own))
        if quota > 0:
            edge = np.partition(own, quota - 1)[quota - 1]
            below = own < edge
            chosen = own <= edge
            nearer_below = below.any() and quota - below.sum() < chosen.sum() - quota
            if nearer_below or (spare_one and chosen.all()):
                chosen = below
            drawn[rows] = chosen
            taken += int(chosen.sum())
    return drawn


def _members(strata: np.ndarray) -> Iterable[np.ndarray]:
    """Return each stratum's rows. For a few strata, masks cost less than a sort."""
    sizes = np.bincount(strata)
    if len(sizes) <= 8:
        return (strata == stratum for stratum in np.flatnonzero(sizes))
    return np.split(np.argsort(strata, kind="stable"), np.cumsum(sizes[sizes > 0])[:-1])


def _one_class_per_group(keys: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Give all rows of a group the class of its first row."""
    order = np.argsort(keys)
    ordered = keys[order]
    starts = np.flatnonzero(np.r_[True, ordered[1:] != ordered[:-1]])
    del ordered
    shared = np.empty_like(classes)
    shared[order] = classes[np.minimum.reduceat(order, starts)].repeat(np.diff(starts, append=len(keys)))
    return shared


def shared_rows(hashes: np.ndarray, roles: np.ndarray) -> dict[tuple[int, int], int]:
    """Count, for each pair of splits, the rows of the later one whose hash is in the earlier one."""
    ordered = {}
    for split in (TRAIN, VALIDATION, TEST):
        ordered[split] = hashes[roles == split]
        ordered[split].sort()
    counts = {}
    for earlier, later in ((TRAIN, VALIDATION), (TRAIN, TEST), (VALIDATION, TEST)):
        if len(ordered[earlier]):
            nearest = ordered[earlier].take(np.searchsorted(ordered[earlier], ordered[later]), mode="clip")
            if shared := int((nearest == ordered[later]).sum()):
                counts[earlier, later] = shared
    return counts
