"""Score a split of a config's run, in batches that the device has room for."""

from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow as tf

from orchestrator.data.fields import Rows
from orchestrator.engine.evaluation import Scored, Scorer, evaluation_batch_size
from orchestrator.engine.state import TrainingState
from orchestrator.runs.open_run import OpenRun
from orchestrator.runtime.devices.memory import is_out_of_memory
from orchestrator.tasks.base import Task
from orchestrator.terminal import warn


class SplitScorer:
    """Halves its batches whenever memory runs out. Their size changes a score's last bits, so it is state."""

    def __init__(
        self, run: OpenRun, task: Task, scorer: Scorer, variables: TrainingState, micro_batches: int
    ) -> None:
        self._run = run
        self._task = task
        self._scorer = scorer
        self._variables = variables
        self._usual_size = evaluation_batch_size(task.fields, run.config.trainer.batch_size, micro_batches)
        self._lowered_size: int | None = None

    def score(self, rows: Rows, calibrates: bool = False) -> Scored:
        means, per_row = self._gather(rows)
        if calibrates:
            self._task.calibrate(per_row)
        with self._variables.random_state_kept():
            return self._scorer.scored(means, per_row)

    def state(self) -> int | None:
        return self._lowered_size

    def restore(self, state: int) -> None:
        self._lowered_size = state

    def _gather(self, rows: Rows) -> Any:
        while True:
            size = min(self._lowered_size or self._usual_size, len(rows))
            try:
                with self._variables.random_state_kept():
                    return self._scorer.gathered(self._results(rows, max(size, 1)))
            except tf.errors.OpError as error:
                # Workers cannot go on together after one of them has failed.
                if not is_out_of_memory(error) or size <= 1 or self._run.config.device.workers > 1:
                    raise
            self._lowered_size = size // 2
            warn(f"out of device memory; evaluation goes on in batches of {self._lowered_size} rows.")

    def _results(self, rows: Rows, size: int) -> Iterator[Mapping]:
        for result in self._scorer.results(rows, size):
            self._run.cadence.stop.raise_if_requested()
            yield result
