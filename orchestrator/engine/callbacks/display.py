"""A run's progress: a bar on a terminal, and plain lines elsewhere."""

import contextlib
import math
import operator
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

from orchestrator.data.batches import Block
from orchestrator.engine.callbacks.base import Callback, Logs
from orchestrator.engine.progress import Progress
from orchestrator.terminal import duration, is_interactive, note, score_text

_BAR_EVERY_S = 0.25
_LINE_EVERY_S = 15.0
_SCORES_EVERY_S = 1.0
# The first calls are short, and their overhead would dominate an estimate.
_ESTIMATE_AFTER_S = 0.5
_ESTIMATE_AFTER_CALLS = 20
_THROUGHPUT_AFTER_STEPS = 100


def scores_text(scores: dict[str, float]) -> str:
    return "  ".join(f"{name} {score_text(value)}" for name, value in scores.items())


class Display(Callback):
    """Shows the position, the pace, and the score that is logged as `main_metric`."""

    follows_evaluation = True

    def __init__(self, steps_per_epoch: int, main_metric: str) -> None:
        self._steps_per_epoch = steps_per_epoch
        self._main_metric = main_metric
        self._live: Any = None
        self._shown_at = time.monotonic()
        self._scores_at = 0.0
        self._recent: deque[tuple[float, int, int]] = deque(maxlen=200)
        self._loss = ""

    @contextlib.contextmanager
    def running(self, progress: Progress) -> Iterator[None]:
        if is_interactive():
            from rich.console import Console
            from rich.live import Live

            console = Console(stderr=True, markup=False, highlight=False)
            self._live = Live(console=console, auto_refresh=False, transient=True)
        with self._live or contextlib.nullcontext():
            yield

    def after_steps(self, progress: Progress, block: Block) -> None:
        now = time.monotonic()
        self._recent.append((now, progress.step, progress.examples))
        self._loss = f"loss {score_text(progress.means.get('loss', 0))}"
        unshown_s = now - self._shown_at
        if self._live and unshown_s >= _BAR_EVERY_S:
            self._shown_at = now
            self._live.update(self._bar(progress), refresh=True)
        elif unshown_s >= _LINE_EVERY_S:
            self._shown_at = now
            note(f"{self._position(progress)}  {self._pace(progress)}")

    def on_due(self, progress: Progress, logs: Logs) -> None:
        now = time.monotonic()
        if not (progress.finished or now - self._scores_at >= _SCORES_EVERY_S):
            return
        is_first = not self._scores_at
        self._scores_at = self._shown_at = now
        main = {name: value for name, value in logs.items() if name == self._main_metric}
        pace = self._loss if self._live else self._pace(progress)
        note("  ".join(filter(None, [self._position(progress), pace, scores_text(main)])))
        if is_first:
            self._recent.clear()  # this evaluation was compiled, and says nothing of the pace to come

    def _bar(self, progress: Progress) -> Any:
        from rich.progress_bar import ProgressBar
        from rich.table import Table

        row = Table.grid(padding=(0, 2))
        width = max(5, min(30, self._live.console.width - 66))
        bar = ProgressBar(progress.total_steps, progress.step, width=width)
        row.add_row(self._position(progress), bar, self._pace(progress))
        return row

    def _position(self, progress: Progress) -> str:
        epoch = math.ceil(progress.step / self._steps_per_epoch)
        epochs = math.ceil(progress.total_steps / self._steps_per_epoch)
        step = f"step {progress.step}/{progress.total_steps}"
        if epochs == 1:
            return step
        if self._live:
            return f"epoch {epoch}/{epochs}"
        return f"epoch {epoch}/{epochs}  {step}"

    def _pace(self, progress: Progress) -> str:
        text = self._loss
        if len(self._recent) > 1:
            seconds, steps, examples = map(operator.sub, self._recent[-1], self._recent[0])
            is_settled = seconds >= _ESTIMATE_AFTER_S or len(self._recent) >= _ESTIMATE_AFTER_CALLS
            if is_settled or steps >= _THROUGHPUT_AFTER_STEPS:
                text += f"  {examples / max(seconds, 1e-6):,.0f} examples/s"
            if is_settled and not progress.finished:
                text += f"  {duration((progress.total_steps - progress.step) * seconds / steps)} left"
        return text
