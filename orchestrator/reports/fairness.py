"""Whether runs' scores and speeds can be compared."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from orchestrator.reports.summary import Summary
from orchestrator.tracking import tags
from orchestrator.tracking.store import Store

OTHERS_CPU = "system/other_cpu_percent"
BUSY_PERCENT = 20


def warnings_about(store: Store, summaries: Sequence[Summary]) -> list[str]:
    warnings = []
    if sides := _sides(summaries, lambda one: one.data_fingerprint):
        warnings.append(f"The runs used different data, so their scores do not compare: {sides}.")
    elif sides := _sides(summaries, lambda one: one.validation_fingerprint):
        warnings.append(f"The runs were validated on different rows, so scores do not compare: {sides}.")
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
