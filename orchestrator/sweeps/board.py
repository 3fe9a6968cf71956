"""The sweep's trials in the terminal: a live table while it runs, and a ranked one at the end."""

import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from orchestrator.sweeps.objective import Objective, ranked
from orchestrator.sweeps.space import Space
from orchestrator.sweeps.trial import TrialRecord
from orchestrator.terminal import duration, is_interactive, note

_STYLES = {"running": "cyan", "pruned": "dim", "failed": "red"}
REDRAW_SECONDS = 0.25
MOST_REMEMBERED_LINES = 1000


class Board:
    def __init__(self, space: Space, trials: Sequence[TrialRecord], planned: int) -> None:
        self._space, self._trials, self._planned = space, trials, planned
        self._live: Live | None = None
        self._drawn_at = 0.0
        self._warnings: set[str] = set()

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
        rows = [*running, *ended][: max(3, self._live.console.height - 6)]
        count = Text(f"{len(ended)} of {self._planned} trials done: {tally(self._trials)}")
        self._live.update(Group(trial_table(self._space, rows, objective), count), refresh=True)
        self._drawn_at = time.monotonic()

    def say(self, trial: TrialRecord, message: str) -> None:
        note(f"Trial {trial.number} ({self._space.name(trial.choices)}) {message}")

    def relay(self, trial: TrialRecord, line: str) -> None:
        """A line that a trial printed. A warning that every trial gives is shown once."""
        if line in self._warnings:
            return
        if line.startswith("warning: ") and len(self._warnings) < MOST_REMEMBERED_LINES:
            self._warnings.add(line)
        note(f"[{trial.number}] {line}")

    def announce_end(self, trial: TrialRecord, objective: Objective | None) -> None:
        done = f"{sum(other.ended for other in self._trials)} of {self._planned}"
        if trial.state == "failed":
            self.say(trial, f"failed ({done}):\n{trial.error}")
        elif self._live is None and objective:
            self.say(
                trial, f"{trial.state} at step {trial.steps}: {objective.metric} {score_text(trial)} ({done})"
            )


def tally(trials: Sequence[TrialRecord]) -> str:
    counts: Counter[str] = Counter(trial.state for trial in trials)
    states = ("finished", "pruned", "failed", "running")
    return ", ".join(f"{counts[state]} {state}" for state in states if counts[state]) or "none has started"


def trial_table(space: Space, trials: Sequence[TrialRecord], objective: Objective | None) -> Table:
    table = Table(box=None, pad_edge=False, header_style="bold")
    labels = space.labels()
    # Many columns would each be too narrow to read.
    apart = sum(max(len(label), 8) + 2 for label in labels.values()) + 55 <= Console().width
    table.add_column("trial", justify="right", no_wrap=True)
    for label in labels.values() if apart else ["settings"]:
        table.add_column(Text(label), overflow="fold")
    for heading in (objective.metric if objective else "score", "steps", "time"):
        table.add_column(Text(heading), justify="right", no_wrap=True)
    table.add_column("status", no_wrap=True)
    table.add_column("run", no_wrap=True)
    for trial in trials:
        values = {label: space.shown(key, trial.choices.get(key, "")) for key, label in labels.items()}
        settings = values.values() if apart else [" ".join(f"{key}={value}" for key, value in values.items())]
        seconds = duration(trial.seconds) if trial.seconds else ""
        cells = [
            trial.number,
            *settings,
            score_text(trial),
            trial.steps,
            seconds,
            trial.state,
            (trial.run_id or "")[:8],
        ]
        table.add_row(*(Text(str(cell)) for cell in cells), style=_STYLES.get(trial.state))
    return table


def print_ranking(
    space: Space, trials: Sequence[TrialRecord], objective: Objective | None, most: int
) -> None:
    order = ranked(trials, objective)
    shown = [trial for place, trial in enumerate(order) if place < most or trial.state == "failed"][
        : 2 * most
    ]
    Console(file=sys.stdout).print(trial_table(space, shown, objective))
    if len(shown) < len(order):
        print(f"... and {len(order) - len(shown)} more")


def score_text(trial: TrialRecord) -> str:
    return (
        ""
        if trial.score is None
        else f"{trial.score:.4f}"
        if 0.01 <= abs(trial.score) < 1000
        else f"{trial.score:.4g}"
    )
