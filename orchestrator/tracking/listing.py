"""Read runs and their curves quickly.

A local store is read as the SQLite file that it is: importing MLflow takes seconds, and its ORM takes a
minute over thousands of runs. A server is asked through MLflow's client.
"""

import math
import re
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

from orchestrator.errors import UserError
from orchestrator.tracking.lookup import RunInfo
from orchestrator.tracking.store import Store

_PARALLEL_REQUESTS = 8
_FIRST_PAGE, _LATER_PAGES = 50, 1000
_RUNS = """
    SELECT run_uuid, runs.name, status, experiment_id, start_time, end_time, artifact_uri
    FROM runs JOIN experiments USING (experiment_id)
    WHERE runs.lifecycle_stage = 'active' AND experiments.lifecycle_stage = 'active' {}
    ORDER BY start_time DESC, run_uuid
"""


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
    with _reading(store) as database:
        query = "SELECT experiment_id, name FROM experiments WHERE lifecycle_stage = 'active'"
        return {str(number): name for number, name in database.execute(query)}


def search(
    store: Store,
    *,
    experiment_id: str | None = None,
    name: str | None = None,
    id_prefix: str = "",
    tagged: Mapping[str, str] | None = None,
) -> Iterator[RunInfo]:
    """The runs that match, newest first. They are read as they are taken, so the first few come at once."""
    if not store.exists:
        return
    wanted_tags = tagged or {}
    read = _search_database if store.database else _search_server
    for run in read(store, experiment_id, name, id_prefix, wanted_tags):
        if (
            name in (None, run.name)
            and run.id.startswith(id_prefix)
            and wanted_tags.items() <= run.tags.items()
        ):
            yield run


def curves(store: Store, runs: Sequence[RunInfo], key: str) -> dict[str, list[Point]]:
    """One metric's history in order of step, by run id, for the runs that logged it."""
    ids = [run.id for run in runs if key in run.metrics]
    if not store.database:
        with store.errors(), ThreadPoolExecutor(_PARALLEL_REQUESTS) as pool:
            client = store.client
            histories = pool.map(lambda run_id: client.get_metric_history(run_id, key), ids)
            return {
                run_id: sorted(Point(point.step, point.value, point.timestamp / 1000) for point in history)
                for run_id, history in zip(ids, histories, strict=True)
            }
    query = "SELECT step, value, is_nan, timestamp FROM metrics WHERE run_uuid = ? AND key = ? ORDER BY step"
    with _reading(store) as database:
        return {
            run_id: [
                Point(step, math.nan if is_nan else value, time / 1000)
                for step, value, is_nan, time in database.execute(query, (run_id, key))
            ]
            for run_id in ids
        }


@contextmanager
def _reading(store: Store) -> Iterator[sqlite3.Connection]:
    assert store.database
    try:
        # `mode=rw` never creates the file, and can roll back what a killed writer left, as `ro` cannot.
        with closing(sqlite3.connect(f"{store.database.as_uri()}?mode=rw", 60, uri=True)) as database:
            yield database
    except sqlite3.Error as error:
        raise UserError(
            f"Cannot read the MLflow store {store.database}: {error}.\n"
            "Repair that file, or pass another tracking.uri."
        ) from None


def _search_database(
    store: Store, experiment_id: str | None, name: str | None, id_prefix: str, tagged: Mapping[str, str]
) -> Iterator[RunInfo]:
    columns = {
        "experiment_id = ?": experiment_id,
        "runs.name = ?": name,
        "instr(run_uuid, ?) = 1": id_prefix or None,
    }
    conditions = [condition for condition, value in columns.items() if value is not None]
    conditions += ["run_uuid IN (SELECT run_uuid FROM tags WHERE key = ? AND value = ?)"] * len(tagged)
    values = [value for value in columns.values() if value is not None] + [
        x for pair in tagged.items() for x in pair
    ]
    with _reading(store) as database:
        # Every query is read to its end before a run is yielded: an open cursor would keep writers waiting.
        query = _RUNS.format("".join(f" AND {condition}" for condition in conditions))
        for run_id, *columns_of_run in database.execute(query, values).fetchall():
            params, tags = (
                dict(database.execute(f"SELECT key, value FROM {table} WHERE run_uuid = ?", (run_id,)))
                for table in ("params", "tags")
            )
            latest = database.execute(
                "SELECT key, value, is_nan FROM latest_metrics WHERE run_uuid = ?", (run_id,)
            )
            metrics = {key: math.nan if is_nan else value for key, value, is_nan in latest}
            yield _run_info(run_id, *columns_of_run, params=params, metrics=metrics, tags=tags)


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
        yield from map(from_mlflow, page)
        token, size = page.token, _LATER_PAGES
        if not token:
            return


def from_mlflow(run: Any) -> RunInfo:
    info, data = run.info, run.data
    columns = info.run_id, info.run_name, info.status, info.experiment_id, info.start_time, info.end_time
    return _run_info(*columns, info.artifact_uri, params=data.params, metrics=data.metrics, tags=data.tags)


def _run_info(
    run_id: str,
    name: str | None,
    status: str,
    experiment_id: object,
    start_ms: int | None,
    end_ms: int | None,
    artifact_uri: str,
    **records: Any,
) -> RunInfo:
    # A reopened run keeps its old end time.
    ended = end_ms / 1000 if end_ms and status != "RUNNING" else None
    return RunInfo(
        run_id, name or "", status, str(experiment_id), (start_ms or 0) / 1000, ended, artifact_uri, **records
    )
