"""Start commands and scripts as new processes. They are forked from one that has done the slow imports."""

import json
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

PROGRAMS = Path(__file__).with_name("programs")
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.workloads.script.preloaded"])


def command(folder, *arguments, kill_at=None, by=signal.SIGKILL):
    """`python -m orchestrator ...`. It gets the signal at step `kill_at`, with its checkpoints on disk."""
    return _launch(folder, _command, [str(word) for word in arguments], kill_at, by)


def python(folder, script, *arguments):
    return _launch(folder, _python, [str(script), *arguments])


def result_of(done):
    """What one of the programs reports."""
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.rpartition("RESULT")[2])


def _launch(folder, target, *arguments):
    Path(folder).mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        streams = Path(scratch, "out"), Path(scratch, "err")
        process = _context.Process(target=_redirected, args=(folder, streams, target, *arguments))
        process.start()
        process.join()
        return subprocess.CompletedProcess(
            arguments, process.exitcode, *(each.read_text() for each in streams)
        )


def _redirected(folder, streams, target, *arguments):
    os.chdir(folder)
    for descriptor, file in enumerate(streams, 1):
        os.dup2(os.open(file, os.O_WRONLY | os.O_CREAT), descriptor)
    target(*arguments)


def _python(arguments):
    import tensorflow as tf

    tf.config.threading.set_inter_op_parallelism_threads(1)  # or fit itself would vary from run to run
    sys.argv, sys.path[0] = arguments, str(Path(arguments[0]).resolve().parent)
    runpy.run_path(os.path.abspath(arguments[0]), run_name="__main__")


def _command(arguments, kill_at, number):
    from orchestrator.cli.main import main
    from orchestrator.engine.loop import Loop

    advance = Loop._advance

    def advance_or_die(loop, feeder, progress):
        nonlocal kill_at
        if kill_at is not None and progress.step >= kill_at:
            kill_at = None
            loop.saver.checkpoints.wait()
            os.kill(os.getpid(), number)
        advance(loop, feeder, progress)

    Loop._advance = advance_or_die
    os.environ.setdefault("PYTHONHASHSEED", "0")  # all of these processes have their parent's
    sys.argv, sys.orig_argv = ["orchestrator", *arguments], [sys.executable, "-m", "orchestrator", *arguments]
    sys.path.insert(0, "")
    main()
