"""A config's task as a workload."""

import contextlib
import dataclasses
from pathlib import Path

from orchestrator.config.identity import Identity, identify
from orchestrator.config.user_code import user_module
from orchestrator.data.columns.preprocessor import Preprocessor
from orchestrator.engine.callbacks.pruning import Pruner
from orchestrator.errors import UserError
from orchestrator.files import whole_folder
from orchestrator.inference.model_files import PREPROCESSOR
from orchestrator.runs.open_run import OpenRun
from orchestrator.runs.provenance import command_for
from orchestrator.runs.result import RunResult
from orchestrator.store.tracking import tags
from orchestrator.store.tracking.artifacts import fetch
from orchestrator.store.tracking.logged_model import versions_that_follow
from orchestrator.store.tracking.store import RunInfo
from orchestrator.workloads.base import Workload, WorkloadSetup, model_commands
from orchestrator.workloads.configured.data import prepare_for
from orchestrator.workloads.configured.reading import (
    has_other_rows,
    require_same_reading,
    with_recorded_fingerprint,
)
from orchestrator.workloads.features import CONFIGURED, Feature, Support


class ConfiguredWorkload(Workload):
    support = Support(CONFIGURED, frozenset(Feature) - {Feature.FORK_INTO_FOLDS})
    reads_own_data = False
    draws_seed = False

    @staticmethod
    def handles(program: str | None) -> bool:
        return not program

    def prepare(self, setup: WorkloadSetup) -> Identity:
        """Prepare the data, through the source's preprocessor if that has one."""
        stored = None
        sources = []
        if setup.source:
            sources.append(setup.source)
            with contextlib.suppress(FileNotFoundError):
                stored = fetch(setup.store, setup.source, PREPROCESSOR)
        dataset = prepare_for(setup.config, setup.store, stored, not setup.is_quiet, sources)
        self._dataset = with_recorded_fingerprint(dataset, setup.continuable())
        preset = dataset.preprocessor.preset
        return identify(setup.config, self._dataset.fingerprint, preset.digest if preset else "")

    def adopt(self, run: OpenRun) -> OpenRun:
        """Keep the preprocessor that the run started with, and compare the rows with those that it had."""
        _refuse_to_change_a_registered_model(run)
        folder = run.recorder.files / PREPROCESSOR
        if not folder.exists():
            with whole_folder(folder) as unfinished:
                self._dataset.preprocessor.save(unfinished)
        elif Preprocessor.load(folder) != self._dataset.preprocessor:
            continued = [run.earlier] if run.earlier else []
            self._dataset = prepare_for(run.config, run.store, folder, continued=continued)
        data = run.config.data
        has_new_data_code = run.has_new_code and (data.transform or data.source_function)
        if not run.earlier or has_new_data_code:
            return run
        require_same_reading(run.store, run.earlier, run.config, self._dataset)
        if has_other_rows(run.earlier, self._dataset):
            return dataclasses.replace(run, changes=[*run.changes, "the same files have given other rows"])
        return run

    def train(self, run: OpenRun, prune: Pruner | None) -> None:
        # This needs the TensorFlow that opening the run has started.
        from orchestrator.workloads.configured.execute import execute

        self._result = execute(run, self._dataset, prune)

    def store_model(self) -> RunResult:
        # `execute` has stored it, as it needs the Keras session in which the model was built.
        return self._result

    @staticmethod
    def has_code_here(run: RunInfo, stored_code: Path) -> bool:
        files = (file for file in stored_code.rglob("*.py") if file.name != "__init__.py")
        names = (".".join(file.relative_to(stored_code).with_suffix("").parts) for file in files)
        return any(map(user_module, names))

    def next_commands(self, run: OpenRun) -> list[tuple[str, ...]]:
        reference = run.recorder.id[:12]
        data = run.config.data
        evaluate: tuple[str, ...] = ("evaluate", reference)
        if data.validation_fraction == 0 and not (data.validation_path or data.test_path or data.folds):
            evaluate += ("INPUT",)
        return [("resume", reference), evaluate, *model_commands(reference)]


def _refuse_to_change_a_registered_model(run: OpenRun) -> None:
    """Refuse to extend a run that a model version points at. Most point at a logged model, which stays."""
    earlier = run.earlier
    if not earlier or not earlier.has_ended:
        return
    is_as_long = earlier.tags[tags.LENGTH] == run.tags[tags.LENGTH]
    if is_as_long and earlier.tags.get(tags.STOPPED_EARLY) != "time":
        return  # it only gives its result again
    with run.store.errors():
        versions = versions_that_follow(run.store, earlier.id)
    if versions:
        limits = {name: getattr(run.config.trainer, name) for name in ("epochs", "max_steps", "max_minutes")}
        overrides = [f"trainer.{name}={limit}" for name, limit in limits.items() if limit is not None]
        fork = command_for(run.store, "fork", earlier.id[:12], *overrides)
        raise UserError(
            f"Extending {earlier.name} would change the registered model {versions[0]}, which points at it.\n"
            f"To go on from its checkpoint as a new run: {fork}"
        )
