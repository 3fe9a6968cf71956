"""Read runs and their curves quickly.

A local store is read as the SQLite file that it is: importing MLflow takes seconds, and its ORM takes a
minute over thousands of runs. A server is asked through MLflow's client.
"""

import math
import re
import sqlite3
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.errors import UserError
from orchestrator.redaction import text_redactor
from orchestrator.tracking import tags
from orchestrator.tracking.database import connected
from orchestrator.tracking.store import Store

STALE_AFTER_S = 20.0
_PARALLEL_REQUESTS = 8
_FIRST_PAGE, _LATER_PAGES = 50, 1000
_RUNS = """
    SELECT run_uuid, runs.name, status, experiment_id, start_time, end_time, artifact_uri
    FROM runs JOIN experiments USING (experiment_id) WHERE {} ORDER BY start_time DESC, run_uuid
"""
_ACTIVE = "runs.lifecycle_stage = 'active' AND experiments.lifecycle_stage = 'active'"


@dataclass(frozen=True)
class RunInfo:
    id: str
    name: str
    status: str
    experiment_id: str
    start_time: float  # seconds since 1970
    end_time: float | None
    artifact_uri: str
    params: Mapping[str, str]
    metrics: Mapping[str, float]
    tags: Mapping[str, str]

    @property
    def is_sweep(self) -> bool:
        return tags.SWEEP in self.tags

    @property
    def has_ended(self) -> bool:
        """Whether the same command would start anew. A run that failed for another reason may continue."""
        return self.status == "FINISHED" or tags.DIVERGED in self.tags

    @property
    def is_stale(self) -> bool:
        """RUNNING on another machine that has missed its heartbeats."""
        heartbeat = self.tags.get(tags.HEARTBEAT)
        return (
            self.status == "RUNNING"
            and bool(heartbeat)
            and time.time() - float(heartbeat or 0) > 3 * STALE_AFTER_S
        )


class Point(NamedTuple):
    step: int
    value: float
    time: float  # seconds since 1970


def experiment_names(store: Store) -> dict[str, str]:
    """By id, without the deleted ones."""
    if not store.database:
        with store.errors():
            return {
                found.experiment_id: found.name
                for found in store.client.search_experiments(max_results=50_000)
            }
    with connected(store.database) as database:
        query = "SELECT experiment_id, name FROM experiments WHERE lifecycle_stage = 'active'"
        return {str(number): name for number, name in database.execute(query)}


def search(
    store: Store,
    *,
    experiment_id: str | None = None,
    name: str | None = None,
    id_prefix: str = "",
    tagged: Mapping[str, str] | None = None,
    trials: bool = True,
) -> Iterator[RunInfo]:
    """The runs that match, newest first. They are read as they are taken, so the first few come at once."""
    if not store.exists:
        return
    wanted_tags = tagged or {}
    if store.database:
        yield from _search_database(store.database, experiment_id, name, id_prefix, wanted_tags, trials)
        return
    for run in _search_server(store, experiment_id, name, id_prefix, wanted_tags):
        is_named = name in (None, run.name) and run.id.startswith(id_prefix)
        if is_named and wanted_tags.items() <= run.tags.items() and (trials or tags.PARENT not in run.tags):
            yield run


def get_run(store: Store, run_id: str) -> RunInfo:
    """By its whole id, even if it has been deleted in MLflow."""
    if not store.database:
        with store.errors():
            return _from_mlflow(store.client.get_run(run_id))
    if found := list(_read_runs(store.database, "run_uuid = ?", [run_id])):
        return found[0]
    raise UserError(f"There is no run {run_id} in {store.shown_uri}.")


def curves(store: Store, runs: Sequence[RunInfo], key: str) -> dict[str, list[Point]]:
    """One metric's history in order of step, by run id, for the runs that logged it."""
    ids = [run.id for run in runs if key in run.metrics]
    if not store.database:
        with store.errors(), ThreadPoolExecutor(_PARALLEL_REQUESTS) as pool:
            client = store.client
            histories = pool.map(lambda run_id: client.get_metric_history(run_id, key), ids)
            return {
                run_id: sorted(
                    Point(point.step, _metric(point.value), point.timestamp / 1000) for point in history
                )
                for run_id, history in zip(ids, histories, strict=True)
            }
    query = "SELECT step, value, is_nan, timestamp FROM metrics WHERE run_uuid = ? AND key = ? ORDER BY step"
    with connected(store.database) as database:
        return {
            run_id: [
                Point(step, _metric(value, is_nan), time_ms / 1000)
                for step, value, is_nan, time_ms in database.execute(query, (run_id, key))
            ]
            for run_id in ids
        }


def _search_database(
    file: Path,
    experiment_id: str | None,
    name: str | None,
    id_prefix: str,
    tagged: Mapping[str, str],
    trials: bool,
) -> Iterator[RunInfo]:
    conditions = {
        "experiment_id = ?": experiment_id,
        "runs.name = ?": name,
        "instr(run_uuid, ?) = 1": id_prefix or None,
        "run_uuid NOT IN (SELECT run_uuid FROM tags WHERE key = ?)": None if trials else tags.PARENT,
    }
    given = {condition: value for condition, value in conditions.items() if value is not None}
    by_tag = ["run_uuid IN (SELECT run_uuid FROM tags WHERE key = ? AND value = ?)"] * len(tagged)
    values = [*given.values(), *(text for pair in tagged.items() for text in pair)]
    return _read_runs(file, " AND ".join([_ACTIVE, *given, *by_tag]), values)


def _read_runs(file: Path, condition: str, values: Sequence[str]) -> Iterator[RunInfo]:
    redact = text_redactor()
    with connected(file) as database:

        def rows(columns: str, table: str, run_id: str) -> sqlite3.Cursor:
            return database.execute(f"SELECT {columns} FROM {table} WHERE run_uuid = ?", (run_id,))

        # Every query is read to its end before a run is yielded: an open cursor would keep writers waiting.
        # The status is read first, so a run that reads as FINISHED has all its records.
        for run_id, *columns in database.execute(_RUNS.format(condition), values).fetchall():
            params, run_tags = (dict(rows("key, value", table, run_id)) for table in ("params", "tags"))
            latest = rows("key, value, is_nan", "latest_metrics", run_id)
            metrics = {key: _metric(value, is_nan) for key, value, is_nan in latest}
            yield _run_info(redact, params, metrics, run_tags, run_id, *columns)


def _search_server(
    store: Store, experiment_id: str | None, name: str | None, id_prefix: str, tagged: Mapping[str, str]
) -> Iterator[RunInfo]:
    # A search filter has no escapes, so other text is left for `search` to match.
    equal = {"attributes.run_name": name or "", **{f"tags.`{key}`": value for key, value in tagged.items()}}
    conditions = [
        f"{key} = '{value}'" for key, value in equal.items() if re.fullmatch(r"[\w .,=/+:-]+", value)
    ]
    if id_prefix.isalnum():
        conditions.append(f"attributes.run_id LIKE '{id_prefix}%'")
    experiments = [experiment_id] if experiment_id else list(experiment_names(store))
    token, size = None, _FIRST_PAGE
    while experiments:
        with store.errors():
            page = store.client.search_runs(
                experiments, " AND ".join(conditions), max_results=size, page_token=token
            )
        yield from map(_from_mlflow, page)
        token, size = page.token, _LATER_PAGES
        if not token:
            return


def _from_mlflow(run: Any) -> RunInfo:
    info, data = run.info, run.data
    columns = info.run_id, info.run_name, info.status, info.experiment_id, info.start_time, info.end_time
    metrics = {key: _metric(value) for key, value in data.metrics.items()}
    return _run_info(text_redactor(), data.params, metrics, data.tags, *columns, info.artifact_uri)


def _metric(value: float, is_nan: bool = False) -> float:
    """MLflow stores an infinity as the largest float, and NaN as a flag."""
    if is_nan:
        return math.nan
    return math.copysign(math.inf, value) if abs(value) == sys.float_info.max else value


def _run_info(
    redact: Callable[[str], str],
    params: Mapping[str, str],
    metrics: Mapping[str, float],
    run_tags: Mapping[str, str],
    run_id: str,
    name: str | None,
    status: str,
    experiment_id: object,
    start_ms: int | None,
    end_ms: int | None,
    artifact_uri: str,
) -> RunInfo:
    # A reopened run keeps its old end time.
    ended = end_ms / 1000 if end_ms and status != "RUNNING" else None
    return RunInfo(
        id=run_id,
        name=redact(name or ""),
        status=status,
        experiment_id=str(experiment_id),
        start_time=(start_ms or 0) / 1000,
        end_time=ended,
        artifact_uri=artifact_uri,
        # A stored run may hold a credential, which no listing or page should repeat.
        params={key: redact(value) for key, value in params.items()},
        metrics=metrics,
        tags={
            key: value if key in tags.NEVER_SECRET else redact(value or "") for key, value in run_tags.items()
        },
    )
