"""End a script whose run can no longer be saved, in a way that the script cannot take for its own error."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from orchestrator.errors import disk_full_error, is_disk_full, is_forbidden
from orchestrator.runs.open_run import OpenRun


class FailedWrites:
    """Carries a full disk or a read-only store from inside a script to the command that runs it."""

    def __init__(self, run: OpenRun) -> None:
        self._run = run
        self._ends_script = False
        self._failure: OSError | None = None

    @contextlib.contextmanager
    def ending_script(self) -> Iterator[None]:
        """Run the script within this. It raises a noted failure, whatever the script has made of it."""
        self._ends_script = True
        try:
            yield
            if self._failure:
                raise self._failure
        except Exception as error:
            if error is self._failure or is_disk_full(error):
                self._run.recorder.status_on_error = "KILLED"  # nothing is wrong with the run
            raise

    @contextlib.contextmanager
    def noting(self) -> Iterator[None]:
        """Wrap a call that the script makes into our code."""
        if self._failure:
            raise SystemExit(1)
        try:
            yield
        except Exception as error:
            failure = disk_full_error(error) or self._refusal_by_store(error)
            if not (failure and self._ends_script):
                raise
            self._failure = failure
            raise SystemExit(1) from None

    def _refusal_by_store(self, error: Exception) -> OSError | None:
        if not isinstance(error, OSError) or not is_forbidden(error):
            return None
        if not Path(os.fsdecode(error.filename)).is_relative_to(self._run.recorder.files.parent):
            return None
        return OSError(error.errno, error.strerror, error.filename)
