"""One trial of a sweep over a script. It gets a new process, as the script would under Python."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

from orchestrator.config.schema import Config
from orchestrator.config.script import Script
from orchestrator.config.user_code import code_root, user_root
from orchestrator.devices import runtime
from orchestrator.devices.session import accept_assignment
from orchestrator.errors import OrchestratorError, RunFailed, Stopped
from orchestrator.files import link_or_copy, workspace
from orchestrator.run.open_run import started_command
from orchestrator.run.result import RunResult
from orchestrator.run.train import Trial, ended_trial, open_trial
from orchestrator.scripts.command import UNSEEN_DATA, execute_script
from orchestrator.scripts.private_folder import PrivateFolder
from orchestrator.scripts.session import NotTheSameRun, ScriptRun
from orchestrator.terminal import count, listed, note, warn
from orchestrator.tracking.session import open_store
from orchestrator.training.callbacks.pruning import Pruner, PruningReport

OUTPUTS = "outputs"  # among the run's files


def run_script_trial(config: Config, overrides: Sequence[str], trial: Trial, prune: Pruner) -> RunResult:
    """Like `train_trial`, with the script from the snapshot that `code_root` has named."""
    ours, theirs = Pipe()
    command = [sys.executable, "-P", "-m", __name__, str(theirs.fileno())]
    with (
        ours,
        subprocess.Popen(
            command,
            env={"PYTHONHASHSEED": "0", **os.environ},
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
        ) as process,
    ):
        theirs.close()
        gpus = runtime.state.assigned
        ours.send((config, overrides, Trial(trial.parent, trial.key, trial.name), user_root(), gpus))
        is_stopping = False
        while True:
            if trial.stop and trial.stop.is_set() and not is_stopping:
                process.terminate()
                is_stopping = True
            if not ours.poll(0.2) and process.poll() is None:
                continue
            try:
                message = ours.recv() if ours.poll() else None
            except (EOFError, OSError):
                message = None
            if isinstance(message, PruningReport):
                ours.send(prune(message))
            elif isinstance(message, RunResult):
                return message
            elif message is None and process.wait() >= 0:
                raise RunFailed(f"The script's process ended with status {process.returncode}.")
            else:
                raise message or Stopped()  # a process that was killed goes on from its checkpoint


def _serve(worker: Connection) -> RunResult:
    config, overrides, trial, snapshot, gpus = worker.recv()
    if gpus is not None:
        accept_assignment(gpus)

    def ask(report: PruningReport) -> bool:
        worker.send(report)
        return bool(worker.recv())

    with started_command() as command, contextlib.ExitStack() as stack:
        store = open_store(config.tracking.uri)
        if result := ended_trial(store, trial):
            return result
        with code_root(snapshot):
            run = stack.enter_context(open_trial(command, store, config, overrides, trial, UNSEEN_DATA))
            modules = Script(config.script).modules()
        trials = workspace() / "trials" / trial.parent
        folder = PrivateFolder(trials / trial.key, trials / "claims")
        home = folder.inside(Path(config.script.path or "").parent)
        folder.enter()
        # Real copies, so that a path made from the script's `__file__` stays in the trial's folder.
        for relative, file in modules.items():
            folder.own(home / relative)
            (home / relative).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, home / relative)
        with code_root(home):
            result = execute_script(ScriptRun(run, ask))
        outputs = [
            pair for pair in folder.written() if pair[0] not in [home / relative for relative in modules]
        ]
        for file, place in outputs:
            link_or_copy(file, run.recorder.files / OUTPUTS / place)
        if outputs:
            note(f"The script wrote {count(len(outputs), 'file')}, now in {run.recorder.files / OUTPUTS}")
        if changed := [str(file) for file in folder.changed_originals()]:
            warn(
                f"{listed(changed, 3)} changed while this trial ran.\n"
                "If the script writes there, all trials share it."
            )
    os.chdir(trials)
    shutil.rmtree(trials / trial.key, ignore_errors=True)
    return result


def _end_with_the_worker(worker_id: int) -> None:
    while os.getppid() == worker_id:
        threading.Event().wait(0.5)
    os.kill(os.getpid(), signal.SIGTERM)


def _main() -> None:
    worker = Connection(int(sys.argv[1]))
    os.set_inheritable(worker.fileno(), False)
    threading.Thread(target=_end_with_the_worker, args=(os.getppid(),), daemon=True).start()
    outcome: object
    try:
        outcome = _serve(worker)
    except KeyboardInterrupt:
        outcome = Stopped()
    except NotTheSameRun as difference:
        outcome = RunFailed(
            f"It cannot go on, because {difference}.\nPut the data back, or pass resume=never."
        )
    except OrchestratorError as error:
        outcome = RunFailed(str(error)) if isinstance(error, RunFailed) else error
    with contextlib.suppress(OSError):
        worker.send(outcome)


if __name__ == "__main__":
    _main()
