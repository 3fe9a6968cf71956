"""The commands that continue from a checkpoint: `resume` and `fork`."""

import contextlib
import os

from orchestrator.cli.arguments import Parser
from orchestrator.cli.closing import report
from orchestrator.cli.rerun import rerun
from orchestrator.cli.script import fix_hash_seed
from orchestrator.inference.fold_runs import has_folds
from orchestrator.jobs.resume import code_that_is_absent, fork_spec, resume_spec, support_of
from orchestrator.jobs.train import start
from orchestrator.runs.result import RunResult
from orchestrator.store.tracking import trust
from orchestrator.store.tracking.connection import open_store, restore_artifacts
from orchestrator.store.tracking.labels import relabel
from orchestrator.store.tracking.lookup import find_run, find_trained_run
from orchestrator.store.tracking.store import RunInfo, Store
from orchestrator.workloads.features import Feature
from orchestrator.workloads.registry import workload_of


def resume(arguments: list[str]) -> int:
    parser = Parser(
        "resume", "Continue a run or a sweep from its stored config. trainer.epochs=N extends it."
    )
    parser.add_run()
    parser.add_overrides()
    options = parser.read(arguments)
    store = open_store(options.tracking_uri, create=False)
    found = find_run(store, options.run)
    restore_artifacts(store, found)
    if workload_of(found).owns_process and not found.is_sweep:
        fix_hash_seed()  # it may start the command again, which must not ask or label twice
    others = relabel(store, found, options.overrides)
    found = store.get_run(found.id)
    if found.is_unfinished_rerun:
        return rerun(store, found, others)
    if found.has_ended and options.overrides and not others:
        return 0
    if found.is_sweep:
        from orchestrator.cli import sweep

        sweep.resume(store, found, others, options.config_dir)
        return 0
    _require_trust(store, found)
    spec, has_work_left = resume_spec(store, found, options.overrides, options.config_dir)
    result = RunResult.of(found)
    if has_work_left:
        with contextlib.chdir(os.getcwd()):  # a script may leave it
            result = start(spec)
    report(result, spec.config, store.uri)
    return 0


def fork(arguments: list[str]) -> None:
    parser = Parser(
        "fork",
        "Start a new, linked run from a checkpoint, with its optimizer and step, under other settings.",
    )
    parser.add_run()
    parser.add_checkpoint(default="last")
    parser.add_overrides()
    options = parser.read(arguments)
    store = open_store(options.tracking_uri, create=False)
    source = find_trained_run(store, options.run)
    support_of(source).require(Feature.FORK, source.name)
    _require_trust(store, source)
    spec = fork_spec(store, source, options.overrides, options.checkpoint, options.config_dir)
    report(start(spec), spec.config, store.uri)


def _require_trust(store: Store, run: RunInfo) -> None:
    if store.is_remote:
        uses_stored_code = has_folds(run) or code_that_is_absent(store, run) is not None
        trust.require_trust_to_train(store, run, uses_stored_code)
