"""A store that only MLflow's client can reach: a tracking server, a database server or a plug-in."""

import functools
import re
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import quote

from orchestrator.files import workspace, write_atomically
from orchestrator.redaction import USER_INFO, redact, text_redactor
from orchestrator.store.tracking import tags
from orchestrator.store.tracking.store import (
    MetricPoint,
    Query,
    RunInfo,
    ServerUnavailable,
    Store,
    metric_value,
)

_PROBE_TIMEOUT_S = 6
_PARALLEL_REQUESTS = 8
_FIRST_PAGE = 50
_LATER_PAGES = 1000


class ServerStore(Store):
    """Every call that reaches the server raises ServerUnavailable during an outage."""

    is_remote = exists = True

    def __init__(self, uri: str) -> None:
        # Unquoted, a / ? or # in a password would end the host's name.
        self.uri = USER_INFO.sub(lambda found: f"{quote(found[0][:-1], safe='%:')}@", uri, count=1)
        self.shown_uri = redact(self.uri)
        self.home = workspace()
        self.name = self.shown_uri.rstrip("/")

    @functools.cached_property
    def owner(self) -> str:
        file = self.home / "owner"
        with self.lock("owner"):
            if not file.exists():
                write_atomically(file, uuid.uuid4().hex)
        # The inode stays when the folder is moved, and makes a copy of the folder another owner.
        return f"{file.read_text('ascii')}-{file.stat().st_ino}"

    def check(self) -> None:
        if not self.uri.startswith(("http://", "https://")):
            return
        import requests

        try:
            requests.get(f"{self.uri.rstrip('/')}/health", timeout=_PROBE_TIMEOUT_S)
        except requests.exceptions.SSLError:
            return  # it is up, and MLflow has its own settings for certificates
        except requests.RequestException as error:
            why = "cannot connect"
            if isinstance(error, requests.Timeout):
                why = f"no answer in {_PROBE_TIMEOUT_S} s"
            raise ServerUnavailable(
                f"The tracking server at {self.shown_uri} is not reachable: {why}.\n"
                "Start it, or leave tracking.uri and MLFLOW_TRACKING_URI unset to record in this folder."
            ) from None

    def experiment_names(self) -> dict[str, str]:
        with self.errors():
            return {one.experiment_id: one.name for one in self.client.search_experiments(max_results=50_000)}

    def search(self, query: Query) -> Iterator[RunInfo]:
        ids = [query.experiment_id] if query.experiment_id else list(self.experiment_names())
        token = None
        size = _FIRST_PAGE
        while ids:
            with self.errors():
                page = self.client.search_runs(ids, _filter(query), max_results=size, page_token=token)
            yield from (run for run in map(_from_mlflow, page) if _matches(run, query))
            token = page.token
            size = _LATER_PAGES
            if not token:
                return

    def get_run(self, run_id: str) -> RunInfo:
        with self.errors():
            return _from_mlflow(self.client.get_run(run_id))

    def curves(self, runs: Sequence[RunInfo], key: str) -> dict[str, list[MetricPoint]]:
        ids = [run.id for run in runs if key in run.metrics]
        client = self.client

        def curve(run_id: str) -> list[MetricPoint]:
            history = client.get_metric_history(run_id, key)
            return sorted(MetricPoint(at.step, metric_value(at.value), at.timestamp / 1000) for at in history)

        with self.errors(), ThreadPoolExecutor(_PARALLEL_REQUESTS) as pool:
            return dict(zip(ids, pool.map(curve, ids), strict=True))


def _filter(query: Query) -> str:
    """Return MLflow's filter. It has no escapes, so a value with other signs is left to `_matches`."""
    equal = {f"tags.`{key}`": value for key, value in query.tagged.items()}
    equal["attributes.run_name"] = query.name or ""
    terms = [f"{key} = '{value}'" for key, value in equal.items() if re.fullmatch(r"[\w .,=/+:-]+", value)]
    if query.id_prefix.isalnum():
        terms.append(f"attributes.run_id LIKE '{query.id_prefix}%'")
    return " AND ".join(terms)


def _matches(run: RunInfo, query: Query) -> bool:
    is_named = query.name in (None, run.name) and run.id.startswith(query.id_prefix)
    is_tagged = query.tagged.items() <= run.tags.items()
    return is_named and is_tagged and (query.trials or tags.PARENT not in run.tags)


def _from_mlflow(run: Any) -> RunInfo:
    info = run.info
    row = [info.run_id, info.run_name, info.status, info.experiment_id, info.start_time, info.end_time]
    data = run.data
    return RunInfo.from_row([*row, info.artifact_uri], data.params, data.metrics, data.tags, text_redactor())
