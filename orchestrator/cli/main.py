"""The entry point: pick the command, and turn errors into a message and an exit status."""

import atexit
import gc
import importlib
import os
import signal
import sys
from typing import NoReturn

from orchestrator.cli import streams
from orchestrator.errors import OrchestratorError, Stopped, UserError, did_you_mean, is_disk_full
from orchestrator.terminal import note

COMMANDS = {
    "resume": ("RUN [overrides]", "continue or extend a run or a sweep"),
    "fork": ("RUN [overrides]", "start a new run from a checkpoint, under other settings"),
    "prepare": ("[overrides]", "prepare the data only"),
    "runs": ("", "list runs and sweeps"),
    "compare": ("RUN...", "compare runs, or the trials of a sweep"),
    "ui": ("", "open the MLflow UI"),
    "clean": ("", "free the disk of caches and old checkpoints"),
    "predict": ("RUN INPUT", "predict the rows of a file or a folder"),
    "chat": ("RUN", "talk to a chatbot"),
    "evaluate": ("RUN [INPUT]", "score a run"),
    "export": ("RUN DIR", "write a self-contained model folder"),
    "diagnose": ("RUN|SCRIPT.py", "say what makes training slow"),
    "doctor": ("", "check the devices, the store and Ray"),
    "init": ("DIR", "write a small project to start from"),
}
# Their work is worth more than their output, so it goes on when nobody reads that.
_TRAINING_COMMANDS = ("train", "resume", "fork", "prepare")
_NOT_COMMANDS = {
    "train": "Training needs none: python -m orchestrator +experiment=NAME",
    "sweep": "A sweep needs none: python -m orchestrator -m +experiment=NAME key=a,b",
    "serve": "MLflow serves what `export RUN DIR` writes: mlflow models serve --env-manager local -m DIR",
}


def main() -> NoReturn:
    streams.use_utf8()
    # TensorFlow and MLflow import a million lasting objects, which the collector would keep visiting.
    gc.set_threshold(50_000)
    sys.excepthook = _print_traceback
    status = dispatch(sys.argv[1:])
    if status > 128:
        # A thread may still be compiling or gathering, and Python would wait for it or crash under it.
        atexit._run_exitfuncs()
        sys.stdout.flush()
        os._exit(status)
    gc.freeze()
    sys.exit(status)


def dispatch(arguments: list[str]) -> int:
    try:
        command, rest = _split_command(arguments)
        if command in _TRAINING_COMMANDS:
            streams.outlive_readers()
        importlib.import_module(f"orchestrator.cli.{command}").run(rest)
        sys.stdout.flush()
    except OrchestratorError as error:
        note(f"error: {error}")
        return error.exit_status
    except Stopped as stop:
        note(stop.message or "Stopped.")
        return stop.exit_status
    except KeyboardInterrupt:
        note("Stopped.")
        return 128 + signal.SIGINT
    except BrokenPipeError:
        if command in _TRAINING_COMMANDS:
            raise  # the run has failed on a pipe of the user's own
        # The reader has seen enough, as with `| head`. Python would complain again at exit.
        streams.discard(sys.stdout.fileno())
    except OSError as error:
        if not is_disk_full(error):
            raise
        note(f"error: the disk is full ({error}).\nMake room, then run the same command again.")
        return 1
    return 0


def _print_traceback(_type: object, error: BaseException, _frames: object) -> None:
    from orchestrator.diagnostics.tracebacks import from_users_code

    note(from_users_code(error))


def _split_command(arguments: list[str]) -> tuple[str, list[str]]:
    first = arguments[0] if arguments else ""
    if first in COMMANDS:
        return first, arguments[1:]
    if first in _NOT_COMMANDS:
        raise UserError(f"{first} is not a command.\n{_NOT_COMMANDS[first]}")
    if first and "=" not in first and first[0] not in "-~":
        raise UserError(
            f"{first} is not a command. {did_you_mean(first, COMMANDS)}\nTo train, pass +experiment=NAME."
        )
    return "train", arguments
