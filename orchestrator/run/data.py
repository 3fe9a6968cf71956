"""A config's data, prepared as its run needs it. This imports no TensorFlow."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from orchestrator.config.identity import identify
from orchestrator.config.schema import Config
from orchestrator.data.columns.preprocessor import Preprocessor
from orchestrator.data.dataset import Dataset, measure_drift
from orchestrator.data.prepare import prepare
from orchestrator.data.tables.pieces import LATEST_RULES, ReadOptions
from orchestrator.errors import UserError
from orchestrator.inference.fold_runs import has_folds, refuse_folds
from orchestrator.inference.model_files import PREPROCESSOR
from orchestrator.run.matching import can_continue
from orchestrator.run.presets import preset_for
from orchestrator.terminal import listed, note, warn
from orchestrator.tracking import tags
from orchestrator.tracking.artifacts import fetch, fetch_required
from orchestrator.tracking.lookup import find_trained_run, runs_tagged
from orchestrator.tracking.store import RunInfo, Store
from orchestrator.workers.process import current_parent

_KERAS_FILES = (".keras", ".h5")


def prepare_for(config: Config, store: Store, stored: Path | None = None, describe: bool = True) -> Dataset:
    """`stored` is the preprocessor's folder in a run that is being continued or forked."""
    source = None if stored else weights_source(config, store)
    folder = fetch_required(store, source, PREPROCESSOR) if isinstance(source, RunInfo) else stored

    def is_grandfathered(fingerprint: str) -> bool:
        return any(
            tags.CONVENTIONS not in run.tags
            and run.params.get("data.transform") == str(config.data.transform)
            and (stored is not None or not run.has_ended)
            for run in runs_tagged(store, {tags.DATA_FINGERPRINT: fingerprint})
        )

    given = Preprocessor.load(folder) if folder else None
    prepared = partial(
        prepare,
        config.data,
        ray_address=_preparing_cluster(config),
        preset=preset_for(config, given),
        is_grandfathered=is_grandfathered,
        describe=describe,
    )
    if given and not stored:
        # Only the weights' inputs are kept. The files are read as any new run reads them.
        given = replace(given, reading=ReadOptions())
    try:
        dataset = prepared(preprocessor=given)
    except UserError:
        if stored or (continued := _as_an_unfinished_run_read_it(config, store, prepared)) is None:
            raise
        return continued
    if folder:
        _report_scaling(config, store, dataset, source if isinstance(source, RunInfo) else None)
    elif config.data.refit_scaling:
        warn("data.refit_scaling has no effect here: only init_from=RUN and fork keep a run's scaling.")
    return dataset


def as_recorded(dataset: Dataset, runs: Iterable[RunInfo]) -> Dataset:
    """Give the data its earlier fingerprint, if one of the `runs` that may be continued has recorded that.

    Earlier releases left out what the files' names decided. The validation rows still have to be the same.
    """
    earlier = dataset.content_fingerprint
    if earlier in (None, dataset.fingerprint):
        return dataset
    for run in runs:
        # A sweep lists the data of all its trials, and the parent of folds has the rows of all its folds.
        has_same_files = earlier in run.tags.get(tags.DATA_FINGERPRINT, "").split(",")
        rows = None if has_folds(run) else run.tags.get(tags.VALIDATION_FINGERPRINT)
        if earlier and has_same_files and rows in (None, dataset.validation_fingerprint):
            return replace(dataset, fingerprint=earlier)
    return dataset


def continuable_runs(store: Store, config: Config, settings_hash: str) -> list[RunInfo]:
    """Return the unfinished runs that the command of this config may continue, whatever their data."""
    parent = current_parent()
    if parent and parent.run_id:  # `restarted_run` would use the id up before the run is opened
        return [store.get_run(parent.run_id)]
    if config.resume == "never":
        return []
    alike = runs_tagged(store, {tags.SETTINGS_HASH: settings_hash})
    length = identify(config, "").length
    return [
        run
        for run in alike
        if run.tags[tags.LENGTH] == length and tags.PARENT not in run.tags and can_continue(store, run)
    ]


def prepare_anew(config: Config, describe: bool = True) -> Dataset:
    """The config's data, whatever run its weights start from."""
    return prepare(
        config.data, ray_address=_preparing_cluster(config), preset=preset_for(config), describe=describe
    )


def _as_an_unfinished_run_read_it(
    config: Config, store: Store, prepared: Callable[..., Dataset]
) -> Dataset | None:
    """Data that a new run refuses is still that of a run which started under earlier rules."""
    for run in runs_tagged(store, {tags.SETTINGS_HASH: identify(config, "").settings}):
        whole = store.get_run(run.tags[tags.PARENT]) if tags.PARENT in run.tags else run
        if config.resume == "never" or whole.has_ended:
            continue
        with suppress(FileNotFoundError, UserError):
            own = Preprocessor.load(fetch(store, run, PREPROCESSOR))
            if own.reading.rules < LATEST_RULES:
                dataset = prepared(preprocessor=own)
                if as_recorded(dataset, [run]).fingerprint == run.tags.get(tags.DATA_FINGERPRINT):
                    return dataset
    return None


def _report_scaling(config: Config, store: Store, dataset: Dataset, source: RunInfo | None) -> None:
    drifts = measure_drift(dataset)
    if not drifts:
        return
    if source:
        origin = source.name
        is_new = source.tags.get(tags.DATA_FINGERPRINT) != as_recorded(dataset, [source]).fingerprint
    else:
        origin = "the earlier run"
        fingerprints = {dataset.fingerprint, dataset.content_fingerprint or dataset.fingerprint}
        is_new = not any(runs_tagged(store, {tags.DATA_FINGERPRINT: each}) for each in fingerprints)
    if config.data.refit_scaling:
        if source or is_new:
            note(f"The scaling of numbers is fitted to these rows, in place of that of {origin}.")
        return
    far = [str(drift) for drift in drifts if drift.is_far or (is_new and drift.is_squeezed)]
    if source or is_new or far:
        farthest = max(drifts, key=lambda drift: drift.shift)
        note(
            f"Keeping the scaling of numbers from {origin}. The median farthest from its mean is that of "
            f"{farthest.name}, at {farthest.shift:,.1f} standard deviations."
        )
    if far:
        warn(
            f"these rows lie far from the kept scaling: {listed(far, 5, '; ')}.\n"
            "Check their units, or pass data.refit_scaling=true to fit the scaling anew and keep the rest."
        )


def weights_source(config: Config, store: Store) -> RunInfo | Path | None:
    if config.init_from is None:
        return None
    if not config.init_from.endswith(_KERAS_FILES):
        run = find_trained_run(store, config.init_from)
        refuse_folds(run, "weights")
        return run
    file = Path(config.init_from).expanduser()
    if not file.is_file():
        raise UserError(f"init_from: there is no file {file}.")
    return file


def _preparing_cluster(config: Config) -> str | None:
    """A chief prepares on its own machine, so that a run's workers need no shared storage."""
    return config.ray.address if config.device.workers == 1 else None
