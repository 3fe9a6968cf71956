"""`ui`: open the MLflow UI."""

import os
import sys
import webbrowser

from orchestrator.cli.arguments import Parser
from orchestrator.errors import RunFailed, UserError
from orchestrator.reports.ui import USUAL_PORT, page_address, running_server
from orchestrator.runtime.signals.stop import Stop
from orchestrator.store.tracking.connection import open_store
from orchestrator.store.tracking.drive import DriveStore
from orchestrator.store.tracking.lookup import find_run, no_runs
from orchestrator.store.tracking.store import Query
from orchestrator.terminal import is_interactive, note


def run(arguments: list[str]) -> None:
    parser = Parser("ui", "Start the MLflow UI for the store, on this machine's loopback address.")
    parser.add_argument("run", nargs="?", metavar="RUN", help="the run to open; default: the last experiment")
    parser.add_argument("--port", type=int, help=f"default: {USUAL_PORT}, or the next free one")
    parser.add_argument("--no-browser", action="store_true", help="only print the address")
    options = parser.read(arguments)
    store = open_store(options.tracking_uri, create=False)
    if not store.exists:
        raise no_runs(store)
    shown = find_run(store, options.run) if options.run else next(store.search(Query()), None)

    def announce(server: str) -> None:
        address = page_address(server, shown, whole_experiment=not options.run)
        print(address, flush=True)
        if not options.no_browser and is_interactive() and _has_a_desktop():
            webbrowser.open(address)

    if store.uri.startswith(("http://", "https://")):
        note("The tracking server has the UI:")
        announce(store.shown_uri)
        return
    if isinstance(store, DriveStore) and not store.has_locks:
        raise UserError(
            f"MLflow's server needs file locks, which do not work in {store.database.parent}.\n"
            "Copy that folder to this machine's own disk and run ui there, or use compare --html."
        )
    note("Starting the MLflow UI. Ctrl-C stops it.")
    with Stop(), running_server(store, options.port) as (address, server):
        announce(address)
        raise RunFailed(f"The MLflow server ended with status {server.wait()}.")


def _has_a_desktop() -> bool:
    """Return whether there is a desktop. Without one, Python would start a text browser in this terminal."""
    signs = ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")
    return sys.platform != "linux" or any(map(os.environ.get, signs))
