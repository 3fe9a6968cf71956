"""The commands that continue from a checkpoint: `resume` and `fork`."""

from orchestrator.cli.arguments import Parser
from orchestrator.inference.fold_runs import has_folds
from orchestrator.tracking.lookup import find_run, find_trained_run
from orchestrator.tracking.session import open_store, restore_artifacts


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
    if found.is_unfinished_rerun:
        from orchestrator.cli.rerun import rerun

        return rerun(store, found, options.overrides)
    if found.is_sweep:
        from orchestrator.cli import sweep

        sweep.resume(store, found, options.overrides, options.config_dir)
    elif has_folds(found):
        from orchestrator.cli import folds

        folds.resume(store, found, options.overrides, options.config_dir)
    elif found.script:
        from orchestrator.cli import script

        script.resume(store, found, options.overrides)
    else:
        from orchestrator.cli.closing import print_closing_lines
        from orchestrator.run.resume import resume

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
    from orchestrator.run.resume import fork

    result = fork(store, parent, options.overrides, options.checkpoint, options.config_dir)
    print_closing_lines(result, store.uri)
