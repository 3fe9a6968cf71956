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
from orchestrator.data.build.job import BEYOND_LIMIT, Job, Workers
from orchestrator.data.build.leaks import row_warnings
from orchestrator.data.build.linked_images import link_images
from orchestrator.data.build.plan import plan_columns
from orchestrator.data.build.read import read_pieces, run_transform
from orchestrator.data.build.split import split_rows
from orchestrator.data.build.wide import join_wide_pieces
from orchestrator.data.build.write import write_store
from orchestrator.data.cache import cache
from orchestrator.data.columns.preprocessor import Preprocessor
from orchestrator.data.columns.target import Target
from orchestrator.data.columns.text import TextColumn, Tokenizer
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
class Order:
    """What to build, and where."""

    source: Source
    given: Preprocessor | None
    recipe: dict[str, Any]
    folder: Path
    started: float
    preset: Preset | None = None


def build(order: Order, workers: Workers, own: Parts | None = None, call: SourceCall | None = None) -> None:
    """`own` are the rows of the user's function, and come from `call` unless they are only a sample."""
    settings = order.source.settings
    job = Job(settings, order.folder, workers, _read_options(settings, order.given))
    try:
        _run_passes(job, order, own, call)
    except (UnicodeDecodeError, pa.ArrowInvalid):
        for chunk in (chunk for piece in job.pieces for chunk in piece.chunks()):
            chunk.require_utf8()
        raise


def _run_passes(job: Job, order: Order, own: Parts | None, call: SourceCall | None) -> None:
    source, given, settings = order.source, order.given, job.settings
    # A second call of the user's function may give other rows than those of a build that was killed.
    _clear(job, keep_pieces=own is None)
    vocabulary = given.tokenizer if given else None
    if vocabulary is None and not order.preset and (model_file := settings.tokenizer_file()):
        vocabulary = Tokenizer.read(model_file)
    parts = source.parts(job.options, job.work / "scratch", job.findings, own)
    read_pieces(job, parts, sum(size for size, _, _ in source.states), stage_all=own is not None)
    fingerprint = source.fingerprint if own is None else _staged_fingerprint(job)
    transform = run_transform(job, settings.transform) if settings.transform else None
    join_wide_pieces(job)
    plan, preset = plan_columns(job, given), order.preset
    if preset:
        plan, preset = for_encoder(plan, preset, settings)
        vocabulary = preset.tokenizer
    is_sample = own is not None and call is None
    split = partial(split_rows, job, plan.target, plan.group, given, is_sample=is_sample)
    texts = {column.name for column in (*plan.inputs, plan.target) if isinstance(column, TextColumn)}
    target = job.workers.start_during(split) if len(job.roles) * len(texts) >= TEXTS_WORTH_RAY else split()
    target = with_labels(job, target) if isinstance(target, Target) else target
    columns = [*plan.inputs, *filter(None, [target, plan.weight])]
    images = link_images(job, columns, source.all_files if own is None else [])
    if images:
        fingerprint = digest_of([fingerprint, images.digest])
    job.remarks.extend(call.remarks() if call else [])
    own_code = _own_code(job, source, call)
    without_side_files = fingerprint
    if settings.transform:
        # The step's output is not hashed, so what it reads has to tell one run's data from another's.
        files = own_code.files[settings.transform]
        if files.paths or files.named or order.recipe["reads"]:
            fingerprint = digest_of([fingerprint, files.digest, order.recipe["reads"]])
    columns = fit_columns(job, columns, plan, vocabulary)
    weight = columns.pop() if plan.weight else None
    target = columns.pop() if target else None
    target = target.aligned_with(columns) if isinstance(target, Target) else target
    options = replace(job.options, guesses=job.findings.guesses)
    skips = settings.on_bad_row == "skip"
    preprocessor = Preprocessor(columns, target, options, transform, skips, weight, preset)
    validation = write_store(job, preprocessor, fingerprint)
    if preset and preset.tokenizer and (given or not is_sample):
        # An earlier run's weights have a row for each of its own tokens.
        earlier = given.preset if given else None
        tokens = earlier.trained_tokens if earlier else tokens_in_training(job.folder, preprocessor)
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
    _finish(job, order, plan.ignored, [without_side_files, fingerprint], validation)


def _own_code(job: Job, source: Source, call: SourceCall | None) -> OwnCode:
    rows, is_random = (call.digest(), call.is_random()) if call else (None, False)
    seen = {call.function: call.seen} if call else {}
    if step := job.settings.transform:
        seen[step] = job.seen_by_step
    files = {name: SideFiles.of(name, seen[name], source.all_files, job.folder.parent) for name in seen}
    return OwnCode(files, rows, is_random)


def _read_options(settings: DataSettings, given: Preprocessor | None) -> ReadOptions:
    """An earlier run keeps the encodings that it guessed, and the structs that it took whole."""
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
    job: Job, order: Order, ignored: dict[str, str], fingerprints: list[str], validation: str
) -> None:
    """`fingerprints` are those of the files, without and with the side files of the preparation step."""
    if job.set_aside:
        job.bad_rows_file.replace(job.folder / SET_ASIDE_FILE)
    beyond_limit = int((job.roles == BEYOND_LIMIT).sum())
    if beyond_limit:
        job.remarks.append(f"data.limit keeps {job.settings.limit:,} rows of each split that the source has.")
    shutil.rmtree(job.work, ignore_errors=True)
    seconds = time.monotonic() - order.started
    remarks = list(dict.fromkeys(job.remarks))
    layout, left_out = ". ".join(job.findings.layouts), job.findings.left_out[:_MOST_LEFT_OUT]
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


def _with_layout(fingerprint: str, job: Job, source: Source) -> str:
    """Add what the names of the user's files decided. A lone file's name decides nothing."""
    settings = source.settings
    locations = {"train": settings.path, "validation": settings.validation_path, "test": settings.test_path}
    has_several = any(locations[role] and len(files) > 1 for role, files in source.files.items())
    if has_several and job.findings.decisions:
        return digest_of([fingerprint, job.findings.decisions])
    return fingerprint


def _staged_fingerprint(job: Job) -> str:
    """The bytes of a user's function are the rows that it gave."""
    paths = [piece.path for piece in job.pieces if isinstance(piece, StagedPiece)]
    digests = [file_digest(File(path, path.name)) for path in paths]
    return digest_of([np.bincount(job.roles).tolist(), digests])


def _clear(job: Job, keep_pieces: bool) -> None:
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
