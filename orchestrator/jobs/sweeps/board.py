"""The sweep's trials in the terminal: a live table while it runs, and a ranked one at the end."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.live import Live
from rich.text import Text

from orchestrator.engine.objective import Objective
from orchestrator.jobs.sweeps.space import Space
from orchestrator.jobs.sweeps.trials import TrialRecord, ranked
from orchestrator.reports import wording
from orchestrator.reports.tables import TableColumn, natural_width, text_table
from orchestrator.terminal import duration, is_interactive, note

_STYLES = {"running": "cyan", "pruned": "dim", "failed": "red"}
REDRAW_SECONDS = 0.25
MOST_REMEMBERED_LINES = 1000


class Board:
    def __init__(
        self, space: Space, trials: Sequence[TrialRecord], planned: int, noun: str = "trial"
    ) -> None:
        self._noun = noun
        self._space = space
        self._trials = trials
        self._planned = planned
        self._live: Live | None = None
        self._drawn_at = 0.0
        self._warnings: set[str] = set()

    @property
    def _total(self) -> int:
        return max(self._planned, len(self._trials))  # a population replaces all members that diverge

    @contextmanager
    def shown(self) -> Iterator[None]:
        if not is_interactive():
            yield
            return
        with Live(console=Console(stderr=True), transient=True, auto_refresh=False) as self._live:
            yield

    def redraw(self, objective: Objective | None) -> None:
        if self._live is None or time.monotonic() - self._drawn_at < REDRAW_SECONDS:
            return
        running = [trial for trial in self._trials if trial.state == "running"]
        ended = ranked((trial for trial in self._trials if trial.ended), objective)
        console = self._live.console
        room = max(4, console.height - 5)
        rows = [*running, *ended][:room]
        lines = trial_table(self._space, rows, objective, console.width).splitlines()[:room]
        count = f"{len(ended)} of {self._total} {self._noun}s done: {tally(self._trials)}"
        text = Text("\n".join([*lines, count]))
        for state, style in _STYLES.items():
            text.highlight_words([state], style)
        self._live.update(text, refresh=True)
        self._drawn_at = time.monotonic()

    def say(self, trial: TrialRecord, message: str) -> None:
        if self._noun == "trial":
            message = f"({self._space.name(trial.choices)}) {message}"
        note(f"{self._noun.capitalize()} {trial.number} {message}")

    def relay(self, trial: TrialRecord, line: str) -> None:
        """Show a line that a trial printed. A warning that every trial gives is shown once."""
        if line in self._warnings:
            return
        if line.startswith("warning: ") and len(self._warnings) < MOST_REMEMBERED_LINES:
            self._warnings.add(line)
        note(f"[{trial.number}] {line}")

    def announce_end(self, trial: TrialRecord, objective: Objective | None) -> None:
        done = f"{sum(other.ended for other in self._trials)} of {self._total}"
        if trial.state == "failed":
            self.say(trial, f"failed ({done}):\n{trial.error}")
        elif self._live is None and objective:
            message = f"{trial.state} at step {trial.steps}"
            if trial.score is not None:
                message += f": {objective.metric} {wording.score(trial.score)}"
            self.say(trial, f"{message} ({done})")


def tally(trials: Sequence[TrialRecord]) -> str:
    counts: Counter[str] = Counter(trial.state for trial in trials)
    states = ("finished", "pruned", "failed", "running")
    return ", ".join(f"{counts[state]} {state}" for state in states if counts[state]) or "none has started"


def trial_table(space: Space, trials: Sequence[TrialRecord], objective: Objective | None, width: int) -> str:
    number = TableColumn("trial", [str(trial.number) for trial in trials], numeric=True)
    settings = [
        TableColumn(label, [space.shown(key, trial.choices.get(key, "")) for trial in trials])
        for key, label in space.labels().items()
    ]
    metric = objective.metric if objective else "score"
    outcome = [
        TableColumn(metric, [wording.score(trial.score) for trial in trials], numeric=True),
        TableColumn("steps", [str(trial.steps) for trial in trials], numeric=True),
        TableColumn(
            "time", [duration(trial.seconds) if trial.seconds else "" for trial in trials], numeric=True
        ),
        TableColumn("status", [trial.state for trial in trials]),
        TableColumn("run", [(trial.run_id or "")[:8] for trial in trials]),
    ]
    if any(trial.source is not None for trial in trials):
        origins = ["" if trial.source is None else f"{trial.source} at {trial.since}" for trial in trials]
        outcome.insert(0, TableColumn("from", origins))
    if natural_width([number, *settings, *outcome]) > width:
        settings = [TableColumn("settings", [space.name(trial.choices) for trial in trials], folds=True)]
    return text_table([number, *settings, *outcome], width)
