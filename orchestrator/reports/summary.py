"""A run's record as the reports see it. Runs that other programs logged lack most of it."""

import json
import math
import shlex
import time
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from typing import Any

from orchestrator.config.script import FIT_CALL
from orchestrator.store.tracking import tags
from orchestrator.store.tracking.comparable import ScoreBasis, basis_of
from orchestrator.store.tracking.store import RunInfo, Store

THROUGHPUT = "throughput/examples_per_s"
MEAN_THROUGHPUT = "throughput/mean_examples_per_s"
TOTAL_TIME = "time/total_s"


@dataclass(frozen=True)
class Summary:
    run: RunInfo
    experiment: str
    metric: str | None
    maximize: bool
    best: float | None
    best_step: int | None

    @classmethod
    def of(cls, run: RunInfo, experiment: str) -> "Summary":
        if run.status == "FINISHED" and tags.BEST_SCORE not in run.tags and "train/loss" in run.metrics:
            # Without validation, the training loss is the only score, and the last weights are the best.
            return cls(run, experiment, "train/loss", False, number(run.metrics["train/loss"]), None)
        step = number(run.tags.get(tags.BEST_STEP))
        maximize = run.tags.get(tags.DIRECTION) == "maximize"
        best = number(run.tags.get(tags.BEST_SCORE))
        best_step = None if step is None else int(step)
        return cls(run, experiment, run.tags.get(tags.MAIN_METRIC), maximize, best, best_step)

    @property
    def short_name(self) -> str:
        """The run's name, or a trial's id, since its name only repeats its settings."""
        if self.kind == "trial":
            return self.run.id[:8]
        return self.run.name

    @property
    def kind(self) -> str:
        if self.run.is_sweep:
            return "sweep"
        if tags.PARENT in self.run.tags:
            return "trial"
        return "run"

    @property
    def state(self) -> str:
        """MLflow's status in small letters, or else `diverged`, `pruned` or `stale`."""
        if tags.DIVERGED in self.run.tags:
            return "diverged"
        if tags.PRUNED in self.run.tags:
            return "pruned"
        if self.run.is_stale:
            return "stale"
        return self.run.status.lower()

    @property
    def last(self) -> float | None:
        return number(self.run.metrics.get(self.metric or ""))

    @property
    def test(self) -> float | None:
        name = (self.metric or "").partition("/")[2]
        return number(self.run.metrics.get(f"test/{name}"))

    @property
    def examples_per_s(self) -> float | None:
        return number(self.run.metrics.get(MEAN_THROUGHPUT, self.run.metrics.get(THROUGHPUT)))

    @property
    def seconds(self) -> float | None:
        """The run's duration. Where the run has logged it, pauses before a resume do not count."""
        if TOTAL_TIME in self.run.metrics:
            return number(self.run.metrics[TOTAL_TIME])
        if self.run.end_time:
            return self.run.end_time - self.run.start_time
        return None

    @property
    def age_s(self) -> float:
        return max(time.time() - self.run.start_time, 0)

    @property
    def device(self) -> str | None:
        return self.run.tags.get(tags.DEVICE)

    @property
    def resumed_at(self) -> list[int]:
        return list(json.loads(self.run.tags.get(tags.RESUMED_AT, "[]")))

    @cached_property
    def changes(self) -> dict[str, str]:
        """The settings that a resume changed. MLflow's params keep their first values."""
        prefix = tags.CHANGED_PREFIX
        return {
            key.removeprefix(prefix): value for key, value in self.run.tags.items() if key.startswith(prefix)
        }

    @cached_property
    def params(self) -> dict[str, str]:
        return {**self.run.params, **self.changes}

    @cached_property
    def basis(self) -> ScoreBasis:
        return basis_of(self.run, self.metric)

    def repeat_command(self, store: Store) -> str | None:
        """Return the command that trains this run again, or None if there is none."""
        run_tags = self.run.tags
        if tags.OVERRIDES not in run_tags or self.run.script == FIT_CALL:
            return None
        typed = json.loads(run_tags[tags.OVERRIDES])
        if self.run.script or tags.RERUN_OF in run_tags:
            # Only the record has a script's seed, arguments and code as they were.
            if not self.run.has_ended:
                return None
            arguments = ["rerun", self.run.id[:12]]
        else:
            later = self.changes | self._pinned_settings()
            arguments = [text for text in typed if text.partition("=")[0].lstrip("+") not in later]
            arguments += [f"{key}={value}" for key, value in later.items()]
        if not store.is_default:
            arguments = [text for text in arguments if not text.startswith("tracking.uri=")]
            arguments.append(f"tracking.uri={store.shown_uri}")
        return shlex.join(["python", "-m", "orchestrator", *arguments])

    def _pinned_settings(self) -> dict[str, str]:
        """Return the values that the run chose for itself, and that a repeat might choose otherwise."""
        run_tags = self.run.tags
        pinned = {
            "device.threads": run_tags.get(tags.THREADS),
            "trainer.jit": run_tags.get(tags.JIT, "").lower(),
        }
        if self.run.params.get("init_from") in ("last", "best"):
            pinned["init_from"] = run_tags.get(tags.INITIALISED_FROM)
        return {key: value for key, value in pinned.items() if value}

    def facts(self) -> dict[str, Any]:
        """Return the run's fields, under the names that JSON, CSV and filters share."""
        return {
            "kind": self.kind,
            "id": self.run.id,
            "name": self.run.name,
            "experiment": self.experiment,
            "status": self.run.status,
            "state": self.state,
            "parent": self.run.tags.get(tags.PARENT),
            "started": datetime.fromtimestamp(self.run.start_time, UTC).isoformat(timespec="seconds"),
            "metric": self.metric,
            "best": self.best,
            "best_step": self.best_step,
            "last": self.last,
            "test": self.test,
            "examples_per_s": self.examples_per_s,
            "seconds": self.seconds,
            "device": self.device,
        }


def order_of_bases(summaries: Iterable[Summary]) -> dict[ScoreBasis, int]:
    """Number the sets of runs whose scores compare, starting with that of the newest run."""
    scored = [summary for summary in summaries if summary.best is not None]
    order: dict[ScoreBasis, int] = {}
    for summary in sorted(scored, key=lambda summary: -summary.run.start_time):
        order.setdefault(summary.basis, len(order))
    return order


def is_known_only_at_the_end(metric: str | None) -> bool:
    """Return whether a run is scored by the metric's last value, and not by its best evaluation."""
    return metric is not None and metric.startswith(("test/", "train/", "throughput/", "time/", "system/"))


def number(value: str | float | None) -> float | None:
    """Return the value as a float, or None unless it is a finite number."""
    if value is None:
        return None
    try:
        converted = float(value)
    except ValueError:
        return None
    if not math.isfinite(converted):
        return None
    return converted
