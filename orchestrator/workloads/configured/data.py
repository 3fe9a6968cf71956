"""A config's data, prepared as its run needs it. This imports no TensorFlow."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from orchestrator.config.identity import essential_values
from orchestrator.config.schema import Config, from_dict
from orchestrator.data.columns.preprocessor import Preprocessor
from orchestrator.data.dataset import Dataset, measure_drift
from orchestrator.data.prepare import prepare
from orchestrator.data.read.tables.pieces import ReadOptions
from orchestrator.errors import UserError
from orchestrator.inference.fold_runs import has_folds
from orchestrator.inference.model_files import CONFIG, PREPROCESSOR
from orchestrator.redaction import redact
from orchestrator.runs.stored_config import read_config
from orchestrator.store.tracking import tags
from orchestrator.store.tracking.artifacts import fetch_required
from orchestrator.store.tracking.lookup import find_trained_run, runs_tagged
from orchestrator.store.tracking.store import RunInfo, Store
from orchestrator.terminal import listed, note, warn
from orchestrator.workloads.configured.presets import preset_for
from orchestrator.workloads.configured.reading import (
    has_other_reader,
    require_same_reading,
    with_recorded_fingerprint,
)
from orchestrator.workloads.features import FOLDS, Feature, refusal

_KERAS_FILES = (".keras", ".h5")


def prepare_for(
    config: Config,
    store: Store,
    stored: Path | None = None,
    describe: bool = True,
    continued: Sequence[RunInfo] = (),
) -> Dataset:
    """Prepare the config's data.

    Args:
        stored: The preprocessor's folder in a run that is being continued or forked.
        continued: The runs that this command may continue. The data takes their fingerprint for it.
    """
    given = None
    source = None
    if stored:
        given = Preprocessor.load(stored)
    elif isinstance(weights := weights_source(config, store), RunInfo):
        source = weights
        # Only the weights' inputs are kept. The files are read as any new run reads them.
        given = replace(Preprocessor.load(fetch_required(store, source, PREPROCESSOR)), reading=ReadOptions())
    preset = preset_for(config, given)
    cluster = _preparing_cluster(config)
    dataset = prepare(config.data, ray_address=cluster, preprocessor=given, preset=preset, describe=describe)
    if given:
        _report_scaling(config, store, dataset, source)
    elif config.data.refit_scaling:
        warn("data.refit_scaling has no effect here: only init_from=RUN and fork keep a run's scaling.")
    return with_recorded_fingerprint(dataset, continued)


def require_children_read_alike(store: Store, parent: RunInfo, config: Config, dataset: Dataset) -> None:
    """Stop a sweep or folds whose later runs would get other rows than the earlier ones did."""
    wanted = _data_values(config)
    for child in runs_tagged(store, {tags.PARENT: parent.id}):
        is_trained = tags.VALIDATION_FINGERPRINT in child.tags and not has_folds(child)
        if not is_trained or not has_other_reader(child):
            continue
        if child.tags[tags.DATA_FINGERPRINT] != with_recorded_fingerprint(dataset, [child]).fingerprint:
            continue
        theirs = from_dict(read_config(fetch_required(store, child, CONFIG)))
        if _data_values(theirs) == wanted:
            folder = fetch_required(store, child, PREPROCESSOR)
            as_theirs = prepare_for(config, store, folder, describe=False, continued=[child])
            require_same_reading(store, child, replace(theirs, data=config.data), as_theirs)
            return


def _data_values(config: Config) -> dict[str, Any]:
    return {key: value for key, value in redact(essential_values(config)).items() if key.startswith("data.")}


def prepare_anew(config: Config, describe: bool = True) -> Dataset:
    """Prepare the config's data, whatever run its weights start from."""
    return prepare(
        config.data, ray_address=_preparing_cluster(config), preset=preset_for(config), describe=describe
    )


def _report_scaling(config: Config, store: Store, dataset: Dataset, source: RunInfo | None) -> None:
    drifts = measure_drift(dataset)
    if not drifts:
        return
    if source:
        origin = source.name
        is_new = not dataset.under_fingerprint(source.tags.get(tags.DATA_FINGERPRINT, ""))
    else:
        origin = "the earlier run"
        fingerprints = {dataset.fingerprint, *dataset.partial_fingerprints}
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
        if has_folds(run):
            raise refusal(FOLDS, Feature.INIT_FROM, run.name)
        return run
    file = Path(config.init_from).expanduser()
    if not file.is_file():
        raise UserError(f"init_from: there is no file {file}.")
    return file


def _preparing_cluster(config: Config) -> str | None:
    """Return no address for a chief, which prepares alone so that its workers need no shared storage."""
    if config.device.workers > 1:
        return None
    return config.ray.address
