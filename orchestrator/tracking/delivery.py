"""Bring MLflow up to date with a run's folder. It is safe to repeat after a failure at any point."""

from typing import Any

from orchestrator.files import read_versioned, write_versioned
from orchestrator.tracking import tags
from orchestrator.tracking.artifacts import Artifacts, Stamp, stamps
from orchestrator.tracking.journal import Entry, last_status, read_entries
from orchestrator.tracking.names import LONGEST_PARAM, LONGEST_TAG, safe_key, safe_value
from orchestrator.tracking.run_folder import RunFolder
from orchestrator.tracking.store import Store

FORMAT = 1
# MLflow takes 1000 items in a batch, of which 100 may be params and 100 tags.
_METRICS_A_BATCH, _OTHERS_A_BATCH = 800, 100


class RunLost(Exception):
    """The run was deleted in MLflow, or another folder took it over."""


class Delivery:
    def __init__(self, store: Store, folder: RunFolder) -> None:
        self._store, self._folder = store, folder
        sent = read_versioned(folder.delivered, FORMAT) if folder.delivered.exists() else {}
        journal_size = folder.journal.stat().st_size if folder.journal.exists() else 0
        self._offset: int = min(sent.get("offset", 0), journal_size)
        self._files: dict[str, Stamp] = sent.get("files", {})
        self._run: Any = None  # as MLflow had it when this began, or after the last failure
        self._steps: dict[str, set[int]] = {}

    def check_owner(self) -> Any:
        from mlflow.exceptions import MlflowException

        try:
            run = self._store.client.get_run(self._folder.run_id)
        except MlflowException as error:
            if error.error_code == "RESOURCE_DOES_NOT_EXIST":
                raise RunLost("it is no longer in the store") from None
            raise
        if run.info.lifecycle_stage != "active":
            raise RunLost("it was deleted in MLflow")
        if not self._store.database and run.data.tags.get(tags.OWNER) != self._store.owner:
            raise RunLost(f"it was taken over on {run.data.tags.get(tags.HOST)}")
        return run

    def count_as_sent(self, names: list[str]) -> None:
        """These files came from the store."""
        self._files |= {name: stamp for name, stamp in stamps(self._folder.files).items() if name in names}

    def send(self) -> None:
        # The files are listed before the journal is read, so that MLflow never has a checkpoint without the
        # metrics up to its step. The status goes last, so that a FINISHED run is whole.
        files = stamps(self._folder.files)
        entries, offset = read_entries(self._folder.journal, self._offset)
        if not entries and files == self._files:
            return
        try:
            if self._run is None:
                self._run, self._steps = self.check_owner(), {}
            self._send_records(entries)
            self._send_files(files)
            if last := last_status(entries):
                if last["status"] != "RUNNING":
                    self._send_files(stamps(self._folder.files))
                self._store.client.set_terminated(self._folder.run_id, last["status"], last["time"])
        except BaseException:
            self._run = None  # part of it may have arrived
            raise
        self._offset = offset
        write_versioned(self._folder.delivered, FORMAT, {"offset": offset, "files": self._files})

    def _send_records(self, entries: list[Entry]) -> None:
        from mlflow.entities import Metric, Param, RunTag

        client, run_id = self._store.client, self._folder.run_id
        metrics = []
        params: dict[str, str] = {}
        new_tags: dict[str, Any] = {}
        for entry in entries:
            for name, value in entry.get("metrics", {}).items():
                if entry["step"] not in (steps := self._steps_of(safe_key(name))):
                    steps.add(entry["step"])
                    metrics.append(Metric(safe_key(name), value, entry["time"], entry["step"]))
            params |= {
                safe_key(name): safe_value(value, LONGEST_PARAM)
                for name, value in entry.get("params", {}).items()
            }
            new_tags |= {safe_key(name): value for name, value in entry.get("tags", {}).items()}
        param_list = [Param(key, value) for key, value in params.items() if key not in self._run.data.params]
        tag_list = [
            RunTag(key, safe_value(value, LONGEST_TAG))
            for key, value in new_tags.items()
            if value is not None
        ]
        while metrics or param_list or tag_list:
            client.log_batch(
                run_id,
                metrics[:_METRICS_A_BATCH],
                param_list[:_OTHERS_A_BATCH],
                tag_list[:_OTHERS_A_BATCH],
                synchronous=True,
            )
            del metrics[:_METRICS_A_BATCH], param_list[:_OTHERS_A_BATCH], tag_list[:_OTHERS_A_BATCH]
        for key, value in new_tags.items():
            if value is not None:
                self._run.data.tags[key] = value
            elif key in self._run.data.tags:
                client.delete_tag(run_id, key)
                del self._run.data.tags[key]

    def _steps_of(self, key: str) -> set[int]:
        if key not in self._steps:
            known = key in self._run.data.metrics
            history = self._store.client.get_metric_history(self._folder.run_id, key) if known else []
            self._steps[key] = {point.step for point in history}
        return self._steps[key]

    def _send_files(self, files: dict[str, Stamp]) -> None:
        artifacts = Artifacts(self._store, self._run.info.artifact_uri)
        # Oldest first and removals last: an index never arrives before what it names, nor outlives it.
        for name in sorted(files, key=lambda name: files[name][1]):
            if self._files.get(name) != files[name]:
                try:
                    artifacts.put(self._folder.files / name, name)
                except FileNotFoundError:
                    return  # an old checkpoint made way for a newer one, which the next round sends
                self._files[name] = files[name]
        for name in self._files.keys() - files.keys():
            artifacts.remove(name)
            del self._files[name]
