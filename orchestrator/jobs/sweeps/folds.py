"""A cross-validation as a group. Its folds are placed, watched and retried as a grid's trials are."""

import functools

from orchestrator.config.identity import identify
from orchestrator.config.placement import SearchSettings
from orchestrator.engine.callbacks.pruning import Pruner, PruningReport
from orchestrator.errors import RunFailed, UserError
from orchestrator.inference.model_files import CODE
from orchestrator.jobs import folds, matching
from orchestrator.jobs.spec import JobSpec, using_code
from orchestrator.jobs.supervision import Controls
from orchestrator.jobs.sweeps.executor import ThisProcess
from orchestrator.jobs.sweeps.group import Executor, Group
from orchestrator.jobs.sweeps.record import SweepRecord
from orchestrator.jobs.sweeps.space import SearchAxis, Space
from orchestrator.jobs.sweeps.trials import TrialRecord
from orchestrator.runs.result import RunResult
from orchestrator.store.tracking import tags
from orchestrator.store.tracking.connection import deliver_pending_runs, open_store
from orchestrator.store.tracking.recorder import Recorder
from orchestrator.store.tracking.store import RunInfo, Store
from orchestrator.terminal import note

FOLDER = "folds"  # among the parent's files, in the format of a sweep's record


class Folds(Group[RunResult]):
    """The folds of a job.

    Args:
        prune: Is told the mean of the first folds each time that another has finished.
        is_apart: Whether other processes train the folds, which then share one copy of the user's code.
    """

    noun = "fold"

    def __init__(
        self, spec: JobSpec, store: Store, parent: Recorder, prune: Pruner | None, is_apart: bool
    ) -> None:
        self._spec = spec
        self._configs = folds.fold_configs(spec.config)
        self._prune = prune
        self._reported = 0
        self._code = parent.files / CODE if is_apart else None
        space = Space((), {"data.fold": SearchAxis(values=tuple(map(str, range(len(self._configs)))))})
        settings = SearchSettings(retries=spec.config.search.retries)
        super().__init__(store, parent, SweepRecord(parent.files / FOLDER), settings, space)
        for trial in self.trials:
            if trial.state == "failed":  # there is no result without it
                trial.try_again()

    def run(self, executor: Executor) -> RunResult:
        at_once = min(executor.slots, self.planned)
        note(f"Training {self.parent.name}: {self.planned} folds, {at_once} at a time.")
        self._report_means()
        with using_code(self._code):
            executor.train(self, self.trials)
        return self.reduce()

    def spec_of(self, trial: TrialRecord) -> JobSpec:
        return JobSpec(
            self._configs[trial.number],
            parent=self.parent.id,
            number=trial.number,
            name=f"{self.parent.name[:200]}-fold-{trial.number}",
            overrides=[*self._spec.overrides, f"data.fold={trial.number}"],
            code=self._code,
        )

    def on_end(self, trial: TrialRecord) -> None:
        if trial.state == "failed":
            self.is_ending = True
        else:
            self._report_means()

    def reduce(self) -> RunResult:
        for trial in self.trials:
            if trial.state == "failed":
                raise self.failure(trial, f"Fold {trial.number} of {self.parent.name} failed. {trial.error}")
        count = self._reported if self.is_ending else self.planned
        return folds.finish_parent(self.store, self.parent, self._first(count), self._spec.config)

    def _report_means(self) -> None:
        """Report each number of folds once and in order, so that trials are compared at the same number."""
        while self._prune and not self.is_ending and self._has_finished(self._reported):
            self._reported += 1
            mean = folds.mean_of(self.store, self.parent, self._first(self._reported))
            report = PruningReport(mean.steps, 0, mean.metrics, mean.main_metric, mean.higher_is_better)
            self.is_ending = self._prune(report) and self._reported < self.planned

    def _has_finished(self, fold: int) -> bool:
        return fold < len(self.trials) and self.trials[fold].state == "finished"

    def _first(self, count: int) -> list[RunInfo]:
        deliver_pending_runs(self.store)  # folds that ended during an outage
        finished = folds.finished_folds(self.store, self.parent.id)
        first = [fold for fold in finished if int(fold.tags[tags.TRIAL]) < count]
        if len(first) < count:
            raise RunFailed(
                f"Only {len(first)} of the {self.planned} folds of {self.parent.name} have finished.\n"
                "Resume it, or name one of its folds."
            )
        return first


def run_folds(spec: JobSpec, executor: Executor, prune: Pruner | None = None) -> RunResult:
    """Train the folds of a job, or continue them.

    Raises:
        UserError: For a bad config, bad input or a missing device.
        RunFailed: If a fold could not finish.
    """
    store = open_store(spec.tracking_uri)
    if result := matching.ended_trial(store, spec):
        return result
    source = matching.source_of(store, spec)
    continued = matching.continuable_runs(store, spec)
    identity = identify(spec.config, folds.prepare_folds(spec.config, store, continued))
    if source and identity.data != source.tags[tags.DATA_FINGERPRINT]:
        raise UserError(
            f"The data has changed since {source.name} started.\n"
            "Put it back, pass its new place as data.path, or train the folds anew."
        )
    run_tags = matching.first_tags(store, spec, identity, source)
    opening = functools.partial(folds.open_parent, store, spec, run_tags)
    with (
        matching.open_job(store, spec, run_tags, opening) as parent,
        matching.explaining_stops(store, spec, parent, run_tags),
    ):
        return Folds(spec, store, parent, prune, not isinstance(executor, ThisProcess)).run(executor)


def run_folds_here(spec: JobSpec, controls: Controls | None = None) -> RunResult:
    controls = controls or Controls()
    # Other searches judge a trial only at its end.
    prune = controls.prune if spec.config.search.kind == "asha" else None
    with using_code(spec.code):
        return run_folds(spec, ThisProcess(controls.stop), prune)
