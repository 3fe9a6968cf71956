"""What is logged at the end of each window of steps."""

from collections.abc import Callable, Collection

import numpy as np

from orchestrator.data.batches import Block
from orchestrator.diagnostics.clock import TimeLedger
from orchestrator.training.progress import Progress

_DETAIL_EVERY_S = 10.0


class Meter:
    """Throughput leaves out start-up, compiling, evaluation and saving."""

    def __init__(
        self,
        ledger: TimeLedger,
        progress: Progress,
        ragged: Collection[str],
        sample_device: Callable[[], dict[str, float]],
    ) -> None:
        self._ledger, self._progress = ledger, progress
        self._ragged, self._sample_device = ragged, sample_device
        self._window_start = self._counts()
        self._detail_at = sum(ledger.seconds().values())

    def count(self, block: Block) -> None:
        self._progress.examples += block.count * block.rows
        self._progress.tokens += sum(int(np.count_nonzero(block.arrays[name])) for name in self._ragged)

    def read_window(self) -> dict[str, float]:
        now = self._counts()
        examples, tokens, seconds = now - self._window_start
        self._window_start = now
        metrics = {f"train/{name}": mean for name, mean in means(self._progress).items()}
        if examples:
            metrics["throughput/examples_per_s"] = examples / seconds
            metrics["throughput/mean_examples_per_s"] = now[0] / now[2]
            if self._ragged:
                metrics["throughput/tokens_per_s"] = tokens / seconds
        return metrics

    def read_time(self) -> dict[str, float]:
        """The total, and now and then its parts and the device's load."""
        times = self._ledger.metrics()
        if times["time/total_s"] - self._detail_at < _DETAIL_EVERY_S:
            return {"time/total_s": times["time/total_s"]}
        self._detail_at = times["time/total_s"]
        return times | self._sample_device()

    def _counts(self) -> np.ndarray:
        seconds = self._ledger.seconds()
        training_s = seconds["input"] + seconds["compute"] + seconds["other"]
        return np.array([self._progress.examples, self._progress.tokens, training_s])


def means(progress: Progress) -> dict[str, float]:
    return {name: total / weight for name, (total, weight) in progress.sums.items() if weight}
