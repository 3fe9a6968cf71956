"""The parent run of a cross-validation. Each fold is an ordinary run, nested under it."""

import contextlib
import hashlib
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from orchestrator.config.identity import identify
from orchestrator.config.schema import Config, flatten, params_of
from orchestrator.errors import RunFailed, Stopped, UserError
from orchestrator.inference.fold_runs import HELD_OUT, OUT_OF_FOLD, folds_of
from orchestrator.inference.model_files import CONFIG
from orchestrator.inference.prediction_files import write_file
from orchestrator.reports.summary import TOTAL_TIME, is_known_only_at_the_end
from orchestrator.runs import provenance, stored_config
from orchestrator.runs.earlier_runs import runs_with_settings
from orchestrator.runs.matching import unfinished_run
from orchestrator.runs.result import RunResult
from orchestrator.store.tracking import tags
from orchestrator.store.tracking.artifacts import fetch
from orchestrator.store.tracking.labels import follow_labels
from orchestrator.store.tracking.recorder import Recorder
from orchestrator.store.tracking.run_folder import RunFolder
from orchestrator.store.tracking.session import settle_runs
from orchestrator.store.tracking.store import RunInfo, Store
from orchestrator.terminal import note
from orchestrator.workloads.configured.data import (
    continuable_runs,
    prepare_anew,
    prepare_for,
    require_children_read_alike,
)

SPREAD_SUFFIX = "_std"
_NOT_AVERAGED = ("time/", "system/", "train/learning_rate")


def trains_all_folds(config: Config) -> bool:
    return config.data.folds is not None and config.data.fold is None


def fold_configs(config: Config) -> list[Config]:
    return [
        replace(config, run_name=None, data=replace(config.data, fold=fold))
        for fold in range(config.data.folds or 0)
    ]


def fold_name(parent: Recorder, fold: int) -> str:
    return f"{parent.name[:200]}-fold-{fold}"


def prepare_folds(config: Config, store: Store, continued: Sequence[RunInfo] = ()) -> str:
    """Prepare every fold's data, so that bad input is refused before any trains. Returns its fingerprint.

    `continued` are the runs that this command may continue.
    """
    if config.init_from in ("last", "best"):
        raise UserError(
            f"init_from={config.init_from} would mean another run for each fold.\nGive the run's name or id."
        )
    first, *others = fold_configs(config)
    dataset = prepare_for(first, store, continued=continued)
    for parent in continued:
        require_children_read_alike(store, parent, first, dataset)
    for fold in others:
        if fold.init_from:
            prepare_for(fold, store)
        else:
            prepare_anew(fold, describe=False)
    # With the encoder's files, or the folds of one parent could start from different weights.
    preset = dataset.preprocessor.preset
    return f"{dataset.fingerprint},{preset.digest}" if preset else dataset.fingerprint


@contextlib.contextmanager
def open_matching_parent(store: Store, config: Config, overrides: Sequence[str]) -> Iterator[Recorder]:
    """Prepare the data, and open the unfinished parent that this command started, or else a new one."""
    continued = continuable_runs(store, config)
    identity = identify(config, prepare_folds(config, store, continued))
    run_tags = provenance.origin_tags(overrides) | provenance.identity_tags(identity)
    with contextlib.ExitStack() as stack:
        with store.lock(f"start-{identity.settings[:16]}"):
            earlier = None
            if config.resume == "auto":
                earlier = unfinished_run(store, runs_with_settings(store, config), identity, config.name)
            if earlier:
                earlier = follow_labels(store, earlier, config)
            parent = stack.enter_context(open_parent(store, config, run_tags, earlier, config.run_name))
        RunFolder(store, parent.id).mark_unreported()
        yield parent


@contextlib.contextmanager
def open_parent(
    store: Store,
    config: Config,
    run_tags: Mapping[str, Any],
    earlier: RunInfo | None,
    name: str | None = None,
) -> Iterator[Recorder]:
    """Reopen `earlier`, or create a run with `run_tags`. It keeps its first config and code."""
    if earlier:
        is_trial = tags.PARENT in run_tags  # whose earlier worker may still be ending
        parent = Recorder.reopen(store, earlier, 30 * is_trial, is_trial)
        note(f"Continuing the folds of {parent.name}.")
    else:
        parent = Recorder.create(store, config.name, name, run_tags)
    with parent:
        if not (parent.files / CONFIG).exists():
            parent.log_params(params_of(config, flatten(stored_config.stored_values(config))))
            parent.set_tags({tags.DESCRIPTION: _description(config)})
            provenance.store_code(config, parent.files)
            stored_config.write_config(parent.files, config)
        parent.flush()
        try:
            yield parent
        except Stopped as stop:
            advice = provenance.how_to_continue(store, parent.id[:12], config.resume == "auto")
            stop.message = f"Stopped {parent.name}.\n{advice}"
            raise


def finish_parent(store: Store, parent: Recorder) -> RunResult:
    """Record each score's mean and spread over the folds, and their out-of-fold predictions."""
    settle_runs(store)  # folds that ended during an outage
    try:
        folds = folds_of(store, store.get_run(parent.id))
    except UserError as error:
        raise RunFailed(str(error)) from None
    first = folds[0].tags
    metrics = {TOTAL_TIME: sum(fold.metrics[TOTAL_TIME] for fold in folds)}
    for name, values in _scores(store, folds).items():
        metrics[name] = float(np.mean(values))
        if not name.startswith("throughput/"):
            metrics[name + SPREAD_SUFFIX] = float(np.std(values, ddof=1))
    ending = {
        tags.MAIN_METRIC: first[tags.MAIN_METRIC],
        tags.DIRECTION: first[tags.DIRECTION],
        tags.BEST_SCORE: metrics.get(first[tags.MAIN_METRIC]),
        tags.STEPS: sum(int(fold.tags[tags.STEPS]) for fold in folds),
        tags.WEIGHTS_SHA256: _digest(fold.tags[tags.WEIGHTS_SHA256] for fold in folds),
        tags.VALIDATION_FINGERPRINT: _digest(fold.tags[tags.VALIDATION_FINGERPRINT] for fold in folds),
        tags.DEVICE: first.get(tags.DEVICE),
    }
    with contextlib.suppress(FileNotFoundError):  # a task that cannot predict has said so
        tables = [pq.read_table(fetch(store, fold, HELD_OUT)) for fold in folds]
        write_file([pa.concat_tables(tables).sort_by("row")], parent.files / OUT_OF_FOLD)
    parent.log_metrics(0, metrics)
    parent.set_tags(ending)
    return RunResult.from_record(parent.id, parent.name, metrics, ending)


def _scores(store: Store, folds: Sequence[RunInfo]) -> dict[str, list[float]]:
    """Each fold's value of each metric that all have: at its best step, where evaluations log the metric."""
    names = set.intersection(*(set(fold.metrics) for fold in folds))
    scores = {}
    for name in sorted(name for name in names if not name.startswith(_NOT_AVERAGED)):
        if is_known_only_at_the_end(name) and name != folds[0].tags[tags.MAIN_METRIC]:
            scores[name] = [fold.metrics[name] for fold in folds]
            continue
        curves, values = store.curves(folds, name), []
        for fold in folds:
            best = int(fold.tags.get(tags.BEST_STEP, fold.tags[tags.STEPS]))
            values += [point.value for point in curves[fold.id] if point.step == best][:1]
        if len(values) == len(folds):
            scores[name] = values
    return scores


def _digest(parts: Iterable[str]) -> str:
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()


def _description(config: Config) -> str:
    # Indented lines are code in the MLflow UI, so the notes stay plain text.
    lines = [
        textwrap.indent(config.notes or "", "    "),
        f"{config.data.folds} folds. When they have ended, this run has each score's mean and standard "
        f"deviation, and {OUT_OF_FOLD} among its artifacts.",
    ]
    return "\n\n".join(filter(None, lines))
