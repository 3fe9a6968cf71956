"""Chooses the columns and their kinds, from the settings and from a survey of the cells."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from orchestrator.data import names
from orchestrator.data.arrays import IMAGE, LABEL
from orchestrator.data.building.job import Job
from orchestrator.data.columns.base import Column
from orchestrator.data.columns.evidence import Evidence, gather
from orchestrator.data.columns.images import ImageColumn
from orchestrator.data.columns.kinds import Planner
from orchestrator.data.columns.labels import ClassTarget
from orchestrator.data.columns.numeric import NumberTarget
from orchestrator.data.columns.text import TextColumn
from orchestrator.data.pieces import Counted
from orchestrator.data.preprocessor import Preprocessor
from orchestrator.data.sources import user_function
from orchestrator.errors import UserError

_KINDS_WITHOUT_SURVEY = ("text", "category", "tokens")
_HEADER_ADVICE = "If the file has no header, name its columns with data.columns=[a,b,...]."


@dataclass(frozen=True)
class Plan:
    """Columns that are `settled` come fitted from an earlier run."""

    inputs: list[Column]
    target: Column | None
    group: str | None
    ignored: dict[str, str]
    settled: list[Column]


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
    for part in job.run(
        "Finding the columns' kinds", _survey, [(piece, columns) for piece in job.pieces if columns]
    ):
        total = {name: total[name] + part[name] for name in columns}
    return total


def plan(job: Job, given: Preprocessor | None) -> Plan:
    settings, present = job.settings, column_names(job)
    file = job.pieces[0].origin.file

    def own_names(wanted: Sequence[str]) -> list[str]:
        advice = _HEADER_ADVICE if job.pieces[0].origin.delimiter and not names.find(wanted, present) else ""
        found = names.require(wanted, present, file, advice)
        return [found[name] for name in wanted]

    label = own_names([settings.target])[0] if settings.target else _usual_target(job, present)
    target = None if settings.target_kind == "none" else label
    group = own_names([settings.group])[0] if settings.group else None
    told = settings.kind_by_column()
    kinds = dict(zip(own_names(list(told)), told.values(), strict=True))
    _require_target(job, target, present)
    if label in kinds:
        raise UserError(f"data.kinds names the target {label}. Its kind is set with data.target_kind.")
    chosen = settings.inputs
    if (
        not chosen
        and given
        and len(names.find(given.inputs, present)) == len(given.inputs)
        and given.target == target
    ):
        chosen = given.inputs
    candidates = (
        list(dict.fromkeys(own_names(chosen))) if chosen else [n for n in present if n not in (label, group)]
    )
    if target in candidates and settings.target_kind != "text":
        raise UserError(f"{target} is both the target and one of data.inputs. Leave it out of data.inputs.")
    ignored = {name: "data.kinds says so" for name in candidates if kinds.get(name) == "ignore"}
    candidates = [name for name in candidates if name not in ignored]
    # Of the columns that the user did not choose, only those that look like this kind are taken for it.
    forced = (
        dict.fromkeys(candidates, settings.input_kind) | kinds if chosen or len(candidates) == 1 else kinds
    )
    surveyed = [name for name in candidates if forced.get(name) not in _KINDS_WITHOUT_SURVEY]
    surveyed += [target] if target and settings.target_kind == "number" else []
    _require_everywhere(job, [*candidates, *filter(None, [target, group])])
    planner = Planner(survey(job, surveyed), settings)

    inputs, settled = [], []
    for name in candidates:
        kind = forced.get(name)
        if kind is None and not chosen and (why := planner.reason_to_ignore(name, settings.input_kind)):
            ignored[name] = why
            continue
        if earlier := _earlier_column(given, name, kind, settings.image_size):
            settled.append(earlier)
        elif kind is None and (remark := planner.remark(name)):
            job.warnings.append(remark)
        inputs.append(earlier or planner.column(name, kind or planner.kind(name)))
    if not inputs:
        whys = "; ".join(f"{name}: {why}" for name, why in ignored.items())
        raise UserError(
            f"{file} has no column to learn from{f' ({whys})' * bool(whys)}.\n"
            "Name some with data.inputs=[a,b]."
        )
    if any(why != "data.kinds says so" for why in ignored.values()):
        job.remarks.append("data.inputs=[a,b] chooses the columns, and data.kinds=[a:category] sets a kind.")
    target_column = _target_column(planner, target) if target else None
    if (
        isinstance(target_column, NumberTarget)
        and given
        and isinstance(given.target_column, NumberTarget)
        and given.target == target
    ):
        target_column = given.target_column
        settled.append(target_column)
    return Plan(inputs, target_column, group, ignored, settled)


def _earlier_column(
    given: Preprocessor | None, name: str, kind: str | None, size: int | None
) -> Column | None:
    """An earlier run's column, whose weights expect that very encoding. Text only shares its vocabulary."""
    for column in given.columns if given else ():
        if names.folded(column.name) == names.folded(name) and kind in (None, column.kind):
            resized = isinstance(column, ImageColumn) and size not in (None, column.size)
            return None if resized or column.kind == "text" else replace(column, name=name)
    return None


def _usual_target(job: Job, present: Sequence[str]) -> str | None:
    if list(present) in ([IMAGE, LABEL], ["x", LABEL]):
        return LABEL
    if job.settings.target_kind != "none" and (
        user_function(job.settings) or job.pieces[0].origin.file.endswith(".npz")
    ):
        return next((name for name in ("target", LABEL, "labels", "y") if name in present), None)
    return None


def _require_target(job: Job, target: str | None, present: Sequence[str]) -> None:
    settings = job.settings
    # Pairs that all belong together need no labels.
    pairs = (
        settings.target_kind == "class" and settings.input_kind == "text" and len(settings.inputs or ()) == 2
    )
    if target is None and settings.target_kind != "none" and not pairs:
        listed = ", ".join(name[:40] for name in present[:20]) + ", ..." * (len(present) > 20)
        raise UserError(
            f"Name the column to predict with data.target. {job.pieces[0].origin.file} has: {listed}."
        )


def _require_everywhere(job: Job, wanted: Sequence[str]) -> None:
    advice = "Every file needs the columns in use. Name only those that have them, as in data.path=train.csv."
    for origin, columns in {piece.origin: piece.columns for piece in job.pieces}.items():
        if not origin.sparse:
            names.require(wanted, columns, origin.file, advice)


def _target_column(planner: Planner, name: str) -> Column:
    settings = planner.settings
    if settings.target_kind == "number":
        return planner.number_target(name)
    if settings.target_kind == "text":
        return TextColumn(name, settings.max_tokens, is_target=True)
    return ClassTarget(name, fold_case=settings.fold_case)


def _survey(piece: Counted, columns: Sequence[str]) -> dict[str, Evidence]:
    total = {name: Evidence() for name in columns}
    for chunk in piece.chunks(columns):
        total = {name: total[name] + gather(chunk, name) for name in columns}
    return total
