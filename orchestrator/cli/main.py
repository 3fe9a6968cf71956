"""The entry point: pick the command, and turn errors into a message and an exit status."""

import atexit
import gc
import importlib
import os
import signal
import sys
from typing import NoReturn

from orchestrator.errors import OrchestratorError, Stopped, UserError, did_you_mean, disk_full_error
from orchestrator.terminal import discard_output, note, outlive_readers, use_utf8

# Each command's function in this package, its arguments and its purpose. Only the one called is imported.
COMMANDS = {
    "run": ("script.run", "[-m] SCRIPT.py [args]", "run a Keras script: tracked, resumable and quicker"),
    "resume": ("resume.resume", "RUN [overrides]", "continue or extend a run or a sweep"),
    "fork": ("resume.fork", "RUN [overrides]", "start a new run from a checkpoint, under other settings"),
    "rerun": ("rerun.run", "RUN", "train a run again from its stored config and code, and compare"),
    "prepare": ("prepare.run", "[overrides]", "prepare the data only"),
    "runs": ("tables.list_runs", "", "list runs and sweeps"),
    "compare": ("tables.compare_runs", "RUN...", "compare runs, or the trials of a sweep"),
    "ui": ("ui.run", "", "open the MLflow UI"),
    "clean": ("clean.run", "", "free the disk of caches and old checkpoints"),
    "predict": ("model.predict", "RUN INPUT", "predict the rows of a file or a folder"),
    "chat": ("model.chat", "RUN", "talk to a chatbot"),
    "evaluate": ("model.evaluate", "RUN [INPUT]", "score a run"),
    "export": ("model.export", "RUN DIR", "write a self-contained model folder"),
    "diagnose": ("diagnose.run", "RUN|SCRIPT.py", "say what makes training slow"),
    "doctor": ("doctor.run", "", "check the devices, the store and Ray"),
    "init": ("init.run", "DIR", "write a small project to start from"),
}
# These keep working when their output is closed, as by `| head` or a lost terminal.
_TRAINING_COMMANDS = ("train", "run", "resume", "fork", "rerun", "prepare")
_NOT_COMMANDS = {
    "train": "Training needs none: python -m orchestrator +experiment=NAME",
    "sweep": "A sweep needs none: python -m orchestrator -m +experiment=NAME key=a,b",
    "serve": "MLflow serves what `export RUN DIR` writes: mlflow models serve --env-manager local -m DIR",
}


def main() -> NoReturn:
    use_utf8()
    # Importing TensorFlow and MLflow makes a million long-lived objects, so collect garbage less often.
    gc.set_threshold(50_000)
    sys.excepthook = _print_traceback
    our_main = sys.modules["__main__"]
    status = dispatch(sys.argv[1:])
    if status > 128:
        # A thread may still be compiling or gathering, and Python would wait for it or crash under it.
        atexit._run_exitfuncs()
        sys.stdout.flush()
        os._exit(status)
    # Python then skips seconds of collecting, but that is also what closes the files that a script left open.
    if sys.modules["__main__"] is our_main:
        gc.freeze()
    sys.exit(status)


def dispatch(arguments: list[str]) -> int:
    status = 0
    try:
        command, rest = _split_command(arguments)
        if command in _TRAINING_COMMANDS:
            outlive_readers()
        module, function = (COMMANDS[command][0] if command in COMMANDS else "train.run").split(".")
        status = getattr(importlib.import_module(f"orchestrator.cli.{module}"), function)(rest) or 0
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
        discard_output(sys.stdout.fileno())
    except Exception as error:
        from orchestrator.runtime.file_errors import explain_forbidden

        if full := disk_full_error(error):
            note(f"error: the disk is full ({full}).\nMake room, then run the same command again.")
            return 1
        if not (plain := explain_forbidden(error)):
            raise
        note(f"error: {plain}")
        return plain.exit_status
    return status


def _print_traceback(_type: object, error: BaseException, _frames: object) -> None:
    from orchestrator.runtime.stacks import format_user_traceback

    note(format_user_traceback(error))


def _split_command(arguments: list[str]) -> tuple[str, list[str]]:
    first = next(iter(arguments), "")
    if first in COMMANDS:
        return first, arguments[1:]
    if first in _NOT_COMMANDS:
        raise UserError(f"{first} is not a command.\n{_NOT_COMMANDS[first]}")
    if first and "=" not in first and first[0] not in "-~":
        raise UserError(
            f"{first} is not a command. {did_you_mean(first, COMMANDS)}\nTo train, pass +experiment=NAME."
        )
    return "train", arguments
