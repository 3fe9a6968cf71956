"""One build of a store, pass by pass. The caller holds the store's lock."""

import shutil
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from orchestrator.config.data import DataSettings
from orchestrator.data.build.encoder_inputs import for_encoder, tokens_in_training
from orchestrator.data.build.fit import fit_columns, with_labels
from orchestrator.data.build.job import BEYOND_LIMIT, BuildJob, Workers
from orchestrator.data.build.leaks import row_warnings
from orchestrator.data.build.linked_images import link_images
from orchestrator.data.build.plan import ColumnPlan, plan_columns
from orchestrator.data.build.read import read_pieces, run_transform
from orchestrator.data.build.split import split_rows
from orchestrator.data.build.wide import join_wide_pieces
from orchestrator.data.build.write import write_store
from orchestrator.data.cache import cache
from orchestrator.data.columns.preprocessor import Preprocessor
from orchestrator.data.columns.target import Target
from orchestrator.data.columns.text import AnyTokenizer, TextColumn, Tokenizer
from orchestrator.data.dataset import SET_ASIDE_FILE, Report, rows_digest
from orchestrator.data.presets.preset import Preset
from orchestrator.data.read.sources.files import File
from orchestrator.data.read.sources.fingerprint import digest_of, file_digest, file_states
from orchestrator.data.read.sources.function_call import SourceCall
from orchestrator.data.read.sources.layouts.listing import Parts
from orchestrator.data.read.sources.side_files import OwnCode, SideFiles
from orchestrator.data.read.sources.source import Source
from orchestrator.data.read.tables.pieces import ReadOptions, StagedPiece
from orchestrator.errors import UserError
from orchestrator.files import UNFINISHED_SUFFIX, sync_folder, unfinished_name, write_versioned

# Tokenising this many will need Ray, which can start during the first pass.
TEXTS_WORTH_RAY = 2_000_000
_MOST_LEFT_OUT = 100


@dataclass(frozen=True)
class BuildRequest:
    """What to build, and where."""

    source: Source
    given: Preprocessor | None
    recipe: dict[str, Any]
    folder: Path
    started: float
    preset: Preset | None = None


def build(
    order: BuildRequest, workers: Workers, own: Parts | None = None, call: SourceCall | None = None
) -> None:
    """Build the store.

    `own` are the rows of the user's function, and come from `call` unless they are only a sample.
    """
    settings = order.source.settings
    job = BuildJob(settings, order.folder, workers, _read_options(settings, order.given))
    try:
        _run_passes(job, order, own, call)
    except (UnicodeDecodeError, pa.ArrowInvalid):
        for piece in job.pieces:
            for chunk in piece.chunks():
                chunk.require_utf8()
        raise


def _run_passes(job: BuildJob, order: BuildRequest, own: Parts | None, call: SourceCall | None) -> None:
    source = order.source
    given = order.given
    settings = job.settings
    # A second call of the user's function may give other rows than those of a build that was killed.
    _clear(job, keep_pieces=own is None)
    vocabulary = _given_vocabulary(order)

    parts = source.parts(job.options, job.work / "scratch", job.findings, own)
    read_pieces(job, parts, sum(size for size, _, _ in source.states), stage_all=own is not None)
    if own is None:
        fingerprint = source.fingerprint
        fingerprinted = source.all_files
    else:
        fingerprint = _staged_fingerprint(job)
        fingerprinted = []
    transform = None
    if settings.transform:
        transform = run_transform(job, settings.transform)
    join_wide_pieces(job)

    plan = plan_columns(job, given)
    preset = order.preset
    if preset:
        plan, preset = for_encoder(plan, preset, settings)
        vocabulary = preset.tokenizer
    is_sample = own is not None and call is None
    target = _split(job, plan, given, is_sample)
    columns = [*plan.inputs, *filter(None, [target, plan.weight])]
    images = link_images(job, columns, fingerprinted)
    if images:
        fingerprint = digest_of([fingerprint, images.digest])
    own_code = _own_code(job, source, call)
    fingerprints = [fingerprint, _with_side_files(fingerprint, order, own_code)]

    fitted: list[Any] = fit_columns(job, columns, plan.inherited, vocabulary)
    weight = fitted.pop() if plan.weight else None
    if target:
        target = fitted.pop().aligned_with(fitted)
    options = replace(job.options, guesses=job.findings.guesses)
    skips = settings.on_bad_row == "skip"
    preprocessor = Preprocessor(fitted, target, options, transform, skips, weight, preset)

    validation = write_store(job, preprocessor, fingerprints[-1])
    if preset and preset.tokenizer and (given or not is_sample):
        if given and given.preset:
            # An earlier run's weights have a row for each of its own tokens.
            tokens = given.preset.trained_tokens
        else:
            tokens = tokens_in_training(job.folder, preprocessor)
        preprocessor = replace(preprocessor, preset=replace(preset, trained_tokens=tokens))
    job.warnings.extend(row_warnings(job.folder, preprocessor))
    if file_states(source.all_files) != source.states or (images and images.have_changed(job.folder.parent)):
        cache.discard(job.folder)
        raise UserError(
            "The data changed while it was being prepared.\nRun the command again once it is complete."
        )
    preprocessor.save(job.folder)
    if images:
        images.save(job.folder)
    if own_code.files:
        own_code.save(job.folder)
    _finish(job, order, plan.ignored, fingerprints, validation)


def _given_vocabulary(order: BuildRequest) -> AnyTokenizer | None:
    if order.given and order.given.tokenizer:
        return order.given.tokenizer
    if not order.preset and (model_file := order.source.settings.tokenizer_file()):
        return Tokenizer.read(model_file)
    return None


def _split(job: BuildJob, plan: ColumnPlan, given: Preprocessor | None, is_sample: bool) -> Target | None:
    """Draw the splits, and return the target with its labels."""
    split = partial(split_rows, job, plan, given, is_sample)
    texts = {column.name for column in (*plan.inputs, plan.target) if isinstance(column, TextColumn)}
    if len(job.roles) * len(texts) >= TEXTS_WORTH_RAY:
        target = job.workers.start_during(split)
    else:
        target = split()
    if target and target.counts_labels:
        return with_labels(job, target)
    return target


def _with_side_files(fingerprint: str, order: BuildRequest, own_code: OwnCode) -> str:
    """Add what the preparation step reads. Its output is not hashed, so only that tells data apart."""
    if step := order.source.settings.transform:
        files = own_code.files[step]
        if files.paths or files.named or order.recipe["reads"]:
            return digest_of([fingerprint, files.digest, order.recipe["reads"]])
    return fingerprint


def _own_code(job: BuildJob, source: Source, call: SourceCall | None) -> OwnCode:
    rows = None
    is_random = False
    seen = {}
    if call:
        job.remarks.extend(call.remarks())
        rows = call.digest()
        is_random = call.is_random()
        seen[call.function] = call.seen
    if step := job.settings.transform:
        seen[step] = job.seen_by_step
    files = {name: SideFiles.of(name, seen[name], source.all_files, job.folder.parent) for name in seen}
    return OwnCode(files, rows, is_random)


def _read_options(settings: DataSettings, given: Preprocessor | None) -> ReadOptions:
    """Choose how files are read.

    An earlier run keeps the encodings that it guessed, and the structs that it took whole.
    """
    earlier = given.reading if given else ReadOptions()
    has_struct_inputs = given is not None and earlier.keeps_structs and not given.transform
    return ReadOptions(
        wanted=[
            *(settings.inputs or ()),
            *settings.targets,
            *filter(None, [settings.weight, settings.group]),
        ],
        target=next(iter(settings.targets), None),
        target_kind=settings.target_kind,
        columns=settings.columns,
        encoding=settings.encoding,
        delimiter=settings.delimiter,
        quoted=settings.quoted,
        sheet=settings.sheet,
        comment=settings.comment,
        keeps_structs=bool(settings.transform) or has_struct_inputs,
        guesses=earlier.guesses,
    )


def _finish(
    job: BuildJob, order: BuildRequest, ignored: dict[str, str], fingerprints: list[str], validation: str
) -> None:
    """Write the manifest.

    `fingerprints` are those of the files, without and with the side files of the preparation step.
    """
    if job.set_aside:
        job.bad_rows_file.replace(job.folder / SET_ASIDE_FILE)
    beyond_limit = int((job.roles == BEYOND_LIMIT).sum())
    if beyond_limit:
        job.remarks.append(f"data.limit keeps {job.settings.limit:,} rows of each split that the source has.")
    shutil.rmtree(job.work, ignore_errors=True)
    seconds = time.monotonic() - order.started
    remarks = list(dict.fromkeys(job.remarks))
    layout = ". ".join(job.findings.layouts)
    left_out = job.findings.left_out[:_MOST_LEFT_OUT]
    report = Report(
        job.rows_read, job.set_aside, beyond_limit, seconds, ignored, remarks, job.warnings, layout, left_out
    )
    sizes = {
        path.name: path.stat().st_size
        for path in job.folder.iterdir()
        if path.is_file() and path.name != SET_ASIDE_FILE
    }
    content = fingerprints[-1]
    validations = {each: digest_of([each, validation]) for each in fingerprints}
    manifest = {
        "fingerprint": _with_layout(content, job, order.source),
        "content_fingerprint": content,
        "validation_fingerprint": validations[content],
        "partial_fingerprints": validations,
        "rows_digest": rows_digest(job.folder, sizes),
        "recipe": order.recipe,
        "report": asdict(report),
        "sizes": sizes,
    }
    # The manifest comes last, after all that it vouches for is on the disk.
    sync_folder(job.folder)
    write_versioned(job.folder / cache.MANIFEST, cache.FORMAT, manifest)


def _with_layout(fingerprint: str, job: BuildJob, source: Source) -> str:
    """Add what the names of the user's files decided. A lone file's name decides nothing."""
    settings = source.settings
    locations = {"train": settings.path, "validation": settings.validation_path, "test": settings.test_path}
    has_several = any(locations[role] and len(files) > 1 for role, files in source.files.items())
    if has_several and job.findings.decisions:
        return digest_of([fingerprint, job.findings.decisions])
    return fingerprint


def _staged_fingerprint(job: BuildJob) -> str:
    """Hash the rows that a user's function gave, as it has no files to hash."""
    paths = [piece.path for piece in job.pieces if isinstance(piece, StagedPiece)]
    digests = [file_digest(File(path, path.name)) for path in paths]
    return digest_of([np.bincount(job.roles).tolist(), digests])


def _clear(job: BuildJob, keep_pieces: bool) -> None:
    """Remove all that an earlier build left, but for the pieces that it finished."""
    (job.folder / cache.MANIFEST).unlink(missing_ok=True)
    job.work.mkdir(parents=True, exist_ok=True)
    leftovers = [path for path in job.folder.iterdir() if path != job.work or not keep_pieces]
    leftovers += [job.bad_rows_file, job.work / "scratch", *job.work.rglob(f".*{UNFINISHED_SUFFIX}")]
    for path in leftovers:
        with suppress(FileNotFoundError):
            if path.is_dir():
                # Renamed first, so that a worker of the killed build cannot present half of it as finished.
                shutil.rmtree(path.replace(unfinished_name(path)), ignore_errors=True)
            else:
                path.unlink()
    (job.work / "scratch").mkdir(parents=True)
