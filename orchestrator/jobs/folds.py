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

from orchestrator.config.schema import Config, flatten, params_of
from orchestrator.errors import UserError
from orchestrator.inference.fold_runs import HELD_OUT, OUT_OF_FOLD, folds_of
from orchestrator.inference.model_files import CONFIG
from orchestrator.inference.prediction_files import write_file
from orchestrator.jobs.spec import JobSpec
from orchestrator.reports.summary import TOTAL_TIME, is_known_only_at_the_end
from orchestrator.runs import provenance, stored_config
from orchestrator.runs.open_run import reopen, stop_tags
from orchestrator.runs.result import RunResult
from orchestrator.store.tracking import tags
from orchestrator.store.tracking.artifacts import fetch
from orchestrator.store.tracking.labels import follow_labels
from orchestrator.store.tracking.lookup import runs_tagged
from orchestrator.store.tracking.recorder import Recorder
from orchestrator.store.tracking.store import RunInfo, Store
from orchestrator.terminal import note
from orchestrator.workloads.configured.data import prepare_anew, prepare_for, require_children_read_alike

SPREAD_SUFFIX = "_std"
_NOT_AVERAGED = ("time/", "system/", "train/learning_rate")


def trains_all_folds(config: Config) -> bool:
    return config.data.folds is not None and config.data.fold is None


def fold_configs(config: Config) -> list[Config]:
    return [
        replace(config, run_name=None, data=replace(config.data, fold=fold))
        for fold in range(config.data.folds or 0)
    ]


def prepare_folds(config: Config, store: Store, continued: Sequence[RunInfo] = ()) -> str:
    """Prepare every fold's data, so that bad input is refused at once, and return its fingerprint.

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
    # Without the encoder's files, the folds of one parent could start from different weights.
    if preset := dataset.preprocessor.preset:
        return f"{dataset.fingerprint},{preset.digest}"
    return dataset.fingerprint


@contextlib.contextmanager
def open_parent(
    store: Store, spec: JobSpec, run_tags: Mapping[str, Any], earlier: RunInfo | None
) -> Iterator[Recorder]:
    """Reopen `earlier`, or create a run with `run_tags`. It keeps its first config and code."""
    config = spec.config
    if earlier:
        if not (spec.parent or spec.source):
            earlier = follow_labels(store, earlier, config)
        parent = reopen(store, earlier, is_trial=spec.parent is not None)
        note(f"Continuing the folds of {parent.name}.")
    else:
        first_tags = {**run_tags, tags.FOLDS: config.data.folds}
        parent = Recorder.create(store, config.name, spec.name or config.run_name, first_tags)
    with parent:
        if not (parent.files / CONFIG).exists():
            parent.log_params(params_of(config, flatten(stored_config.stored_values(config))))
            parent.set_tags({tags.DESCRIPTION: _description(config)})
            provenance.store_code(config, parent.files)
            stored_config.write_config(parent.files, config)
        parent.flush()
        yield parent


def trained_folds(store: Store, parent: RunInfo) -> list[RunInfo]:
    """Return a parent's folds in order, or those that it had when a sweep pruned it."""
    if tags.PRUNED in parent.tags:
        return finished_folds(store, parent.id)
    return folds_of(store, parent)


def finished_folds(store: Store, parent_id: str) -> list[RunInfo]:
    children = reversed(runs_tagged(store, {tags.PARENT: parent_id}))
    by_number = {int(run.tags[tags.TRIAL]): run for run in children if run.status == "FINISHED"}
    return [by_number[number] for number in sorted(by_number)]


def mean_of(store: Store, parent: Recorder, folds: Sequence[RunInfo]) -> RunResult:
    """Return the result that has each score's mean and spread over these folds."""
    metrics = {TOTAL_TIME: sum(fold.metrics[TOTAL_TIME] for fold in folds)}
    for name, values in _scores(store, folds).items():
        metrics[name] = float(np.mean(values))
        if len(values) > 1 and not name.startswith("throughput/"):
            metrics[name + SPREAD_SUFFIX] = float(np.std(values, ddof=1))
    steps = sum(int(fold.tags[tags.STEPS]) for fold in folds)
    first = RunResult.of(folds[0])
    return replace(
        first,
        id=parent.id,
        name=parent.name,
        metrics=metrics,
        steps=steps,
        best_step=None,
        best_score=metrics.get(first.main_metric),
        weights_sha256=_digest(fold.tags[tags.WEIGHTS_SHA256] for fold in folds),
        stopped_by=None,
    )


def finish_parent(store: Store, parent: Recorder, folds: Sequence[RunInfo], config: Config) -> RunResult:
    """Record the folds' means and spreads, and their out-of-fold predictions. With too few, it is pruned."""
    result = mean_of(store, parent, folds)
    rows = [fold.tags[tags.VALIDATION_FINGERPRINT] for fold in folds]
    if untrained := fold_configs(config)[len(folds) :]:
        # It is compared with the trials that have the same folds, and have trained them all.
        rows += [prepare_for(each, store, describe=False).validation_fingerprint for each in untrained]
        # The mean of a few lucky folds must not pass for the best score, nor the training loss stand for it.
        metrics = {name: value for name, value in result.metrics.items() if not name.startswith("train/loss")}
        result = replace(result, metrics=metrics, best_score=None, stopped_by="pruning")
    else:
        with contextlib.suppress(FileNotFoundError):  # a task that cannot predict has said so
            tables = [pq.read_table(fetch(store, fold, HELD_OUT)) for fold in folds]
            write_file([pa.concat_tables(tables).sort_by("row")], parent.files / OUT_OF_FOLD)
    parent.log_metrics(0, result.metrics)
    ending = {name: folds[0].tags.get(name) for name in (tags.MAIN_METRIC, tags.DIRECTION, tags.DEVICE)}
    ending[tags.WEIGHTS_SHA256] = result.weights_sha256
    ending[tags.VALIDATION_FINGERPRINT] = _digest(rows)
    parent.set_tags(
        ending | {tags.BEST_SCORE: result.best_score} | stop_tags(result.steps, result.stopped_by)
    )
    return result


def _scores(store: Store, folds: Sequence[RunInfo]) -> dict[str, list[float]]:
    """Return each fold's value of each metric that all have, at its best step if evaluations log it."""
    names = set.intersection(*(set(fold.metrics) for fold in folds))
    scores = {}
    for name in sorted(name for name in names if not name.startswith(_NOT_AVERAGED)):
        if is_known_only_at_the_end(name) and name != folds[0].tags[tags.MAIN_METRIC]:
            scores[name] = [fold.metrics[name] for fold in folds]
            continue
        curves = store.curves(folds, name)
        values = []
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
