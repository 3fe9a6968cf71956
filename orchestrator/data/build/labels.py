"""What the labels mean beyond their cells, and the checks that a classifier can learn from them."""

import os
import re
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow.compute as pc

from orchestrator.data.build.job import TEST, TRAIN, Job
from orchestrator.data.columns.labels import ClassTarget, counted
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


def drop_unlabelled_test(job: Job, targets: Sequence[str]) -> None:
    """Leave out each test file that lacks the target, or has one placeholder for it in every row."""
    pieces = [(piece, int(roles[0])) for piece, roles in job.pieces_with_roles()]
    files: dict[Origin, list[CountedPiece]] = {}
    for piece, role in pieces:
        if role == TEST:
            files.setdefault(piece.origin, []).append(piece)
    training = [piece for piece, role in pieces if role == TRAIN]
    whys = {
        origin: [_why_unlabelled(job, own, training, name) for name in targets]
        for origin, own in files.items()
    }
    unlabelled = {origin: why[0] for origin, why in whys.items() if all(why)}
    for origin, why in unlabelled.items():
        job.findings.left_out.append(origin.file)
        job.rows_read -= sum(piece.rows for piece in files[origin])
        remark = f"The test split in {origin.file} {why}, so it is not scored."
        if os.path.exists(origin.file):  # no command can name a member of an archive
            remark += f" To predict it: python -m orchestrator predict RUN {shlex.quote(origin.file)}"
        job.remarks.append(remark)
    kept = [(piece, role) for piece, role in pieces if role != TEST or piece.origin not in unlabelled]
    job.set_pieces([piece for piece, _ in kept], [role for _, role in kept])


def _why_unlabelled(
    job: Job, pieces: Sequence[CountedPiece], training: Sequence[CountedPiece], target: str
) -> str | None:
    if not any(names.find([target], piece.columns) for piece in pieces):
        return f"lacks the target {target}"
    kind, found = job.settings.target_kind, set[str]()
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
    for chunk in (chunk for piece in pieces for chunk in piece.chunks([target])):
        yield set(pc.unique(trimmed(chunk.column(target))).to_pylist())


def with_class_names(job: Job, target: ClassTarget) -> ClassTarget:
    """With the names that the files give for the target's numbers. -1 is Hugging Face's mark for no label."""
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
    job: Job, target: ClassTarget, labels: list[str], codes: np.ndarray
) -> tuple[ClassTarget, list[str]]:
    """Some test files end each line with a full stop. Such a label is the training label without it."""
    if not any(label.endswith((".", ";")) for label in labels):
        return target, labels
    trained = {target.identity(label): label for label in counted(labels, codes[job.roles == TRAIN])}
    same = {
        label: trained[bare]
        for label in labels
        if label.endswith((".", ";"))
        and target.identity(label) not in trained
        and (bare := target.identity(label[:-1])) in trained
    }
    if same:
        pairs = listed([f"{label!r} as {known!r}" for label, known in same.items()], 5)
        job.remarks.append(f"Labels that end in a mark only outside the training rows lose it: {pairs}.")
    aliases = {**target.aliases, **{target.identity(label): known for label, known in same.items()}}
    return replace(target, aliases=aliases), [same.get(label, label) for label in labels]


def require_learnable(job: Job, target: ClassTarget, counts: Mapping[str, Counter[str]]) -> None:
    """`counts` has the rows of each label in each split.

    Raises:
        UserError: For one class, and for a split whose labels are mostly not those of the training rows.
    """
    settings = job.settings
    trained = [group[0] for group in target.merged(counts["train"])]
    require_two_classes(target.name, trained)
    known = set(map(target.identity, trained))
    for split in SPLITS[1:]:
        unknown = Counter(
            {label: rows for label, rows in counts[split].items() if target.identity(label) not in known}
        )
        if unknown.total() > counts[split].total() / 2:
            theirs, ours = (
                listed(list(map(repr, labels)), 5)
                for labels in ([label for label, _ in unknown.most_common()], trained)
            )
            is_drawn = split == "validation" and (job.drew_validation or settings.folds or settings.split_by)
            fix = (
                "Choose the validation rows otherwise"
                if is_drawn
                else "Spell the labels alike, in the files or with data.transform"
            )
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
