"""`resume RUN [overrides]`"""

from orchestrator.cli.arguments import Parser
from orchestrator.tracking.lookup import find_run
from orchestrator.tracking.session import open_store, restore_artifacts


def run(arguments: list[str]) -> None:
    parser = Parser(
        "resume", "Continue a run or a sweep from its stored config. trainer.epochs=N extends it."
    )
    parser.add_run()
    parser.add_overrides()
    options = parser.read(arguments)
    store = open_store(options.tracking_uri, create=False)
    found = find_run(store, options.run)
    restore_artifacts(store, found)
    if found.is_sweep:
        from orchestrator.cli import sweep

        sweep.resume(store, found, options.overrides, options.config_dir)
    else:
        from orchestrator.cli.closing import print_closing_lines
        from orchestrator.run.resume import resume

        print_closing_lines(resume(store, found, options.overrides, options.config_dir), store.uri)
