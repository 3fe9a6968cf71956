"""Run code in a view, as a trial does: `python in_a_view.py GUARD USER_ID CODE`.

It prints what the code prints, and then the names of the files that the code wrote.
"""

import ctypes
import os
import sys
import tempfile
import traceback
from multiprocessing.connection import Pipe
from pathlib import Path

from orchestrator.errors import OrchestratorError
from orchestrator.workloads.script.isolation import private_folder, seccomp, write_guard

PR_SET_DUMPABLE = 4


def trial(connection, code):
    def ask(question):
        connection.send(question)
        return connection.recv()

    store = [Path(".orchestrator"), Path("mlflow.db")]
    view = private_folder.view_of_working_folder(Path(".orchestrator/trials/sweep/0"), store)
    view.create()
    folder = private_folder.PrivateFolder(view)
    folder.enter(ask, code)
    try:
        exec(code, {"os": os, "Path": Path, "ORIGINAL": view.original})
    except Exception:
        traceback.print_exc()
        folder.raise_if_refused(has_failed=True)
        return 1
    folder.raise_if_refused(has_failed=False)
    print("WROTE", *sorted(str(name) for _, name in view.written()))
    return 0


def main(guard, user, code):
    private_folder._MOST_LINKS = 20
    private_folder._LARGEST_DATABASE_COPIED_AT_START = 10_000
    private_folder._LARGEST_COPIED_DATABASE = 100_000
    write_guard.MOST_COPIED_FILES = 300
    if guard == "copy":
        seccomp.is_possible = lambda: False
    tempfile.gettempdir()
    if int(user) != os.getuid():
        os.setgid(int(user))
        os.setuid(int(user))
        ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 1, 0, 0, 0)  # as for a process that this user started
    ours, theirs = Pipe()
    if child := os.fork():
        theirs.close()
        if guard != "copy":
            ours.send(write_guard.answer(ours.recv()))
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    try:
        return trial(theirs, code)
    except OrchestratorError as error:
        print("error:", error, file=sys.stderr)
        return error.exit_status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
