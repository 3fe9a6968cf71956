"""Chooses the columns and their kinds, from the settings and from a survey of the cells."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from orchestrator.data.build.job import BuildJob, summed
from orchestrator.data.build.labels import drop_unlabelled_test
from orchestrator.data.columns.base import Column
from orchestrator.data.columns.evidence import Evidence, gather
from orchestrator.data.columns.images import ImageColumn
from orchestrator.data.columns.kinds import COUNTS_ROWS, TOKENS_NAME, Planner
from orchestrator.data.columns.lists import id_spelling
from orchestrator.data.columns.preprocessor import Preprocessor
from orchestrator.data.columns.registry import TARGET_TYPES
from orchestrator.data.columns.target import Kinds, Target
from orchestrator.data.columns.weight import WeightColumn
from orchestrator.data.read.tables import names
from orchestrator.data.read.tables.arrays import IMAGE, LABEL
from orchestrator.data.read.tables.pieces import CountedPiece
from orchestrator.errors import UserError
from orchestrator.terminal import listed

_KINDS_WITHOUT_SURVEY = ("text", "category", "tokens", "ignore")
_ROWS_FOR_IDS = 1000
_TOLD = "data.kinds says so"
_HEADER_ADVICE = "If the file has no header, name its columns with data.columns=[a,b,...]."


@dataclass(frozen=True)
class ColumnPlan:
    """The columns of a build. Those named in `inherited` come fitted from an earlier run."""

    inputs: list[Column]
    target: Target | None
    weight: Column | None
    group: str | None
    ignored: dict[str, str]
    inherited: set[str]


def column_names(job: BuildJob) -> list[str]:
    """Return the columns of the first file, and those that only later rows of a JSON file have."""
    found = {
        name: None
        for piece in job.pieces
        if piece is job.pieces[0] or piece.origin.sparse
        for name in piece.columns
    }
    return list(found)


def survey(job: BuildJob, columns: Sequence[str]) -> dict[str, Evidence]:
    calls = [(piece, columns) for piece in job.pieces if columns]
    return summed(job.run("Finding the columns' kinds", _survey, calls))


def plan_columns(job: BuildJob, given: Preprocessor | None) -> ColumnPlan:
    """Choose the inputs, the target and the weight. `given` is the preprocessor of an earlier run."""
    settings = job.settings
    present = column_names(job)
    _require_class_folders(job, present)
    # With `data.target_kind=none` the labels are neither a target nor inputs, and the base class serves.
    labels = _own_names(job, settings.targets) or _usual_target(job, present)
    targets = [] if settings.target_kind == "none" else labels
    target_type = TARGET_TYPES.get(settings.kind_of_target, Target)
    weight = _own_name(job, settings.weight)
    group = _own_name(job, settings.group)
    _require_target(job, targets, target_type, present)
    if targets:
        drop_unlabelled_test(job, targets)

    chosen = settings.inputs or _earlier_inputs(given, targets, present)
    others = [name for name in present if name not in (*labels, group, weight)]
    offered = _told_kinds(job, chosen, others, labels, target_type)
    kinds = target_type.input_kinds(targets, offered)
    if unused := [name for name in offered if name not in kinds]:
        job.remarks.append(f"Not used for a target of this kind: {listed(unused, 10)}.")
    possible = [name for name, kind in kinds.items() if kind != "ignore"]
    _require_everywhere(job, [*possible, *targets, *filter(None, [group, weight])])

    surveyed = [name for name, kind in kinds.items() if kind not in _KINDS_WITHOUT_SURVEY]
    if target_type.needs_survey:
        surveyed += targets
    if weight:
        surveyed.append(weight)
    planner = Planner(survey(job, list(dict.fromkeys(surveyed))), settings)
    ignored = _ignored(job, planner, kinds, are_chosen=bool(chosen))
    kinds = {name: kind for name, kind in kinds.items() if name not in ignored}
    inputs, inherited = _input_columns(job, planner, kinds, given)

    target = weight_column = None
    if targets:
        target = target_type.planned(targets, inputs, planner)
        # An earlier run's weights expect its labels and its scaling.
        if given and given.target_column and target.is_like(given.target_column):
            target = given.target_column
            if target.measured and not settings.refit_scaling:
                inherited.add(target.name)
        inputs = target.input_columns(inputs)
    if weight:
        weight_column = WeightColumn(weight, planner.decimal(weight))
    return ColumnPlan(inputs, target, weight_column, group, ignored, inherited)


def _input_columns(
    job: BuildJob, planner: Planner, kinds: Kinds, given: Preprocessor | None
) -> tuple[list[Column], set[str]]:
    """Return the inputs, and the names of those that are inherited from the earlier run."""
    earlier = {names.folded(column.name): column for column in given.columns} if given else {}
    inputs = []
    inherited = set()
    for name, kind in kinds.items():
        column = earlier.get(names.folded(name))
        was_text = column and column.kind == "text"
        if (kind or planner.kind(name)) == "text" and not was_text and _holds_ids(job, name):
            kind = "tokens"
        if column and _still_fits(column, kind, job.settings.image_size):
            inherited.add(name)
            if was_text:
                # Text shares only its vocabulary with the earlier run, and is cut where the settings say.
                column = planner.column(name, "text")
            inputs.append(replace(column, name=name))
            continue
        if kind is None and (remark := planner.remark(name)):
            job.warnings.append(remark)
        inputs.append(planner.column(name, kind or planner.kind(name)))
    return inputs, inherited


def _holds_ids(job: BuildJob, name: str) -> bool:
    """Whether a column that would be read as text is token ids. Where that is in doubt, it warns."""
    settings = job.settings
    if names.find([name], [told for told, kind in settings.kind_by_column().items() if kind == "text"]):
        return False
    spelling = id_spelling(next(job.pieces[0].chunks([name])).column(name)[:_ROWS_FOR_IDS])
    if not spelling:
        return False
    if settings.target_kind == "text":
        job.warnings.append(
            f"{name} looks like token ids, and is read as text: it shares its vocabulary with the target. "
            "Give the text itself, and your vocabulary with data.tokenizer."
        )
        return False
    if spelling == "lists" or TOKENS_NAME.search(name):
        return True
    job.warnings.append(
        f"{name} holds only whole numbers, and is read as text. "
        f"If they are token ids, pass 'data.kinds=[{name}:tokens]'."
    )
    return False


def _own_names(job: BuildJob, wanted: Sequence[str]) -> list[str]:
    """Return the names as the data spells them."""
    present = column_names(job)
    origin = job.pieces[0].origin
    advice = _HEADER_ADVICE if origin.delimiter and not names.find(wanted, present) else ""
    found = names.require(wanted, present, origin.file, advice)
    return [found[name] for name in wanted]


def _own_name(job: BuildJob, wanted: str | None) -> str | None:
    if not wanted:
        return None
    return _own_names(job, [wanted])[0]


def _earlier_inputs(given: Preprocessor | None, targets: list[str], present: Sequence[str]) -> list[str]:
    if not given or given.target != next(iter(targets), None):
        return []
    if len(names.find(given.inputs, present)) != len(given.inputs):
        return []
    return given.inputs


def _told_kinds(
    job: BuildJob,
    chosen: Sequence[str],
    others: Sequence[str],
    labels: Sequence[str],
    target_type: type[Target],
) -> Kinds:
    """Return each possible input, with its kind where the settings give one."""
    settings = job.settings
    told = settings.kind_by_column()
    kinds = dict(zip(_own_names(job, list(told)), told.values(), strict=True))
    candidates = _own_names(job, chosen) or others
    for label in labels:
        if label in kinds and not target_type.takes_kinds:
            raise UserError(f"data.kinds names the target {label}.\nSet its kind with data.target_kind.")
        if target_type.may_be_input or settings.target_kind == "none":
            continue
        if label in candidates:
            raise UserError(
                f"{label} is both the target and one of data.inputs.\nLeave it out of data.inputs."
            )
        kinds.pop(label, None)  # the target reads its own kind
    if unused := [name for name, kind in kinds.items() if name not in candidates and kind != "ignore"]:
        job.warnings.append(f"data.kinds names {unused[0]}, which is not one of the inputs.")
    # Of several columns that the user did not choose, only those that look like data.input_kind are taken.
    usual = settings.input_kind if chosen or len(candidates) == 1 else None
    return {name: kinds.get(name, usual) for name in candidates}


def _ignored(job: BuildJob, planner: Planner, kinds: Kinds, are_chosen: bool) -> dict[str, str]:
    """Say why each of the possible inputs that are left out is left out."""
    ignored = {name: _TOLD for name, kind in kinds.items() if kind == "ignore"}
    for name, kind in kinds.items():
        if not are_chosen and kind is None and (why := planner.reason_to_ignore(name)):
            ignored[name] = why
    if len(ignored) == len(kinds):
        counters = [name for name, why in ignored.items() if why == COUNTS_ROWS]
        if len(counters) != 1:
            whys = "".join(f" {name}: {why}." for name, why in list(ignored.items())[:10])
            raise UserError(
                f"{job.pieces[0].origin.file} has no column to learn from.{whys}\n"
                "Name some with data.inputs=[a,b]."
            )
        # As in a curve over the years.
        del ignored[counters[0]]
        job.warnings.append(f"The only input, {counters[0]}, counts the rows.")
    if any(why != _TOLD for why in ignored.values()):
        job.remarks.append("data.inputs=[a,b] chooses the columns, and data.kinds=[a:category] sets a kind.")
    return ignored


def _still_fits(column: Column, kind: str | None, image_size: int | None) -> bool:
    """Whether an earlier run's column can stay.

    Its weights expect that encoding, so only a setting changes it.
    """
    resized = isinstance(column, ImageColumn) and image_size not in (None, column.size)
    return kind in (None, column.kind) and not resized


def _usual_target(job: BuildJob, present: list[str]) -> list[str]:
    """Return the target that the source has by convention, in a list of one or none."""
    origin = job.pieces[0].origin
    if present in ([IMAGE, LABEL], ["x", LABEL]):
        return [LABEL]
    if origin.target is not None and origin.target in present:
        return [origin.target]
    from_arrays = job.settings.source_function or origin.file.endswith(".npz")
    if from_arrays and job.settings.target_kind != "none":
        return [name for name in ("target", LABEL, "labels", "y") if name in present][:1]
    return []


def _require_class_folders(job: BuildJob, present: Sequence[str]) -> None:
    settings = job.settings
    origin = job.pieces[0].origin
    if origin.target not in (None, *present) and settings.target_kind != "none" and not settings.transform:
        raise UserError(
            f"The files in {origin.file} lie in no class folders, and no table gives their "
            "labels. Folders such as train and test are splits.\n"
            "Put each class in a folder of its own, as in train/cat and train/dog, or put a table of file "
            "names and labels beside them."
        )


def _require_target(
    job: BuildJob, targets: list[str], target_type: type[Target], present: Sequence[str]
) -> None:
    settings = job.settings
    kind = settings.target_kind
    # Pairs that all belong together need no labels.
    are_pairs = kind == "class" and settings.input_kind == "text" and len(settings.inputs or ()) == 2
    if not targets and kind != "none" and not are_pairs:
        columns = listed([name[:40] for name in present], 20)
        raise UserError(
            f"Name the column to predict with data.target. {job.pieces[0].origin.file} has: {columns}."
        )
    if len(targets) > 1 and not target_type.takes_several_columns:
        raise UserError(f"A target of the kind {kind} is one column.\nName one in data.target.")


def _require_everywhere(job: BuildJob, wanted: Sequence[str]) -> None:
    advice = "Every file needs the columns in use. Name only those that have them, as in data.path=train.csv."
    for origin, columns in {piece.origin: piece.columns for piece in job.pieces}.items():
        if not origin.sparse:
            names.require(wanted, columns, origin.file, advice)


def _survey(piece: CountedPiece, columns: Sequence[str]) -> dict[str, Evidence]:
    total = {name: Evidence() for name in columns}
    for chunk in piece.chunks(columns):
        for name in columns:
            total[name] += gather(chunk, name)
    return total
