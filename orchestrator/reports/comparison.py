"""Compare runs: what differs between them, who did best, and whether the comparison is fair."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from orchestrator.errors import UserError
from orchestrator.reports import wording
from orchestrator.reports.summary import Summary, is_known_only_at_the_end, number, order_of_bases
from orchestrator.store.tracking import tags
from orchestrator.store.tracking.comparable import ScoreBasis
from orchestrator.store.tracking.store import MetricPoint, Query, RunInfo, Store

MEASURES = ("best", "last", "test", "examples_per_s", "seconds")
# These name or place a run, and change nothing that is compared.
_LABELS = ("name", "run_name", "notes", "resume", "tracking", "search", "ray")
_STATE_ORDER = {"finished": 0, "pruned": 1, "running": 2, "scheduled": 2, "stale": 3, "killed": 3}
_TAGS_AS_SETTINGS = {
    "code": tags.CODE_HASH,
    tags.FORKED_FROM: tags.FORKED_FROM,
    tags.DESCENDS_FROM: tags.DESCENDS_FROM,
}
OTHERS_CPU = "system/other_cpu_percent"
BUSY_PERCENT = 20


class Spread(NamedTuple):
    mean: float
    # The sample standard deviation; None for a single run.
    deviation: float | None


@dataclass(frozen=True)
class SeedGroup:
    """Finished runs that differ only in their seed, or else one run."""

    members: list[Summary]
    settings: dict[str, str | None]

    @property
    def name(self) -> str:
        if len(self.members) == 1:
            return self.members[0].short_name
        return f"{len(self.members)} runs"

    @property
    def device(self) -> str:
        return " / ".join(sorted({member.device for member in self.members if member.device}))

    def spread(self, measure: str) -> Spread | None:
        measured = [getattr(member, measure) for member in self.members]
        values = [value for value in measured if value is not None]
        if not values:
            return None
        if len(values) == 1:
            return Spread(values[0], None)
        return Spread(statistics.fmean(values), statistics.stdev(values))

    def mean(self, measure: str) -> float | None:
        spread = self.spread(measure)
        if spread is None:
            return None
        return spread.mean

    def as_dict(self) -> dict[str, Any]:
        content: dict[str, Any] = {"runs": [one.run.id for one in self.members], "settings": self.settings}
        for measure in MEASURES:
            content[measure] = None
            if spread := self.spread(measure):
                content[measure] = spread._asdict()
        return content


@dataclass(frozen=True)
class Comparison:
    """Some runs, grouped and ranked.

    Attributes:
        keys: The keys of the settings that differ.
        groups: The rows, best first.
    """

    title: str
    keys: list[str]
    groups: list[SeedGroup]
    warnings: list[str]

    @cached_property
    def runs(self) -> list[Summary]:
        members = [member for group in self.groups for member in group.members]
        order = order_of_bases(members)
        return sorted(members, key=lambda member: _rank(member, member.best, order))

    @cached_property
    def is_ranked(self) -> bool:
        """Whether all the scores compare with each other."""
        return len(self.metrics) == 1 and len(order_of_bases(self.runs)) == 1

    @property
    def metrics(self) -> list[str]:
        return list(dict.fromkeys(run.metric for run in self.runs if run.metric))

    @cached_property
    def devices(self) -> list[str]:
        return sorted({group.device for group in self.groups if group.device})

    @property
    def best(self) -> Summary | None:
        first = self.runs[0]
        if self.is_ranked and first.best is not None and first.state in _STATE_ORDER:
            return first
        return None

    @cached_property
    def labels(self) -> dict[str, str]:
        return wording.labels(self.keys)

    def settings(self, summary: Summary) -> dict[str, str | None]:
        settings = _settings(summary)
        return {key: settings.get(key) for key in self.keys}

    def as_dict(self, store: Store) -> dict[str, Any]:
        best = None
        if self.best:
            best = {"id": self.best.run.id, "command": self.best.repeat_command(store)}
        return {
            "settings": self.keys,
            "runs": [run.facts() | {"settings": self.settings(run)} for run in self.runs],
            "groups": [group.as_dict() for group in self.groups],
            "best": best,
            "warnings": self.warnings,
        }


def compare(store: Store, chosen: Sequence[RunInfo]) -> Comparison:
    """Compare the chosen runs. A sweep among them stands for its trials."""
    experiments = store.experiment_names()
    runs = {run.id: run for one in chosen for run in _trials_or_itself(store, one)}
    summaries = [Summary.of(run, experiments.get(run.experiment_id, "")) for run in runs.values()]
    if len(chosen) == 1 and chosen[0].is_sweep:
        summaries = _scored_as_the_sweep(store, summaries, Summary.of(chosen[0], ""))
        summaries = _without_seeded_splits(summaries)
    settings = [_settings(summary) for summary in summaries]
    keys = _differing_keys(settings)
    title = f"{len(summaries):,} runs"
    if len(chosen) <= 3:
        title = ", ".join(run.name for run in chosen)
    return Comparison(title, keys, _ranked_groups(summaries, settings, keys), _warnings(store, summaries))


def _trials_or_itself(store: Store, run: RunInfo) -> list[RunInfo]:
    if not run.is_sweep:
        return [run]
    trials = list(store.search(Query(tagged={tags.PARENT: run.id})))
    if not trials:
        raise UserError(f"The sweep {run.name} has no trials yet.\nResume it, or wait for its first.")
    return trials[::-1]


def _scored_as_the_sweep(store: Store, trials: list[Summary], sweep: Summary) -> list[Summary]:
    """Score the trials by the sweep's objective, which need not be their main metric."""
    others = [trial for trial in trials if (trial.metric, trial.maximize) != (sweep.metric, sweep.maximize)]
    if not sweep.metric or not others:
        return trials
    curves = store.curves([trial.run for trial in others], sweep.metric)
    rescored = {trial.run.id: _rescored(trial, sweep, curves.get(trial.run.id, [])) for trial in others}
    return [rescored.get(trial.run.id, trial) for trial in trials]


def _rescored(trial: Summary, sweep: Summary, curve: Sequence[MetricPoint]) -> Summary:
    unscored = replace(trial, metric=sweep.metric, maximize=sweep.maximize, best=None, best_step=None)
    points = [point for point in curve if number(point.value) is not None]
    if not points:
        return unscored
    if is_known_only_at_the_end(sweep.metric):
        best = points[-1]
    elif sweep.maximize:
        best = max(points, key=lambda point: point.value)
    else:
        best = min(points, key=lambda point: point.value)
    return replace(unscored, best=best.value, best_step=best.step)


def _without_seeded_splits(trials: list[Summary]) -> list[Summary]:
    """Drop the validation fingerprints of a script's trials if only the seed changes them.

    A script may split its rows by its seed. Its trials are then samples, and compare with each other.
    """
    rows_by_seed = defaultdict(set)
    for trial in trials:
        if trial.basis.rows:
            rows_by_seed[trial.params.get("seed")].add(trial.basis.rows)
    if not trials[0].run.script or any(len(rows) > 1 for rows in rows_by_seed.values()):
        return trials
    comparable = []
    for trial in trials:
        kept = {key: value for key, value in trial.run.tags.items() if key != tags.VALIDATION_FINGERPRINT}
        comparable.append(replace(trial, run=replace(trial.run, tags=kept)))
    return comparable


def _settings(summary: Summary) -> dict[str, str]:
    """Return the run's params, with the hash of its code and the run that it started from."""
    settings = dict(summary.params)
    for name, tag in _TAGS_AS_SETTINGS.items():
        if value := summary.run.tags.get(tag):
            settings[name] = value[:8]
    return settings


def _differing_keys(settings: Sequence[dict[str, str]]) -> list[str]:
    # A run that died before it logged its settings does not make them all differ.
    logged = [values for values in settings if "seed" in values] or settings
    keys = {key for values in logged for key, _ in logged[0].items() ^ values.items()}
    keys = {key for key in keys if key.partition(".")[0] not in _LABELS}
    return sorted(keys, key=lambda key: (key == "seed", key))


def _ranked_groups(
    summaries: Sequence[Summary], settings: Sequence[dict[str, str]], keys: list[str]
) -> list[SeedGroup]:
    groups: dict[object, SeedGroup] = {}
    samples = set()
    for summary, values in zip(summaries, settings, strict=True):
        identity: object = (*(values.get(key) for key in keys if key != "seed"), summary.basis)
        sample = (identity, values.get("seed"))
        # The same seed again is no new sample, and would shrink the spread.
        if summary.state == "finished" and sample not in samples:
            samples.add(sample)
        else:
            identity = summary.run.id
        if identity not in groups:
            groups[identity] = SeedGroup([], {key: values.get(key) for key in keys})
        groups[identity].members.append(summary)
    for group in groups.values():
        if len(group.members) > 1:
            seeds = [member.params.get("seed", "") for member in group.members]
            group.settings["seed"] = ",".join(sorted(seeds, key=lambda seed: (len(seed), seed)))
    order = order_of_bases(summaries)
    return sorted(groups.values(), key=lambda group: _rank(group.members[0], group.mean("best"), order))


def _rank(
    summary: Summary, score: float | None, order: dict[ScoreBasis, int]
) -> tuple[int, bool, int, float]:
    """Return the key that sorts the best run first."""
    loss = score or 0.0
    if summary.maximize:
        loss = -loss
    return _STATE_ORDER.get(summary.state, 4), score is None, order.get(summary.basis, 0), loss


def _warnings(store: Store, summaries: Sequence[Summary]) -> list[str]:
    """Say what makes the comparison unfair."""
    warnings = []
    scored = [summary for summary in summaries if summary.best is not None]
    apart = "so each side is ranked by itself, and none is called best"
    has_one_metric = not _sides(scored, lambda one: one.metric)
    if sides := _sides(scored, lambda one: str(one.basis.data)):
        warnings.append(f"The runs used different data, {apart}: {sides}.")
    elif has_one_metric and (sides := _sides(scored, lambda one: str(one.basis.target))):
        warnings.append(f"The runs have different targets, weights or losses, {apart}: {sides}.")
    elif sides := _sides(scored, lambda one: str(one.basis.rows)):
        warnings.append(f"The runs were validated on different rows, {apart}: {sides}.")
    if sides := _sides(summaries, lambda one: one.metric):
        warnings.append(f"The runs have different main metrics, so none is called best: {sides}.")
    if crowded := _runs_on_a_busy_machine(store, summaries):
        who = _some_names(crowded)
        if len(crowded) == len(summaries) > 1:
            who = "All runs"
        warnings.append(
            f"{who} shared the machine with other work while timed, so throughput and time are only rough."
        )
    return warnings


def _sides(summaries: Sequence[Summary], value_of: Callable[[Summary], str | None]) -> str:
    """Name the runs that have each value, or return empty text if all agree."""
    sides = defaultdict(list)
    for summary in summaries:
        if value := value_of(summary):
            sides[value].append(summary)
    if len(sides) < 2:
        return ""
    names = " against ".join(_some_names(side) for side in itertools.islice(sides.values(), 4))
    if len(sides) > 4:
        names += " and others"
    return names


def _some_names(summaries: Sequence[Summary]) -> str:
    names = ", ".join(one.short_name for one in summaries[:3])
    if len(summaries) > 3:
        names += f" and {len(summaries) - 3:,} more"
    return names


def _runs_on_a_busy_machine(store: Store, summaries: Sequence[Summary]) -> list[Summary]:
    crowded = _overlapping_ids(summaries)
    loads = store.curves([one.run for one in summaries if one.run.id not in crowded], OTHERS_CPU)
    for run_id, load in loads.items():
        if statistics.median(point.value for point in load) > BUSY_PERCENT:
            crowded.add(run_id)
    return [summary for summary in summaries if summary.run.id in crowded]


def _overlapping_ids(summaries: Sequence[Summary]) -> set[str]:
    """Find the runs that ran at once on one host. A resumed run did not run all the while, and is skipped."""
    spans_by_host = defaultdict(list)
    for summary in summaries:
        run = summary.run
        if tags.HOST in run.tags and run.end_time and not summary.resumed_at:
            spans_by_host[run.tags[tags.HOST]].append((run.start_time, run.end_time, run.id))
    overlapping = set()
    for spans in spans_by_host.values():
        latest_end = 0.0
        latest_id = ""
        for start, end, run_id in sorted(spans):
            if start < latest_end:
                overlapping |= {latest_id, run_id}
            if end >= latest_end:
                latest_end = end
                latest_id = run_id
    return overlapping
