"""`run [-m] [overrides] SCRIPT.py [args]`"""

import contextlib
import os
import subprocess
import sys
from typing import NoReturn

from orchestrator.cli.arguments import Parser
from orchestrator.config.compose import compose
from orchestrator.config.overrides import script_overrides
from orchestrator.errors import UserError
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
    from orchestrator.cli.closing import report
    from orchestrator.jobs.run import run as run_job
    from orchestrator.jobs.spec import JobSpec
    from orchestrator.jobs.supervision import Controls
    from orchestrator.workloads.script.session import NotTheSameRun
    from orchestrator.workloads.script.standard_input import StandardInput

    standard_input = StandardInput()
    controls = Controls(before_continuing=standard_input.keep)
    environment = dict(os.environ)
    try:
        with contextlib.chdir(os.getcwd()):  # the script may leave it
            result = run_job(JobSpec(config, overrides=options.overrides), controls)
    except NotTheSameRun as difference:
        handed_over = standard_input.hand_over()
        if handed_over is None:
            raise UserError(
                f"Nothing was trained, because {difference}.\n"
                "The script has used up its piped input. Run the command again to start a new run."
            ) from None
        note(f"Starting anew: {difference}.")
        note(f"To continue the old run anyway: {difference.resume_command}")
        _start_again(environment | handed_over)
    report(result, config, config.tracking.uri)


def fix_hash_seed() -> None:
    """Start again with a fixed seed, which Python reads only as it starts. A set's order depends on it."""
    if _HASH_SEED not in os.environ:
        _start_again({**os.environ, _HASH_SEED: "0"})


def _start_again(environment: dict[str, str]) -> NoReturn:
    sys.stdout.flush()
    command = [sys.executable, *sys.orig_argv[1:]]
    if os.name != "posix":  # where `exec` does not keep the process
        os._exit(subprocess.call(command, env=environment))
    os.execve(sys.executable, command, environment)
