"""`run [-m] [overrides] SCRIPT.py [args]`"""

import contextlib
import os
import subprocess
import sys
from collections.abc import Sequence
from typing import NoReturn

from orchestrator.cli.arguments import Parser
from orchestrator.config.compose import compose
from orchestrator.config.overrides import script_overrides
from orchestrator.errors import UserError
from orchestrator.store.tracking.store import RunInfo, Store
from orchestrator.terminal import note

_HASH_SEED = "PYTHONHASHSEED"


def run(arguments: list[str]) -> None:
    parser = Parser("run", "Run a Keras script unchanged: tracked, resumed after a kill, and quicker.", False)
    parser.usage = "%(prog)s [-m] [key=value ...] SCRIPT.py [the script's arguments]"
    parser.add_argument(
        "overrides",
        nargs="*",
        metavar="key=value",
        help="such as seed=1, script.args.lr=0.01 or script.set.UNITS=64",
    )
    parser.add_argument(
        "--multirun", "-m", action="store_true", help="sweep over the values that have commas"
    )
    options = parser.read(script_overrides(arguments))
    if not any(text.startswith("script.path=") for text in options.overrides):
        parser.error("name the script to run, a file that ends in .py")
    if options.multirun:
        from orchestrator.cli import sweep

        sweep.run(options.overrides)
        return
    fix_hash_seed()
    config = compose(options.overrides)
    from orchestrator.cli.closing import print_closing_lines
    from orchestrator.jobs.scripts.command import run_script
    from orchestrator.workloads.script.session import NotTheSameRun
    from orchestrator.workloads.script.standard_input import StandardInput

    standard_input = StandardInput()
    folder = os.getcwd()
    environment = dict(os.environ)
    try:
        result = run_script(config, options.overrides, standard_input.keep)
    except NotTheSameRun as difference:
        handed_over = standard_input.hand_over()
        if handed_over is None:
            raise UserError(
                f"Nothing was trained, because {difference}.\n"
                "The script has used up its piped input. Run the command again to start a new run."
            ) from None
        note(f"Starting anew: {difference}.")
        note(f"To continue the old run anyway: {difference.resume_command}")
        os.chdir(folder)
        _start_again(environment | handed_over)
    os.chdir(folder)
    with contextlib.redirect_stdout(sys.stderr):  # standard output is the script's
        print_closing_lines(result, config.tracking.uri)


def resume(store: Store, earlier: RunInfo, overrides: Sequence[str]) -> None:
    fix_hash_seed()
    from orchestrator.cli.closing import print_closing_lines
    from orchestrator.jobs.scripts.command import resume_script

    result = resume_script(store, earlier, overrides)
    with contextlib.redirect_stdout(sys.stderr):
        print_closing_lines(result, store.uri)


def fix_hash_seed() -> None:
    """The order of a set of words depends on it, and Python reads it only when it starts."""
    if _HASH_SEED not in os.environ:
        _start_again({**os.environ, _HASH_SEED: "0"})


def _start_again(environment: dict[str, str]) -> NoReturn:
    sys.stdout.flush()
    command = [sys.executable, *sys.orig_argv[1:]]
    if os.name != "posix":  # where `exec` does not keep the process
        os._exit(subprocess.call(command, env=environment))
    os.execve(sys.executable, command, environment)
