"""Progress of one step of preparation: a bar on a terminal, a line now and then elsewhere."""

import time
from contextlib import AbstractContextManager
from typing import Any

from orchestrator.terminal import byte_size, is_interactive, note

SECONDS_BEFORE_BAR = 0.5
SECONDS_BETWEEN_LINES = 10


class ProgressBar(AbstractContextManager["ProgressBar"]):
    """The progress of one step, which shows nothing if the step is soon done."""

    def __init__(self, title: str, total: int | None, unit: str = "rows") -> None:
        self.title = title
        self.total = total
        self._unit = unit
        self.done = 0
        self._shown_at = time.monotonic()
        self._bar: Any = None

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()

    def advance(self, amount: int) -> None:
        self.done += amount
        waited = time.monotonic() - self._shown_at
        if not is_interactive():
            if waited > SECONDS_BETWEEN_LINES:
                note(f"{self.title}: {self._amounts()}")
                self._shown_at = time.monotonic()
        elif waited > SECONDS_BEFORE_BAR:
            self._bar = self._bar or self._start_bar()
            self._bar.update(self._bar.task_ids[0], completed=self.done, amounts=self._amounts())

    def _amounts(self) -> str:
        amounts = [self.done]
        if self.total:
            amounts.append(self.total)
        if self._unit == "bytes":
            return " of ".join(map(byte_size, amounts))
        return " of ".join(f"{amount:,}" for amount in amounts) + f" {self._unit}"

    def _start_bar(self) -> Any:
        from rich import console, progress

        bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TextColumn("{task.fields[amounts]}"),
            progress.TimeRemainingColumn(),
            console=console.Console(stderr=True),
            transient=True,
            redirect_stdout=False,
        )
        bar.add_task(self.title, total=self.total, completed=self.done, amounts="")
        bar.start()
        return bar
