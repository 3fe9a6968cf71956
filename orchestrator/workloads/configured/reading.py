"""Keep a run from going on with data that this release reads otherwise than the one that trained it.

A run records a digest of its encoded rows, and a hash of the code that read them. Files are always read by
today's rules, and the rows are then compared. So a change to a reader needs no version and no code here.
"""

import contextlib
import functools
import json
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from orchestrator.config.identity import LENGTH_KEYS
from orchestrator.config.schema import Config
from orchestrator.data.batches import Batches
from orchestrator.data.cache import cache
from orchestrator.data.columns.numeric import Standardised
from orchestrator.data.columns.preprocessor import Preprocessor
from orchestrator.data.dataset import Dataset, rows_digest
from orchestrator.data.negatives import with_negatives
from orchestrator.data.prepare import prepare
from orchestrator.errors import UserError
from orchestrator.inference.model_files import PREPROCESSOR
from orchestrator.store.checkpoints.folder import load_choice
from orchestrator.store.tracking import tags
from orchestrator.store.tracking.artifacts import fetch
from orchestrator.store.tracking.store import RunInfo, Store

_OTHER_VALUES = "its rows have other values"


def reading_tags(dataset: Dataset) -> dict[str, str]:
    reading = {
        "files": dataset.content_fingerprint,
        "reader": cache.own_code_hash(),
        "rows": dataset.rows_digest,
    }
    return {tags.VALIDATION_FINGERPRINT: dataset.validation_fingerprint, tags.READING: json.dumps(reading)}


def has_other_reader(run: RunInfo) -> bool:
    return _reading_of(run).get("reader") != cache.own_code_hash()


def has_other_rows(run: RunInfo, dataset: Dataset) -> bool:
    """Return whether the run has recorded other rows, which a library or the user's code may cause."""
    return _reading_of(run).get("rows", dataset.rows_digest) != dataset.rows_digest


def with_recorded_fingerprint(dataset: Dataset, runs: Iterable[RunInfo]) -> Dataset:
    """Give the data the fingerprint that one of the runs has recorded for the same files."""
    for run in runs:
        # A sweep lists the data of all its trials.
        recorded = run.tags.get(tags.DATA_FINGERPRINT, "").split(",")
        if known := dataset.under_fingerprint(*recorded):
            return known
        # The fingerprint includes what the files' names meant, which another reader may see otherwise.
        has_same_files = _reading_of(run).get("files") == dataset.content_fingerprint
        if has_same_files and (has_other_reader(run) or not has_other_rows(run, dataset)):
            return replace(dataset, fingerprint=recorded[0])
    return dataset


def require_same_reading(store: Store, run: RunInfo, config: Config, dataset: Dataset) -> None:
    """Compare the data, as it is read through the run's own preprocessor, with what the run trained on.

    Raises:
        UserError: The data is now read otherwise.
    """
    validation = run.tags.get(tags.VALIDATION_FINGERPRINT)
    if validation is None:
        return  # it has not begun to train
    if validation == dataset.validation_fingerprint and not has_other_reader(run):
        return
    if cause := _difference(store, run, config, dataset):
        raise UserError(
            f"{run.name} cannot go on, because its data is now read otherwise than when it was trained: "
            f"{cause}.\nTo start a new run from its weights, add init_from={run.id[:12]} to its command. "
            "To start afresh, add resume=never."
        )


def _reading_of(run: RunInfo) -> dict[str, str]:
    return dict(json.loads(run.tags.get(tags.READING, "{}")))


def _difference(store: Store, run: RunInfo, config: Config, dataset: Dataset) -> str | None:
    own = Preprocessor.load(fetch(store, run, PREPROCESSOR))
    now = dataset.preprocessor
    if run.tags[tags.VALIDATION_FINGERPRINT] != dataset.validation_fingerprint:
        return "it has other rows, or other rows are for validation"
    if own.classes != now.classes:
        return "it has other classes"
    if own.kinds != now.kinds or own.fields != now.fields:
        return "it has other columns"
    if digests := _digests_trained_on(run, config, own):
        return None if dataset.rows_digest in digests else _OTHER_VALUES
    # A run from before the digest was recorded, whose store is gone, leaves only this evidence.
    return _other_length(store, run, config, dataset) or _other_mean(run, config, own)


def _digests_trained_on(run: RunInfo, config: Config, own: Preprocessor) -> list[str]:
    """Return the recorded digest, or else those of the stores that an earlier release built for the run."""
    if reading := _reading_of(run):
        return [reading["rows"]]
    digests = []
    for file in cache.cache_folder(config.data.cache_dir).glob(f"*/{cache.MANIFEST}"):
        manifest = cache.manifest(file.parent) or {}
        has_same_rows = manifest.get("validation_fingerprint") == run.tags[tags.VALIDATION_FINGERPRINT]
        if has_same_rows and "rows_digest" not in manifest:
            with contextlib.suppress(FileNotFoundError):  # `clean` is removing it
                if Preprocessor.load(file.parent) == own:
                    digests.append(rows_digest(file.parent, manifest["sizes"]))
    return digests


def _other_length(store: Store, run: RunInfo, config: Config, dataset: Dataset) -> str | None:
    # The checkpoint of a run that has changed its length may be from before the change.
    has_several_lengths = any(tags.CHANGED_PREFIX + key in run.tags for key in LENGTH_KEYS)
    if has_several_lengths or tags.RERUN_OF in run.tags:
        return None
    try:
        checkpoint = load_choice(functools.partial(fetch, store, run), "last", kinds=())
    except UserError:
        return None
    rows = with_negatives(dataset.splits, config.data.negatives)["train"]
    batches = Batches(rows, dataset.preprocessor.fields, config.trainer.batch_size, config.seed, None)
    epochs, max_steps = json.loads(run.tags[tags.LENGTH])
    steps = replace(config.trainer, epochs=epochs, max_steps=max_steps).total_steps(batches.steps_per_epoch)
    recorded = checkpoint.progress["total_steps"]
    if steps != recorded:
        return f"its training rows make {steps:,} steps, and made {recorded:,}"
    return None


def _other_mean(run: RunInfo, config: Config, own: Preprocessor) -> str | None:
    """Fit the scaling again. Numbers or dates that are read otherwise have another mean."""
    has_own_scaling = not run.tags.keys() & {tags.FORKED_FROM, tags.INITIALISED_FROM}
    scaled = _scaled_columns(own)
    if not (has_own_scaling and scaled):
        return None
    refitted = prepare(replace(config.data, refit_scaling=True), preprocessor=own, describe=False)
    for before, now in zip(scaled, _scaled_columns(refitted.preprocessor), strict=True):
        shift = np.abs(np.subtract(now.mean, before.mean)) / np.asarray(before.scale)
        if shift.max() > 1e-6:
            return f"the column {before.name} has other values"
    return None


def _scaled_columns(preprocessor: Preprocessor) -> list[Standardised]:
    columns = [*preprocessor.columns, preprocessor.target_column]
    return [column for column in columns if isinstance(column, Standardised)]
