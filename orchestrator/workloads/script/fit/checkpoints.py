"""The checkpoints of one call of `fit`. A script of many short calls keeps none for most of them."""

import shutil
import time
from pathlib import Path

from orchestrator.store.checkpoints.file import Checkpoint
from orchestrator.store.checkpoints.folder import FOLDER, INDEX, Checkpoints
from orchestrator.workloads.script.session import ScriptRun

# These are kept however short, which covers the usual script: a few stages, or five folds.
_CALLS_ALWAYS_KEPT = 5
# A later call is worth its checkpoint if training it again would take longer than both of these allow.
_SHORTEST_KEPT_S = 2.0
_BYTES_FOR_EACH_SECOND = 10e6


class FitCheckpoints(Checkpoints):
    """Leaves out the last checkpoint of a short call, which a resume then trains again to the same bits."""

    def __init__(self, script: ScriptRun, folder: Path) -> None:
        super().__init__(folder, script.run.config.checkpoint.keep, script.run.recorder.sync)
        self._script = script
        self._folder = folder
        self._started_at = time.monotonic()
        self.had_any = (folder / INDEX).exists()
        self.is_always_kept = self.had_any or script.fits <= _CALLS_ALWAYS_KEPT

    def save(self, checkpoint: Checkpoint) -> None:
        is_last = checkpoint.step >= checkpoint.progress["total_steps"]
        if not is_last or self.is_always_kept or self._has_taken_long(checkpoint):
            super().save(checkpoint)
            return
        self.wait()
        (self._folder / INDEX).unlink(missing_ok=True)
        shutil.rmtree(self._folder / FOLDER, ignore_errors=True)
        self._script.say_once(
            "Further calls of fit that are this short keep no checkpoint. A resume trains them again."
        )

    def _has_taken_long(self, checkpoint: Checkpoint) -> bool:
        size = sum(array.nbytes for arrays in checkpoint.arrays.values() for array in arrays)
        least_s = max(_SHORTEST_KEPT_S, size / _BYTES_FOR_EACH_SECOND)
        interval_s = self._script.run.config.checkpoint.every_seconds or least_s
        return time.monotonic() - self._started_at >= min(least_s, interval_s)
