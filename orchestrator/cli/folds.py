"""Training with `data.folds`, and `resume` of such a run."""

import contextlib
import sys
from collections.abc import Sequence

from orchestrator.config.schema import Config
from orchestrator.config.search_path import ConfigDir
from orchestrator.inference.fold_runs import OUT_OF_FOLD
from orchestrator.jobs.folds import SPREAD_SUFFIX
from orchestrator.jobs.sweeps.folds import resume_folds, start_folds
from orchestrator.reports import wording
from orchestrator.runs.matching import mark_reported
from orchestrator.runs.provenance import command_for
from orchestrator.runs.result import RunResult
from orchestrator.store.tracking.artifacts import fetch
from orchestrator.store.tracking.session import store_at
from orchestrator.store.tracking.store import RunInfo, Store


def run(config: Config, overrides: Sequence[str]) -> None:
    _report(start_folds(config, overrides), store_at(config.tracking.uri))


def resume(store: Store, parent: RunInfo, overrides: Sequence[str], config_dir: ConfigDir = None) -> None:
    _report(resume_folds(store, parent, overrides, config_dir), store)


def _report(result: RunResult, store: Store) -> None:
    print(f"Finished {result.name} ({result.id[:12]}). Mean and standard deviation over the folds:")
    metrics, main = result.metrics, result.main_metric
    names = [name for name in metrics if name + SPREAD_SUFFIX in metrics]
    names = [name for name in names if name == main or not name.startswith("train/")]
    for name in sorted(names, key=lambda name: (name != main, name.startswith("test/"), name)):
        score = wording.score(metrics[name], metrics[name + SPREAD_SUFFIX])
        print(f"  {name:<{max(map(len, names))}}  {score}")
    with contextlib.suppress(FileNotFoundError):
        print(f"Out-of-fold predictions: {fetch(store, store.get_run(result.id), OUT_OF_FOLD)}")
        print(f"Predict with the folds' average: {command_for(store, 'predict', result.id[:12], 'INPUT')}")
    sys.stdout.flush()
    mark_reported(result, store.uri)
