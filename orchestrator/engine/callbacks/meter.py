"""Log the training loss, the learning rate, throughput and time at the end of each window of steps."""

import contextlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

import numpy as np

from orchestrator.data.batches import Block
from orchestrator.engine.callbacks.base import Callback, Logs, Record
from orchestrator.engine.learning_rates import LearningRates
from orchestrator.engine.progress import Progress
from orchestrator.runtime.clock import TimeLedger

_DETAIL_EVERY_S = 10.0
_MOST_POINTS = 200
_ROUND_INTERVALS = (10, 20, 50, 100, 200, 500, 1000, 2000, 5000)
# Beyond this, an interval must be over in about a second, or a long run's curve would be slow to appear.
_LONGEST_FOR_ANY_MODEL = 1000
_BRIEF_S = 1.5


def default_log_interval(total_steps: int, step_s: float) -> int:
    """Return a round number that gives a curve of a few hundred points."""
    longest = max(_LONGEST_FOR_ANY_MODEL, _BRIEF_S / step_s)
    allowed = [interval for interval in _ROUND_INTERVALS if interval <= longest]
    return next((interval for interval in allowed if total_steps <= interval * _MOST_POINTS), allowed[-1])


@dataclass
class Meter(Callback):
    """Throughput leaves out start-up, compiling, evaluation and saving.

    Put this after the callbacks that may end the run, so that the last window is logged.
    """

    every: int | None  # None for a window that ends whenever an earlier callback has scores
    record: Record
    ledger: TimeLedger
    sample_device: Callable[[], dict[str, float]]
    rates: LearningRates  # the first is logged
    token_fields: Collection[str] = ()

    @contextlib.contextmanager
    def running(self, progress: Progress) -> Iterator[None]:
        self._window_start = self._counts(progress)
        self._detail_at = sum(self.ledger.seconds().values())
        self._last_rates = self.rates.last(progress)
        yield

    def after_steps(self, progress: Progress, block: Block) -> None:
        progress.examples += block.count * block.rows
        progress.tokens += block.tokens(self.token_fields)
        if self.rates.variables:
            self._last_rates = self.rates.last(progress)  # now, before a plateau lowers them

    def steps_until_due(self, step: int) -> int | None:
        return self.every and self.every - step % self.every

    def is_due(self, progress: Progress) -> bool:
        return True  # each evaluation gets a time, against which its scores can be drawn

    def on_due(self, progress: Progress, logs: Logs) -> None:
        ends_window = bool(logs)
        if self.every:
            ends_window = progress.step % self.every == 0
        metrics = {}
        if ends_window or progress.finished:
            metrics = self._read_window(progress)
        # The last step's time is logged when the run has really ended.
        if (metrics or logs) and not progress.finished:
            metrics |= self._read_time()
        if metrics:
            self.record.log_metrics(progress.step, metrics)
        # The last, short window stays open, so that an extended run has the curve of a longer one.
        if ends_window:
            progress.sums = {}

    def _read_window(self, progress: Progress) -> dict[str, float]:
        now = self._counts(progress)
        examples, tokens, seconds = now - self._window_start
        self._window_start = now
        metrics = {}
        if self.rates.variables:
            metrics["train/learning_rate"] = self._last_rates[0]
        metrics |= {f"train/{name}": mean for name, mean in progress.means.items()}
        if examples:
            metrics["throughput/examples_per_s"] = examples / seconds
            metrics["throughput/mean_examples_per_s"] = now[0] / now[2]
            if self.token_fields:
                metrics["throughput/tokens_per_s"] = tokens / seconds
        return metrics

    def _read_time(self) -> dict[str, float]:
        """Return the total, and now and then its parts and the device's load."""
        times = self.ledger.metrics()
        if times["time/total_s"] - self._detail_at < _DETAIL_EVERY_S:
            return {"time/total_s": times["time/total_s"]}
        self._detail_at = times["time/total_s"]
        return times | self.sample_device()

    def _counts(self, progress: Progress) -> np.ndarray:
        seconds = self.ledger.seconds()
        return np.array(
            [progress.examples, progress.tokens, seconds["input"] + seconds["compute"] + seconds["other"]]
        )
