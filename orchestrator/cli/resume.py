"""The commands that continue from a checkpoint: `resume` and `fork`."""

from collections.abc import Sequence

from orchestrator.cli.arguments import Parser
from orchestrator.config.overrides import key_of
from orchestrator.credentials.stored_files import require_secrets
from orchestrator.inference.fold_runs import has_folds
from orchestrator.store.tracking import trust
from orchestrator.store.tracking.artifacts import fetch_required
from orchestrator.store.tracking.labels import relabel
from orchestrator.store.tracking.lookup import find_run, find_trained_run
from orchestrator.store.tracking.session import open_store, restore_artifacts
from orchestrator.store.tracking.store import RunInfo, Store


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
    if found.script and not found.is_sweep:
        from orchestrator.cli.script import fix_hash_seed

        fix_hash_seed()  # it may start the command again, which must not ask or label twice
    others = relabel(store, found, options.overrides)
    found = store.get_run(found.id)
    if found.is_unfinished_rerun:
        from orchestrator.cli.rerun import rerun

        return rerun(store, found, others)
    if found.has_ended and options.overrides and not others:
        return 0
    _require_trust(store, found)
    if found.is_sweep:
        from orchestrator.cli import sweep

        _require_secrets_of_sweep(store, found, others)
        sweep.resume(store, found, others, options.config_dir)
    elif has_folds(found):
        from orchestrator.cli import folds

        folds.resume(store, found, options.overrides, options.config_dir)
    elif found.script:
        from orchestrator.cli import script

        script.resume(store, found, options.overrides)
    else:
        from orchestrator.cli.closing import print_closing_lines
        from orchestrator.jobs.resume import resume

        print_closing_lines(resume(store, found, options.overrides, options.config_dir), store.uri)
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
    parent = find_trained_run(store, options.run)
    from orchestrator.cli.closing import print_closing_lines
    from orchestrator.jobs.resume import fork

    if not parent.script:  # which is refused
        _require_trust(store, parent)
    result = fork(store, parent, options.overrides, options.checkpoint, options.config_dir)
    print_closing_lines(result, store.uri)


def _require_trust(store: Store, run: RunInfo) -> None:
    from orchestrator.jobs.resume import code_that_is_absent
    from orchestrator.jobs.sweeps.record import FOLDER

    if not store.is_remote:
        return
    if run.is_sweep:
        trust.require_trust_to_sweep(store, run, fetch_required(store, run, FOLDER))
        return
    uses_stored_code = has_folds(run) or code_that_is_absent(store, run) is not None
    trust.require_trust_to_train(store, run, uses_stored_code)


def _require_secrets_of_sweep(store: Store, sweep: RunInfo, overrides: Sequence[str]) -> None:
    """Stop before any trial fails for want of one."""
    from orchestrator.jobs.sweeps.record import CODE, FOLDER, SweepRecord

    record = SweepRecord(fetch_required(store, sweep, FOLDER))
    space = record.space()
    keys = [*map(key_of, (*space.fixed, *overrides)), *space.axes]
    require_secrets(record.folder / CODE, given=[key.removeprefix("script.set.") for key in keys])
