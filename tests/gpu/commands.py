"""Runs many commands on a machine with cards for the price of one import of TensorFlow.

The functions start this module as a program there, which leaves the outcomes in a file.
"""

import contextlib
import io
import pickle
import sys
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from orchestrator.errors import UserError
from orchestrator.runtime.devices.quiet import import_tensorflow
from orchestrator.store.tracking import tags
from orchestrator.store.tracking.connection import open_store
from orchestrator.store.tracking.lookup import find_run
from orchestrator.store.tracking.store import RunInfo
from tests.runs import curve

REQUEST = Path("commands.pickle")
ANSWER = Path("outcomes.pickle")


@dataclass(frozen=True)
class Killed:
    """A command that is killed at a step, with its checkpoints on disk."""

    arguments: Sequence[str]
    at_step: int


@dataclass(frozen=True)
class Outcome:
    """How a command ended. The last two fields are known only to `in_one_process`."""

    status: int
    output: str
    run_id: str | None  # of the newest run afterwards
    variable_devices: set[str] = field(default_factory=set)
    host_operations: set[str] = field(default_factory=set)

    @property
    def run(self) -> RunInfo:
        """The run of a command that has succeeded."""
        assert self.status == 0, self.output
        return open_store().get_run(self.run_id)

    @property
    def weights(self) -> str:
        return self.run.tags[tags.WEIGHTS_SHA256]

    @property
    def losses(self) -> dict[int, float]:
        return losses_of(self.run)


def losses_of(run: RunInfo) -> dict[int, float]:
    """Return the training loss by step."""
    losses = dict(curve(run.id, "train/loss"))
    assert losses
    return losses


def in_one_process(machine, commands: Mapping[str, Sequence[str]], **options) -> dict[str, Outcome]:
    """Run the commands one after another in the working folder, as the cells of a notebook would."""
    return _ask(machine, "one-process", commands, options)


def in_forks(machine, commands: Mapping[str, Sequence[str] | Killed], **options) -> dict[str, Outcome]:
    """Run each command in the working folder, in a process of its own in which TensorFlow has not started."""
    return _ask(machine, "forks", commands, options)


def _ask(machine, mode, commands, options):
    REQUEST.write_bytes(pickle.dumps(commands))
    program = f"from {__name__} import answer; answer({mode!r})"
    done = machine.python("-c", program, cwd=Path.cwd(), **options)
    assert done.returncode == 0, done.output
    return pickle.loads(ANSWER.read_bytes())


def answer(mode: str) -> None:
    """Carry out the request. This runs on the machine with cards."""
    commands = pickle.loads(REQUEST.read_bytes())
    run = _in_a_fork if mode == "forks" else _in_this_process
    outcomes = {name: run(command) for name, command in commands.items()}
    ANSWER.write_bytes(pickle.dumps(outcomes))


def _in_a_fork(command):
    from tests.workloads.script import launch

    if isinstance(command, Killed):
        done = launch.command(Path.cwd(), *command.arguments, kill_at=command.at_step)
    else:
        done = launch.command(Path.cwd(), *command)
    print(done.stderr, file=sys.stderr)  # for the stand-in's warning that it computed nothing
    return Outcome(done.returncode, done.stdout + done.stderr, _newest_run_id())


def _in_this_process(arguments):
    from orchestrator.cli.main import dispatch

    import_tensorflow()  # as a run does, before the next module imports it
    from tests.gpu.kernels import watching_steps

    output = io.StringIO()
    with watching_steps() as placed, contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        try:
            status = dispatch(list(arguments))
        except Exception:
            traceback.print_exc()
            status = 1
    return Outcome(
        status, output.getvalue(), _newest_run_id(), placed.variable_devices, placed.host_operations
    )


def _newest_run_id():
    try:
        return find_run(open_store(), "last").id
    except UserError:  # no command has started a run
        return None
