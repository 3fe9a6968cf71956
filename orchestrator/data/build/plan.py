"""Chooses the columns and their kinds, from the settings and from a survey of the cells."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from orchestrator.config.data import SEVERAL
from orchestrator.data.build.job import Job
from orchestrator.data.build.labels import drop_unlabelled_test, with_class_names
from orchestrator.data.columns.base import Column
from orchestrator.data.columns.evidence import Evidence, gather
from orchestrator.data.columns.images import ImageColumn
from orchestrator.data.columns.kinds import COUNTS_ROWS, TOKENS_NAME, Planner
from orchestrator.data.columns.labels import ClassTarget
from orchestrator.data.columns.lists import id_spelling
from orchestrator.data.columns.numeric import NumberTarget, Standardised
from orchestrator.data.columns.preprocessor import Preprocessor
from orchestrator.data.columns.target import Target
from orchestrator.data.columns.target_types import TARGET_TYPES
from orchestrator.data.columns.text import TextColumn
from orchestrator.data.columns.weight import WeightColumn
from orchestrator.data.read.sources.source import user_function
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
class Plan:
    """The columns named in `settled` come fitted from an earlier run. `rescaled` ones are scaled anew."""

    inputs: list[Column]
    target: Column | None
    group: str | None
    ignored: dict[str, str]
    settled: set[str]
    rescaled: set[str]
    weight: Column | None = None


def column_names(job: Job) -> list[str]:
    """Those of the first file, and those that only later rows of a JSON file have."""
    found = {
        name: None
        for piece in job.pieces
        if piece is job.pieces[0] or piece.origin.sparse
        for name in piece.columns
    }
    return list(found)


def survey(job: Job, columns: Sequence[str]) -> dict[str, Evidence]:
    total = {name: Evidence() for name in columns}
    calls = [(piece, columns) for piece in job.pieces] if columns else []
    for part in job.run("Finding the columns' kinds", _survey, calls):
        total = {name: total[name] + part[name] for name in columns}
    return total


def plan_columns(job: Job, given: Preprocessor | None) -> Plan:
    settings, present = job.settings, column_names(job)
    _require_class_folders(job, present)
    labels = _own_names(job, settings.targets) or list(filter(None, [_usual_target(job, present)]))
    targets = [] if settings.target_kind == "none" else labels
    target, target_type = next(iter(targets), None), TARGET_TYPES.get(settings.kind_of_target)
    weight = _own_names(job, [settings.weight])[0] if settings.weight else None
    group = _own_names(job, [settings.group])[0] if settings.group else None
    _require_target(job, target, present)
    if targets[1:] and not (target_type and target_type.takes_several_columns):
        raise UserError(
            f"A target of the kind {settings.target_kind} is one column.\nName one in data.target."
        )
    if target:
        drop_unlabelled_test(job, targets)
    chosen = settings.inputs or _earlier_inputs(given, target, present)
    kinds = _told_kinds(
        job, chosen, [name for name in present if name not in (*labels, group, weight)], labels
    )
    if target_type:
        offered, kinds = kinds, target_type.input_kinds(targets, kinds)
        if unused := [name for name in offered if name not in kinds]:
            job.remarks.append(f"Not used for a target of this kind: {listed(unused, 10)}.")
    ignored = {name: _TOLD for name, kind in kinds.items() if kind == "ignore"}
    possible = [name for name in kinds if name not in ignored]
    _require_everywhere(job, [*possible, *targets, *filter(None, [group, weight])])
    surveyed = [name for name, kind in kinds.items() if kind not in _KINDS_WITHOUT_SURVEY]
    if settings.target_kind == "number" or (target_type and target_type.needs_survey):
        surveyed += targets
    surveyed = list(dict.fromkeys([*surveyed, *filter(None, [weight])]))
    planner = Planner(survey(job, surveyed), settings)
    if not chosen:
        ignored |= {
            name: why
            for name, kind in kinds.items()
            if kind is None and (why := planner.reason_to_ignore(name))
        }
    counters = [name for name, why in ignored.items() if why == COUNTS_ROWS]
    if len(ignored) == len(kinds) and len(counters) == 1:
        # As in a curve over the years.
        del ignored[counters[0]]
        job.warnings.append(f"The only input, {counters[0]}, counts the rows.")
    _report_ignored(job, ignored, len(kinds))

    earlier = {names.folded(column.name): column for column in given.columns} if given else {}
    inputs, settled = [], set()
    for name, kind in kinds.items():
        if name in ignored:
            continue
        column = earlier.get(names.folded(name))
        was_text = column and column.kind == "text"
        if (kind or planner.kind(name)) == "text" and not was_text and _holds_ids(job, name):
            kind = "tokens"
        if column and _still_fits(column, kind, settings.image_size):
            # Text shares only its vocabulary with the earlier run, and is cut where the settings say.
            kept = planner.column(name, "text") if column.kind == "text" else replace(column, name=name)
            inputs.append(kept)
            settled.add(name)
            continue
        if kind is None and (remark := planner.remark(name)):
            job.warnings.append(remark)
        inputs.append(planner.column(name, kind or planner.kind(name)))
    scaled = given.target_column if given else None
    target_column: Column | None
    if target_type:
        target_column = _kept_or(target_type.planned(targets, inputs, planner), scaled)
        inputs = target_column.input_columns(inputs)
        if target_column is scaled and scaled.measured and not settings.refit_scaling:
            settled.add(scaled.name)
    else:
        target_column = _target_column(job, planner, target) if target else None
    if isinstance(scaled, NumberTarget) and isinstance(target_column, NumberTarget) and scaled.name == target:
        target_column = scaled
        settled.add(scaled.name)
    rescaled = set[str]()
    if settings.refit_scaling:
        rescaled = settled & {
            column.name for column in (*inputs, target_column) if isinstance(column, Standardised)
        }
    weight_column = WeightColumn(weight, planner.decimal(weight)) if weight else None
    return Plan(inputs, target_column, group, ignored, settled, rescaled, weight_column)


def _kept_or(planned: Target, earlier: Column | None) -> Target:
    """An earlier run's weights expect its labels and its scaling."""
    return earlier if isinstance(earlier, Target) and planned.is_like(earlier) else planned


def _holds_ids(job: Job, name: str) -> bool:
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


def _own_names(job: Job, wanted: Sequence[str]) -> list[str]:
    """The names as the data spells them."""
    present, origin = column_names(job), job.pieces[0].origin
    advice = _HEADER_ADVICE if origin.delimiter and not names.find(wanted, present) else ""
    found = names.require(wanted, present, origin.file, advice)
    return [found[name] for name in wanted]


def _earlier_inputs(given: Preprocessor | None, target: str | None, present: Sequence[str]) -> list[str]:
    if given and given.target == target and len(names.find(given.inputs, present)) == len(given.inputs):
        return given.inputs
    return []


def _told_kinds(
    job: Job, chosen: Sequence[str], others: Sequence[str], labels: Sequence[str]
) -> dict[str, str | None]:
    """Each possible input, with its kind where the settings give one."""
    settings = job.settings
    told = settings.kind_by_column()
    kinds = dict(zip(_own_names(job, list(told)), told.values(), strict=True))
    candidates = _own_names(job, chosen) if chosen else others
    target_type = TARGET_TYPES.get(settings.kind_of_target)
    may_be_input = target_type.may_be_input if target_type else settings.target_kind in ("text", "none")
    for label in labels:
        if settings.kind_of_target == SEVERAL:
            kinds.pop(label, None)  # each of several targets has its kind there
        if label in kinds and not (target_type and may_be_input):
            raise UserError(f"data.kinds names the target {label}.\nSet its kind with data.target_kind.")
        if label in candidates and not may_be_input:
            raise UserError(
                f"{label} is both the target and one of data.inputs.\nLeave it out of data.inputs."
            )
    if unused := [name for name, kind in kinds.items() if name not in candidates and kind != "ignore"]:
        job.warnings.append(f"data.kinds names {unused[0]}, which is not one of the inputs.")
    # Of several columns that the user did not choose, only those that look like data.input_kind are taken.
    usual = settings.input_kind if chosen or len(candidates) == 1 else None
    return {name: kinds.get(name, usual) for name in candidates}


def _report_ignored(job: Job, ignored: dict[str, str], candidates: int) -> None:
    if len(ignored) == candidates:
        whys = "".join(f" {name}: {why}." for name, why in list(ignored.items())[:10])
        raise UserError(
            f"{job.pieces[0].origin.file} has no column to learn from.{whys}\n"
            "Name some with data.inputs=[a,b]."
        )
    if any(why != _TOLD for why in ignored.values()):
        job.remarks.append("data.inputs=[a,b] chooses the columns, and data.kinds=[a:category] sets a kind.")


def _still_fits(column: Column, kind: str | None, image_size: int | None) -> bool:
    """An earlier run's weights expect that encoding, so it stays unless the settings say otherwise."""
    resized = isinstance(column, ImageColumn) and image_size not in (None, column.size)
    return kind in (None, column.kind) and not resized


def _usual_target(job: Job, present: Sequence[str]) -> str | None:
    if list(present) in ([IMAGE, LABEL], ["x", LABEL]):
        return LABEL
    if (declared := job.pieces[0].origin.target) in present:
        return declared
    from_arrays = user_function(job.settings) or job.pieces[0].origin.file.endswith(".npz")
    if from_arrays and job.settings.target_kind != "none":
        return next((name for name in ("target", LABEL, "labels", "y") if name in present), None)
    return None


def _require_class_folders(job: Job, present: Sequence[str]) -> None:
    settings, origin = job.settings, job.pieces[0].origin
    if origin.target not in (None, *present) and settings.target_kind != "none" and not settings.transform:
        raise UserError(
            f"The files in {origin.file} lie in no class folders, and no table gives their "
            "labels. Folders such as train and test are splits.\n"
            "Put each class in a folder of its own, as in train/cat and train/dog, or put a table of file "
            "names and labels beside them."
        )


def _require_target(job: Job, target: str | None, present: Sequence[str]) -> None:
    settings = job.settings
    # Pairs that all belong together need no labels.
    pairs = (
        settings.target_kind == "class" and settings.input_kind == "text" and len(settings.inputs or ()) == 2
    )
    if target is None and settings.target_kind != "none" and not pairs:
        columns = listed([name[:40] for name in present], 20)
        raise UserError(
            f"Name the column to predict with data.target. {job.pieces[0].origin.file} has: {columns}."
        )


def _require_everywhere(job: Job, wanted: Sequence[str]) -> None:
    advice = "Every file needs the columns in use. Name only those that have them, as in data.path=train.csv."
    for origin, columns in {piece.origin: piece.columns for piece in job.pieces}.items():
        if not origin.sparse:
            names.require(wanted, columns, origin.file, advice)


def _target_column(job: Job, planner: Planner, name: str) -> Column:
    settings = planner.settings
    if settings.target_kind == "number":
        return planner.number_target(name)
    if settings.target_kind == "text":
        return TextColumn(name, settings.token_limit, is_target=True)
    target = ClassTarget(name, fold_case=settings.fold_case, typed=True)
    return target if settings.transform else with_class_names(job, target)


def _survey(piece: CountedPiece, columns: Sequence[str]) -> dict[str, Evidence]:
    total = {name: Evidence() for name in columns}
    for chunk in piece.chunks(columns):
        total = {name: total[name] + gather(chunk, name) for name in columns}
    return total
