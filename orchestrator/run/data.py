"""A config's data, prepared as its run needs it. This imports no TensorFlow."""

from pathlib import Path

from orchestrator.config.schema import Config
from orchestrator.data.columns.preprocessor import Preprocessor
from orchestrator.data.dataset import Dataset, measure_drift
from orchestrator.data.prepare import prepare
from orchestrator.errors import UserError
from orchestrator.inference.model_files import PREPROCESSOR
from orchestrator.terminal import listed, note, warn
from orchestrator.tracking import tags
from orchestrator.tracking.artifacts import fetch_required
from orchestrator.tracking.lookup import find_trained_run, runs_tagged
from orchestrator.tracking.store import RunInfo, Store

_KERAS_FILES = (".keras", ".h5")


def prepare_for(config: Config, store: Store, stored: Path | None = None) -> Dataset:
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

    dataset = prepare(
        config.data,
        ray_address=config.ray.address,
        preprocessor=Preprocessor.load(folder) if folder else None,
        is_grandfathered=is_grandfathered,
    )
    if folder:
        _report_scaling(config, store, dataset, source if isinstance(source, RunInfo) else None)
    elif config.data.refit_scaling:
        warn("data.refit_scaling has no effect here: only init_from=RUN and fork keep a run's scaling.")
    return dataset


def _report_scaling(config: Config, store: Store, dataset: Dataset, source: RunInfo | None) -> None:
    drifts = measure_drift(dataset)
    if not drifts:
        return
    if source:
        origin, is_new = source.name, source.tags.get(tags.DATA_FINGERPRINT) != dataset.fingerprint
    else:
        origin, is_new = (
            "the earlier run",
            not runs_tagged(store, {tags.DATA_FINGERPRINT: dataset.fingerprint}),
        )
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
        return find_trained_run(store, config.init_from)
    file = Path(config.init_from).expanduser()
    if not file.is_file():
        raise UserError(f"init_from: there is no file {file}.")
    return file
