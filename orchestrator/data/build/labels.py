"""What the labels mean beyond their cells, and the checks that a classifier can learn from them."""

import os
import re
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow.compute as pc

from orchestrator.data.build.job import TEST, TRAIN, BuildJob
from orchestrator.data.columns.class_target import ClassTarget
from orchestrator.data.columns.labels import counted
from orchestrator.data.fields import SPLITS
from orchestrator.data.read.tables import names
from orchestrator.data.read.tables.arrays import trimmed
from orchestrator.data.read.tables.names import tidy
from orchestrator.data.read.tables.pieces import CountedPiece, Origin
from orchestrator.errors import UserError
from orchestrator.terminal import listed

# What a test split has in place of labels. Its images may lie in one folder of such a name.
_PLACEHOLDER = re.compile(
    r"(?i)|-1(\.0*)?|-100|[?-]|n/?a|nan|none|null|unknown|unlabell?ed|test\w*|images?|\[\]"
)
_NO_NUMBER = re.compile(r"(?i)|-1(\.0*)?|[?-]|n/?a|nan|none|null")
_MOST_NUMBERED_CLASSES = 10  # more of them are likely a quantity


def drop_unlabelled_test(job: BuildJob, targets: Sequence[str]) -> None:
    """Leave out each test file that lacks the target, or has one placeholder for it in every row."""
    training = [piece for piece, _ in job.marked_pieces(job.roles == TRAIN)]
    files: dict[Origin, list[CountedPiece]] = {}
    for piece, _ in job.marked_pieces(job.roles == TEST):
        files.setdefault(piece.origin, []).append(piece)
    unlabelled = set()
    for origin, pieces in files.items():
        whys = [_why_unlabelled(job, pieces, training, name) for name in targets]
        if not all(whys):
            continue
        unlabelled.add(origin)
        job.findings.left_out.append(origin.file)
        job.rows_read -= sum(piece.rows for piece in pieces)
        remark = f"The test split in {origin.file} {whys[0]}, so it is not scored."
        if os.path.exists(origin.file):  # no command can name a member of an archive
            remark += f" To predict it: python -m orchestrator predict RUN {shlex.quote(origin.file)}"
        job.remarks.append(remark)
    kept = []
    kept_roles = []
    for piece, roles in job.pieces_with(job.roles):
        if roles[0] != TEST or piece.origin not in unlabelled:
            kept.append(piece)
            kept_roles.append(roles[0])
    job.set_pieces(kept, kept_roles)


def _why_unlabelled(
    job: BuildJob, pieces: Sequence[CountedPiece], training: Sequence[CountedPiece], target: str
) -> str | None:
    if not any(names.find([target], piece.columns) for piece in pieces):
        return f"lacks the target {target}"
    kind = job.settings.target_kind
    found = set[str]()
    placeholder = {"class": _PLACEHOLDER, "number": _NO_NUMBER}.get(kind, re.compile(""))
    for labels in _distinct(pieces, target):
        found |= labels
        if len(found) > 1 or not all(map(placeholder.fullmatch, found)):
            return None
    [label] = found
    if not label:
        return f"has no values of the target {target}"
    # In a set labelled -1 and 1, a test split of nothing but -1 is a poor one, but has labels.
    is_class = kind == "class" and target not in pieces[0].origin.class_names
    if is_class and any(label in labels for labels in _distinct(training, target)):
        return None
    return f"has the placeholder {label} for every {target}"


def _distinct(pieces: Iterable[CountedPiece], target: str) -> Iterator[set[str]]:
    for piece in pieces:
        for chunk in piece.chunks([target]):
            yield set(pc.unique(trimmed(chunk.column(target))).to_pylist())


def with_class_names(job: BuildJob, target: ClassTarget) -> ClassTarget:
    """Give the target the names that the files have for its numbers.

    -1 is Hugging Face's mark for no label.
    """
    lists = {
        tuple(map(tidy, found)): piece.origin.file
        for piece in job.pieces
        if (found := piece.origin.class_names.get(target.name))
    }
    if len(lists) > 1:
        raise UserError(
            f"{' and '.join(list(lists.values())[:2])} number different classes of {target.name}.\n"
            "Point data.path at the files of one data set."
        )
    for classes, file in lists.items():
        if len(set(map(target.identity, filter(None, classes)))) == len(classes):
            return replace(
                target, aliases={"-1": "", **{str(code): name for code, name in enumerate(classes)}}
            )
        job.remarks.append(f"{file} gives two classes of {target.name} one name, so all keep their numbers.")
    return target


def without_stray_punctuation(
    job: BuildJob, target: ClassTarget, labels: list[str], codes: np.ndarray
) -> tuple[ClassTarget, list[str]]:
    """Read a label as the training label that it is without its last mark.

    Some test files end each line with a full stop.
    """
    with_mark = [label for label in labels if label.endswith((".", ";"))]
    if not with_mark:
        return target, labels
    trained = {target.identity(label): label for label in counted(labels, codes[job.roles == TRAIN])}
    same = {}
    aliases = dict(target.aliases)
    for label in with_mark:
        bare = target.identity(label[:-1])
        if target.identity(label) not in trained and bare in trained:
            same[label] = aliases[target.identity(label)] = trained[bare]
    if same:
        pairs = listed([f"{label!r} as {known!r}" for label, known in same.items()], 5)
        job.remarks.append(f"Labels that end in a mark only outside the training rows lose it: {pairs}.")
    return replace(target, aliases=aliases), [same.get(label, label) for label in labels]


def require_learnable(job: BuildJob, target: ClassTarget, counts: Mapping[str, Counter[str]]) -> None:
    """Check the labels, of which `counts` has the rows in each split.

    Raises:
        UserError: For one class, and for a split whose labels are mostly not those of the training rows.
    """
    trained = [group[0] for group in target.merged(counts["train"])]
    require_two_classes(target.name, trained)
    known = set(map(target.identity, trained))
    for split in SPLITS[1:]:
        unknown = Counter(
            {label: rows for label, rows in counts[split].items() if target.identity(label) not in known}
        )
        if unknown.total() > counts[split].total() / 2:
            theirs = listed([repr(label) for label, _ in unknown.most_common()], 5)
            ours = listed(list(map(repr, trained)), 5)
            fix = "Spell the labels alike, in the files or with data.transform"
            if split == "validation" and (job.drew_validation or job.settings.split_by):
                fix = "Choose the validation rows otherwise"
            if len(trained) > _MOST_NUMBERED_CLASSES and all(label[-1:].isdigit() for label in trained):
                fix += (
                    f".\nIf {target.name} is a quantity, use +experiment=regression, or for two texts "
                    "+experiment=similarity"
                )
            raise UserError(
                f"{unknown.total():,} of the {counts[split].total():,} {split} rows have a {target.name} "
                "that no training row has, so their score would mean nothing.\n"
                f"The {split} rows have {theirs}. The training rows have {ours}.\n{fix}."
            )


def require_two_classes(target: str | None, classes: Sequence[str]) -> None:
    if len(classes) == 1:
        raise UserError(
            f"Every training row has the same {target}, {classes[0]!r}, and a classifier needs two classes.\n"
            "Check data.target and data.limit. Images and text files need one folder for each class."
        )
