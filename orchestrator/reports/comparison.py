"""Compare runs: what differs between them, who did best, and whether the comparison is fair."""

import itertools
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from orchestrator.errors import UserError
from orchestrator.reports import wording
from orchestrator.reports.summary import Summary, is_known_only_at_the_end, number, order_of_bases
from orchestrator.tracking import tags
from orchestrator.tracking.comparable import ScoreBasis
from orchestrator.tracking.store import Query, RunInfo, Store

MEASURES = ("best", "last", "test", "examples_per_s", "seconds")
# These name or place a run, and change nothing that is compared.
_LABELS = ("name", "run_name", "notes", "resume", "tracking", "search", "ray")
_STATE_ORDER = {"finished": 0, "pruned": 1, "running": 2, "scheduled": 2, "stale": 3, "killed": 3}
OTHERS_CPU = "system/other_cpu_percent"
BUSY_PERCENT = 20


class Spread(NamedTuple):
    mean: float
    # The sample standard deviation; None for a single run.
    deviation: float | None


@dataclass(frozen=True)
class Group:
    """Finished runs that differ only in their seed, or else one run."""

    members: list[Summary]
    settings: dict[str, str | None]

    @property
    def name(self) -> str:
        return f"{len(self.members)} runs" if len(self.members) > 1 else self.members[0].short_name

    @property
    def device(self) -> str:
        return " / ".join(sorted({member.device for member in self.members if member.device}))

    def spread(self, measure: str) -> Spread | None:
        values = [value for member in self.members if (value := getattr(member, measure)) is not None]
        if not values:
            return None
        return Spread(statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None)

    def mean(self, measure: str) -> float | None:
        spread = self.spread(measure)
        return spread.mean if spread else None


@dataclass(frozen=True)
class Comparison:
    title: str
    # The keys of the settings that differ.
    keys: list[str]
    # Best first.
    groups: list[Group]
    warnings: list[str]

    @cached_property
    def runs(self) -> list[Summary]:
        members = (member for group in self.groups for member in group.members)
        order = order_of_bases(member for group in self.groups for member in group.members)
        return sorted(members, key=lambda member: _rank(member, member.best, order))

    @cached_property
    def is_ranked(self) -> bool:
        """Whether all the scores compare with each other."""
        return len(self.metrics) == 1 and len(order_of_bases(self.runs)) == 1

    @property
    def metrics(self) -> list[str]:
        return list(dict.fromkeys(run.metric for run in self.runs if run.metric))

    @property
    def best(self) -> Summary | None:
        first = self.runs[0]
        has_score = first.best is not None and first.state in _STATE_ORDER
        return first if self.is_ranked and has_score else None

    @cached_property
    def labels(self) -> dict[str, str]:
        return wording.labels(self.keys)

    def settings(self, summary: Summary) -> dict[str, str | None]:
        settings = _settings(summary)
        return {key: settings.get(key) for key in self.keys}

    def as_dict(self, store: Store) -> dict[str, Any]:
        groups = [
            {"runs": [member.run.id for member in group.members], "settings": group.settings}
            | {measure: (spread := group.spread(measure)) and spread._asdict() for measure in MEASURES}
            for group in self.groups
        ]
        return {
            "settings": self.keys,
            "runs": [run.facts() | {"settings": self.settings(run)} for run in self.runs],
            "groups": groups,
            "best": self.best and {"id": self.best.run.id, "command": self.best.repeat_command(store)},
            "warnings": self.warnings,
        }


def compare(store: Store, chosen: Sequence[RunInfo]) -> Comparison:
    """A sweep among `chosen` stands for its trials."""
    experiments = store.experiment_names()
    runs = {run.id: run for one in chosen for run in _trials_or_itself(store, one)}
    summaries = [Summary.of(run, experiments.get(run.experiment_id, "")) for run in runs.values()]
    if len(chosen) == 1 and chosen[0].is_sweep:
        summaries = _scored_as_the_sweep(store, summaries, Summary.of(chosen[0], ""))
        summaries = _without_rows_that_seeds_chose(summaries)
    settings = [_settings(summary) for summary in summaries]
    keys = _differing(settings)
    title = ", ".join(run.name for run in chosen) if len(chosen) <= 3 else f"{len(summaries):,} runs"
    return Comparison(title, keys, _grouped(summaries, settings, keys), warnings_about(store, summaries))


def _trials_or_itself(store: Store, run: RunInfo) -> list[RunInfo]:
    found = list(store.search(Query(tagged={tags.PARENT: run.id}))) if run.is_sweep else [run]
    if not found:
        raise UserError(f"The sweep {run.name} has no trials yet.\nResume it, or wait for its first.")
    return found[::-1]


def _scored_as_the_sweep(store: Store, trials: list[Summary], sweep: Summary) -> list[Summary]:
    """A sweep may rank by another metric than its trials' main one."""
    objective = sweep.metric, sweep.maximize
    others = [trial for trial in trials if (trial.metric, trial.maximize) != objective]
    if not sweep.metric or not others:
        return trials
    histories = store.curves([trial.run for trial in others], sweep.metric)
    rescored = {}
    for trial in others:
        points = [point for point in histories.get(trial.run.id, []) if number(point.value) is not None]
        if is_known_only_at_the_end(sweep.metric):
            points = points[-1:]
        best = (max if sweep.maximize else min)(points, key=lambda point: point.value, default=None)
        score, step = (best.value, best.step) if best else (None, None)
        rescored[trial.run.id] = replace(
            trial, metric=sweep.metric, maximize=sweep.maximize, best=score, best_step=step
        )
    return [rescored.get(trial.run.id, trial) for trial in trials]


def _without_rows_that_seeds_chose(trials: list[Summary]) -> list[Summary]:
    """A script may split its rows by its seed. Trials whose rows differ for that reason alone are samples."""
    rows_by_seed = defaultdict(set)
    for trial in trials:
        if trial.validation_fingerprint:
            rows_by_seed[trial.params.get("seed")].add(trial.validation_fingerprint)
    if not trials[0].run.script or any(len(rows) > 1 for rows in rows_by_seed.values()):
        return trials
    plain = []
    for trial in trials:
        kept = {key: value for key, value in trial.run.tags.items() if key != tags.VALIDATION_FINGERPRINT}
        plain.append(replace(trial, run=replace(trial.run, tags=kept)))
    return plain


def _settings(summary: Summary) -> dict[str, str]:
    run_tags = summary.run.tags
    sources = {name: run_tags.get(name) for name in (tags.FORKED_FROM, tags.DESCENDS_FROM)}
    history = {"code": run_tags.get(tags.CODE_HASH), **sources}
    return summary.params | {key: value[:8] for key, value in history.items() if value}


def _differing(settings: Sequence[dict[str, str]]) -> list[str]:
    first = settings[0].items()
    keys = {key for other in settings for key, _ in first ^ other.items()}
    # A run that died before it logged its settings does not make them all differ.
    logged = [other for other in settings if "seed" in other] or settings
    keys = {key for key in keys if len({other.get(key) for other in logged}) > 1}
    keys = {key for key in keys if key.partition(".")[0] not in _LABELS}
    return sorted(keys, key=lambda key: (key == "seed", key))


def _grouped(
    summaries: Sequence[Summary], settings: Sequence[dict[str, str]], keys: list[str]
) -> list[Group]:
    alike: defaultdict[object, list[tuple[Summary, dict[str, str]]]] = defaultdict(list)
    repeats: Counter[object] = Counter()
    for summary, values in zip(summaries, settings, strict=True):
        identity = (*(values.get(key) for key in keys if key != "seed"), summary.basis)
        # The same seed again is no new sample, and would shrink the spread.
        repeats[identity, values.get("seed")] += summary.state == "finished"
        is_sample = summary.state == "finished" and repeats[identity, values.get("seed")] == 1
        alike[identity if is_sample else summary.run.id].append((summary, values))
    groups = []
    for members in alike.values():
        shared = {key: members[0][1].get(key) for key in keys}
        if len(members) > 1:
            seeds = (values.get("seed", "") for _, values in members)
            shared["seed"] = ",".join(sorted(seeds, key=lambda seed: (len(seed), seed)))
        groups.append(Group([summary for summary, _ in members], shared))
    order = order_of_bases(summaries)
    return sorted(groups, key=lambda group: _rank(group.members[0], group.mean("best"), order))


def _rank(
    summary: Summary, score: float | None, order: dict[ScoreBasis, int]
) -> tuple[int, bool, int, float]:
    signed = (score or 0.0) * (-1 if summary.maximize else 1)
    return _STATE_ORDER.get(summary.state, 4), score is None, order.get(summary.basis, 0), signed


def warnings_about(store: Store, summaries: Sequence[Summary]) -> list[str]:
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
    if crowded := _shared_their_machine(store, summaries):
        who = "All runs" if len(crowded) == len(summaries) > 1 else _some_names(crowded)
        warnings.append(
            f"{who} shared the machine with other work while timed, so throughput and time are only rough."
        )
    return warnings


def _sides(summaries: Sequence[Summary], value_of: Callable[[Summary], str | None]) -> str:
    """Who has which value, or nothing when all agree."""
    sides = defaultdict(list)
    for summary in summaries:
        if value := value_of(summary):
            sides[value].append(summary)
    if len(sides) < 2:
        return ""
    named = [_some_names(side) for side in itertools.islice(sides.values(), 4)]
    return " against ".join(named) + (" and others" if len(sides) > 4 else "")


def _some_names(summaries: Sequence[Summary]) -> str:
    names = ", ".join(one.short_name for one in summaries[:3])
    return names + (f" and {len(summaries) - 3:,} more" if len(summaries) > 3 else "")


def _shared_their_machine(store: Store, summaries: Sequence[Summary]) -> list[Summary]:
    crowded = set(_overlapping(summaries))
    loads = store.curves([one.run for one in summaries if one.run.id not in crowded], OTHERS_CPU)
    for run_id, load in loads.items():
        if statistics.median(point.value for point in load) > BUSY_PERCENT:
            crowded.add(run_id)
    return [summary for summary in summaries if summary.run.id in crowded]


def _overlapping(summaries: Sequence[Summary]) -> Iterable[str]:
    """Runs that ran at once on one host. A resumed run is left out, since it did not run all the while."""
    spans = sorted(
        (one.run.tags[tags.HOST], one.run.start_time, one.run.end_time, one.run.id)
        for one in summaries
        if tags.HOST in one.run.tags and one.run.end_time and not one.resumed_at
    )
    for _, on_host in itertools.groupby(spans, key=lambda span: span[0]):
        latest_end, latest = 0.0, ""
        for _, start, end, run_id in on_host:
            if start < latest_end:
                yield from (latest, run_id)
            latest_end, latest = max((latest_end, latest), (end, run_id))
