"""`fork RUN [overrides]`"""

from orchestrator.cli.arguments import Parser
from orchestrator.cli.closing import print_closing_lines
from orchestrator.run.resume import fork
from orchestrator.tracking.lookup import find_trained_run
from orchestrator.tracking.session import open_store


def run(arguments: list[str]) -> None:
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
    result = fork(store, parent, options.overrides, options.checkpoint, options.config_dir)
    print_closing_lines(result, store.uri)
