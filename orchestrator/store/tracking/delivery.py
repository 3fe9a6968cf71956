"""Bring MLflow up to date with a run's folder. It is safe to repeat after a failure at any point."""

import contextlib
import functools
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from orchestrator.compat.mlflow import is_outage
from orchestrator.files import UNFINISHED_SUFFIX, link_or_copy, read_versioned, write_versioned
from orchestrator.store.tracking import tags
from orchestrator.store.tracking.artifacts import Artifacts, Stamp, stamps
from orchestrator.store.tracking.journal import Entry, last_status, read_entries
from orchestrator.store.tracking.limits import LONGEST_PARAM, safe_key, safe_value
from orchestrator.store.tracking.logged_model import is_in_model, log_model, versions_that_follow
from orchestrator.store.tracking.run_folder import RunFolder
from orchestrator.store.tracking.store import Store, describe, write_once
from orchestrator.terminal import warn

FORMAT = 1
# MLflow takes 1000 items in a batch, of which 100 may be params and 100 tags.
_METRICS_A_BATCH = 800
_OTHERS_A_BATCH = 100
_SNAPSHOT_ATTEMPTS = 5


class RunLost(Exception):
    """The run was deleted in MLflow, or another folder took it over."""


class Delivery:
    """While one thread is in `send`, another may call `send_records`, so that no upload delays a metric."""

    def __init__(self, store: Store, folder: RunFolder) -> None:
        self._store = store
        self._folder = folder
        self._offset = 0
        self._files: dict[str, Stamp] = {}
        if folder.delivered.exists():
            sent = read_versioned(folder.delivered, FORMAT)
            self._files = sent["files"]
            if folder.journal.exists():
                self._offset = min(sent["offset"], folder.journal.stat().st_size)
        # A model that is among the artifacts stays there, as on a server without logged models.
        self._mirrors_model = any(map(is_in_model, self._files))
        self._is_model_registered = False
        self._run: Any = None  # as MLflow had it when this began, or after the last failure
        self._steps: dict[str, set[int]] = {}
        self._final_status: Entry | None = None  # a final status that waits for the files
        self._saved = self._offset, dict(self._files)
        self._records_lock = threading.Lock()
        self._artifacts: Artifacts | None = None
        self._has_warned_of_deletes = False
        self.is_cancelled = False  # set once another process may hold the run

    def check_owner(self) -> Any:
        """Return the run as MLflow has it. Raises RunLost if this folder may not write to it."""
        from mlflow.exceptions import MlflowException

        try:
            run = self._store.client.get_run(self._folder.run_id)
        except MlflowException as error:
            if error.error_code == "RESOURCE_DOES_NOT_EXIST":
                raise RunLost("it is no longer in the store") from None
            raise
        if run.info.lifecycle_stage != "active":
            raise RunLost("it was deleted in MLflow")
        if not self._store.is_ours(run.data.tags):
            raise RunLost(f"it was taken over on {run.data.tags.get(tags.HOST)}")
        return run

    def count_as_sent(self, names: list[str]) -> None:
        """Note that MLflow has these files, which were just downloaded from it."""
        self._files |= {name: stamp for name, stamp in stamps(self._folder.files).items() if name in names}
        self._mirrors_model = any(map(is_in_model, self._files))

    def send(self) -> None:
        """Send the records, then the files, then the final status. Raises RunLost, or what MLflow raises."""
        artifacts = self._checked_artifacts()
        # The files are chosen before the journal is read, so that MLflow never has a checkpoint without the
        # metrics up to its step.
        with self._snapshot(artifacts) as (source, files):
            offset, final_status = self.send_records()
            self._send_files(artifacts, source, files)
        # The status goes last, so that a FINISHED run is whole.
        if final_status:
            if final_status["status"] == "FINISHED" and not self.is_cancelled:
                self.send_model()
            with self._snapshot(artifacts) as (source, files):
                self._send_files(artifacts, source, files)
            if self.is_cancelled:
                return
            self._store.client.set_terminated(
                self._folder.run_id, final_status["status"], final_status["time"]
            )
            self._final_status = None
        if self._saved != (offset, self._files) and not self.is_cancelled:
            write_versioned(self._folder.delivered, FORMAT, {"offset": offset, "files": self._files})
            self._saved = offset, dict(self._files)

    def send_model(self) -> None:
        """Log the model of a run that has finished, unless MLflow has all of it."""
        if not self._mirrors_model:
            self._mirrors_model = not log_model(self._store, self._folder.run_id, self._folder.files)

    def mirrored_files(self) -> dict[str, Stamp]:
        """Return the files that belong among the run's artifacts."""
        files = stamps(self._folder.files)
        model = {name: stamp for name, stamp in files.items() if is_in_model(name)}
        sent = {name: stamp for name, stamp in self._files.items() if is_in_model(name)}
        if self._mirrors_model and (model == sent or not sent or not self._must_keep_model()):
            return files
        return {name: stamp for name, stamp in files.items() if name not in model} | sent

    def _must_keep_model(self) -> bool:
        """Return whether the model is registered, which may happen while its run is being extended."""
        if not self._is_model_registered:
            if versions := versions_that_follow(self._store, self._folder.run_id):
                warn(f"the artifact `model` stays as it was, since it is registered as {versions[0]}.")
            self._is_model_registered = bool(versions)
        return self._is_model_registered

    def send_records(self) -> tuple[int, Entry | None]:
        """Send new metrics, params and tags. Returns the journal's offset, and a final status yet to send."""
        with self._records_lock:
            entries, offset = read_entries(self._folder.journal, self._offset)
            if entries and not self.is_cancelled:
                try:
                    self._send_entries(entries)
                except BaseException:
                    self._run = None  # part of it may have arrived
                    raise
                self._offset = offset
            return self._offset, self._final_status

    def _send_entries(self, entries: list[Entry]) -> None:
        if self._run is None:
            self._run = self.check_owner()
            self._steps = {}
        self._log(entries)
        last = last_status(entries)
        if last and last["status"] == "RUNNING":
            self._final_status = None
            self._store.client.set_terminated(self._folder.run_id, "RUNNING", last["time"])
        elif last:
            self._final_status = last

    def _checked_artifacts(self) -> Artifacts:
        """Mark files that MLflow has lost as unsent. A server is checked once, a local folder each time."""
        artifacts = self._artifacts or Artifacts(self._store, self.check_owner().info.artifact_uri)
        if self._files and (artifacts.folder or not self._artifacts):
            present = set(artifacts.names())
            self._files = {name: stamp for name, stamp in self._files.items() if name in present}
        self._artifacts = artifacts
        return artifacts

    @contextlib.contextmanager
    def _snapshot(self, artifacts: Artifacts) -> Iterator[tuple[Path, dict[str, Stamp]]]:
        """Yield a folder that keeps the unsent files as they were at one moment, and all the files then.

        During a slow upload, training replaces the checkpoints and their index.
        """
        source = self._folder.files
        files = self.mirrored_files()
        if artifacts.folder or files == self._files:
            yield source, files
            return
        with tempfile.TemporaryDirectory(UNFINISHED_SUFFIX, ".", self._folder.path, True) as kept:
            for _ in range(_SNAPSHOT_ATTEMPTS):
                for name in self._unsent(files):
                    with contextlib.suppress(FileNotFoundError):
                        link_or_copy(source / name, Path(kept, name))
                linked = files
                files = self.mirrored_files()
                if linked == files:
                    break
            yield Path(kept), linked

    def _unsent(self, files: dict[str, Stamp]) -> list[str]:
        """Return the unsent files, oldest first, so that no index arrives before its checkpoints."""
        changed = (name for name in files if self._files.get(name) != files[name])
        return sorted(changed, key=lambda name: (files[name][1], not name.endswith(".npz")))

    def _log(self, entries: list[Entry]) -> None:
        from mlflow.entities import Metric, Param, RunTag

        metrics = []
        params: dict[str, Any] = {}
        new_tags: dict[str, Any] = {}
        for entry in entries:
            for name, value in entry.get("metrics", {}).items():
                steps = self._steps_of(safe_key(name))
                if entry["step"] not in steps:
                    steps.add(entry["step"])
                    metrics.append(Metric(safe_key(name), value, entry["time"], entry["step"]))
            params |= entry.get("params", {})
            new_tags |= {safe_key(name): value for name, value in entry.get("tags", {}).items()}
        param_list = [
            Param(safe_key(name), safe_value(value, LONGEST_PARAM))
            for name, value in params.items()
            if safe_key(name) not in self._run.data.params
        ]
        tag_list = [RunTag(key, safe_value(value)) for key, value in new_tags.items() if value is not None]
        while metrics or param_list or tag_list:
            self._store.client.log_batch(
                self._folder.run_id,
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
                self._delete_tag(key)

    def _delete_tag(self, key: str) -> None:
        delete = functools.partial(self._store.client.delete_tag, self._folder.run_id, key)
        write_once(delete, lambda: key not in self.check_owner().data.tags)
        del self._run.data.tags[key]

    def _steps_of(self, key: str) -> set[int]:
        if key not in self._steps:
            history = []
            if key in self._run.data.metrics:
                history = self._store.client.get_metric_history(self._folder.run_id, key)
            self._steps[key] = {point.step for point in history}
        return self._steps[key]

    def _send_files(self, artifacts: Artifacts, source: Path, files: dict[str, Stamp]) -> None:
        for name in self._unsent(files):
            if self.is_cancelled:
                return
            try:
                artifacts.put(source / name, name)
            except FileNotFoundError:
                return  # an old checkpoint made way for a newer one, which the next round sends
            self._files[name] = files[name]
        # Removals come last, so that the index in MLflow never lists a checkpoint that is gone.
        for name in self._files.keys() - files.keys():
            try:
                artifacts.remove(name)
            except Exception as error:  # a file too many does no harm, and must not hold back the status
                if is_outage(error):
                    return
                if not self._has_warned_of_deletes:
                    warn(
                        f"MLflow refuses to delete files, so old checkpoints stay there. ({describe(error)})"
                    )
                self._has_warned_of_deletes = True
            del self._files[name]
