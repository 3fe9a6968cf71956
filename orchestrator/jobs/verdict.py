"""Hold a rerun against its original: whether they are the same, where they part, and what else differs."""

import dataclasses
import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from orchestrator.errors import RunFailed
from orchestrator.runs.legs import earlier_segments
from orchestrator.runs.open_run import stored_numerics
from orchestrator.runs.provenance import HASHED_PARTS
from orchestrator.store import migrations
from orchestrator.store.tracking import tags
from orchestrator.store.tracking.store import RunInfo, Store

_OF_THE_MACHINE = ("time/", "throughput/", "system/")


@dataclass(frozen=True)
class FirstDifference:
    """The first point at which two runs' curves differ. A run that has no such point has None."""

    step: int
    metric: str
    original: float | None
    rerun: float | None


@dataclass(frozen=True)
class Verdict:
    original: RunInfo
    rerun: RunInfo
    points: int  # on the original's curves
    difference: FirstDifference | None
    last_equal_step: int | None  # of the points before the first difference
    changes: list[str]  # in the data, code, versions, hardware and numerics

    @classmethod
    def of(cls, store: Store, original: RunInfo, rerun_id: str) -> Self:
        """Compare the two runs. This raises `RunFailed` unless MLflow has the whole rerun."""
        rerun = store.get_run(rerun_id)
        if not rerun.has_ended:
            raise RunFailed(
                f"MLflow lacks the end of {rerun.name}, so it cannot be compared yet.\n"
                "Run the same command again once MLflow is back."
            )
        # Only the original's names: a later release may log more.
        before = _points(store, original, learned_names(original))
        now = _points(store, rerun, learned_names(original))
        places = sorted(before.keys() | now.keys())
        differing = (FirstDifference(*place, before.get(place), now.get(place)) for place in places)
        difference = next((each for each in differing if not _is_same(each.original, each.rerun)), None)
        equal = [step for step, _ in places if difference and step < difference.step]
        changes = list(dict.fromkeys(_changes(store, original, rerun)))
        return cls(original, rerun, len(before), difference, max(equal, default=None), changes)

    @property
    def has_same_end(self) -> bool:
        """Whether both have the same last weights, or a divergence at the same step."""
        ends = tags.WEIGHTS_SHA256, tags.DIVERGED
        return all(self.original.tags.get(name) == self.rerun.tags.get(name) for name in ends)

    @property
    def is_identical(self) -> bool:
        return self.has_same_end and self.difference is None

    def record(self, store: Store) -> None:
        """Tag the rerun with the outcome. From here on, the same command starts another rerun."""
        outcome = "bit-identical" if self.is_identical else "differs"
        if self.difference:
            outcome += f" from step {self.difference.step}"
        with store.errors():
            store.client.set_tag(self.rerun.id, tags.RERUN_OUTCOME, outcome, synchronous=True)


def learned_names(run: RunInfo) -> list[str]:
    """Return the metrics that do not measure the machine."""
    return [name for name in run.metrics if not name.startswith(_OF_THE_MACHINE)]


def last_logged_step(store: Store, run: RunInfo) -> int:
    return max((step for step, _ in _points(store, run, learned_names(run))), default=0)


def _points(store: Store, run: RunInfo, names: list[str]) -> dict[tuple[int, str], float]:
    return {
        (point.step, name): point.value
        for name in names
        for point in store.curves([run], name).get(run.id, ())
    }


def _is_same(first: float | None, second: float | None) -> bool:
    return first == second or all(value is not None and math.isnan(value) for value in (first, second))


def _changes(store: Store, original: RunInfo, rerun: RunInfo) -> Iterator[str]:
    for tag, what in HASHED_PARTS.items():
        old = original.tags.get(tag, "")
        new = rerun.tags.get(tag, "")
        if old != new:
            yield f"the {what} has changed: its hash was {old[:12]} and is {new[:12]}"
    before = _circumstances(store, original)
    after = _circumstances(store, rerun)
    for name in before:
        if name in after and before[name] != after[name]:
            yield f"{name} was {before[name]} and is {after[name]}"
    # Here a script's run says which call of `fit` had other data or another model.
    if noted := re.sub(r"^from step \d+: ", "", rerun.tags.get(tags.NOT_BIT_EXACT, "")):
        yield from (part for part in noted.split("; ") if not part.startswith("libraries "))
    yield from _history(original)
    yield from _changed_weights(store, original)


def _circumstances(store: Store, run: RunInfo) -> dict[str, object]:
    versions = (name for name in run.tags if name.startswith(tags.VERSION_PREFIX))
    found: dict[str, object] = {
        name.removeprefix(tags.VERSION_PREFIX): run.tags[name] for name in sorted(versions)
    }
    if recorded := stored_numerics(store, run):
        found |= dataclasses.asdict(recorded)
        del found["libraries"]  # the versions name them one by one
    return found


def _history(run: RunInfo) -> Iterator[str]:
    """Yield what happened to the original on its way, which its record cannot repeat."""
    for correction in migrations.corrections(run.tags):
        yield f"{run.name} cannot be repeated exactly, as {correction}"
    if int(run.tags.get(tags.CODE_CHANGED, 0)):
        yield f"{run.name} had other code before step {run.tags[tags.CODE_CHANGED]}, which is not stored"
    if tags.NOT_BIT_EXACT in run.tags and tags.RERUN_OF not in run.tags:
        yield f"{run.name} was not bit-exact {run.tags[tags.NOT_BIT_EXACT]}"
    if f"{tags.CHANGED_PREFIX}trainer.log_every" in run.tags:
        yield f"{run.name} began with another trainer.log_every"
    for segment in earlier_segments(run.tags):
        if segment.pauses:
            yield (
                f"{run.name} was given another length at step {segment.until}, and keeps any later points "
                "that it had logged before a kill"
            )


def _changed_weights(store: Store, run: RunInfo) -> Iterator[str]:
    """Yield a change in the weights that `init_from` names."""
    file = os.path.expanduser(run.params.get("init_from", ""))
    if tags.INITIALISED_FROM in run.tags:
        source = store.get_run(run.tags[tags.INITIALISED_FROM])
        if (source.end_time or math.inf) > run.start_time:
            yield f"{source.name}, whose weights it starts from, has trained on since"
    elif os.path.isfile(file) and os.path.getmtime(file) > run.start_time:
        yield f"{file}, whose weights it starts from, has been written since"
