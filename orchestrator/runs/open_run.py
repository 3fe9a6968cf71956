"""Open a run: take its lock, its record and its device, for as long as it trains."""

import contextlib
import json
import shutil
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from orchestrator.config.identity import differences, modules_of
from orchestrator.config.schema import Config, flatten, from_dict, params_of
from orchestrator.config.script import is_passed_to_script
from orchestrator.engine.cadence import Cadence, TimeBudget
from orchestrator.engine.progress import Progress
from orchestrator.engine.sharding.team import Team
from orchestrator.errors import UserError
from orchestrator.files import link_or_copy
from orchestrator.inference.model_files import CONFIG, GRAPH
from orchestrator.runs import numerics, provenance, stored_config
from orchestrator.runs.arithmetic import workers_with_numerics
from orchestrator.runs.earlier_runs import with_current_code_hash
from orchestrator.runs.numerics import Numerics
from orchestrator.runs.result import RunResult
from orchestrator.runtime.clock import TimeLedger
from orchestrator.runtime.devices.device import Device
from orchestrator.runtime.devices.process_state import state
from orchestrator.runtime.signals.stop import Stop
from orchestrator.runtime.subprocesses.process import tell_parent
from orchestrator.store import migrations
from orchestrator.store.tracking import tags
from orchestrator.store.tracking.artifacts import fetch
from orchestrator.store.tracking.recorder import Recorder
from orchestrator.store.tracking.store import RunInfo, Store
from orchestrator.terminal import note, warn

WAITING = "SCHEDULED"  # MLflow's status for a run that has paused
_TRIAL_WAIT_S = 30
_MOST_RESUMES_KEPT = 500  # a tag holds 8000 characters
_RENEWED_TAGS = (tags.LENGTH, tags.CODE_HASH)


@contextlib.contextmanager
def started_cadence(
    config: Config, stop_event: threading.Event | None, time_up: threading.Event | None
) -> Iterator[Cadence]:
    """Catch the signals and start the clock of a job, before its data is prepared."""
    state.choose_kernels()  # now, because the user's data code may import TensorFlow
    ledger = TimeLedger()
    saving = config.checkpoint
    budget = TimeBudget(config.trainer.max_minutes, time_up)
    with Stop(stop_event) as stop, ledger.phase("startup"):
        yield Cadence(saving.every_steps, saving.every_seconds, stop, ledger, budget)


def stored_numerics(store: Store, run: RunInfo) -> Numerics | None:
    try:
        return Numerics.read(fetch(store, run, numerics.FILE).parent)
    except FileNotFoundError:
        return None


@dataclass(frozen=True)
class OpenRun:
    """A run that this process writes.

    Attributes:
        earlier: The run as it was before this command, if it is being continued.
        recorded: What it has been computed with so far.
        next_commands: Gives the commands that its description offers.
        changes: The reasons why it cannot go on with the same bits.
        whole_config: The config to record, where `config` is only that of a segment.
        is_first_piece: False once this command has trained an earlier piece of it.
    """

    store: Store
    config: Config
    recorder: Recorder
    device: Device
    cadence: Cadence
    tags: Mapping[str, Any]
    earlier: RunInfo | None
    recorded: Numerics | None
    is_trial: bool
    get_team: Callable[[], Team | None]
    changes: Sequence[str]
    next_commands: Callable[["OpenRun"], Sequence[Sequence[str]]]
    whole_config: Config | None = None
    is_first_piece: bool = True

    @property
    def team(self) -> Team | None:
        """The workers or shards that batches are divided among. This needs TensorFlow imported."""
        return self.get_team()

    @property
    def has_new_code(self) -> bool:
        return bool(self.earlier and self.earlier.tags[tags.CODE_HASH] != self.tags[tags.CODE_HASH])

    @property
    def is_resumed(self) -> bool:
        """Whether it goes on after an interruption or its end, and not from a pause in its schedule."""
        if not (self.earlier and self.is_first_piece):
            return False
        return not (self.is_trial and self.earlier.status == WAITING)

    @contextlib.contextmanager
    def checking(self) -> Iterator[None]:
        """Record the config. A refusal within this leaves no new run, and a continued one as it was."""
        if not self.is_first_piece:
            yield
            return
        if not (self.recorder.files / CONFIG).exists():
            self._record_config()
        try:
            yield
        except UserError:
            if not (self.earlier or self.is_trial):
                self.recorder.delete_at_end = True  # or the corrected command would find it as `last`
            raise
        self.recorder.status_on_error = "FAILED"
        # Before the new hash is on record, or a kill could leave the old graph for good.
        if self.has_new_code or self.changes:
            shutil.rmtree(self.recorder.files / GRAPH, ignore_errors=True)
        if self.earlier:
            self.recorder.set_tags({key: self.tags[key] for key in _RENEWED_TAGS})
            self._record_config()

    def note_continuation(self, step: int, where: str) -> None:
        """If this command continues an earlier run, say so, and record at which step."""
        recorder = self.recorder
        tell_parent("step", step)
        if not (self.earlier and self.is_resumed):
            return
        if not step:
            where += ", as it has no checkpoint"
        note(f"Continuing {recorder.name} from step {step}{where}.")
        resumed_at = json.loads(self.earlier.tags.get(tags.RESUMED_AT, "[]"))
        recorder.set_tags({tags.RESUMED_AT: json.dumps([*resumed_at[-_MOST_RESUMES_KEPT:], step])})
        if step and self.changes:
            reason = "; ".join(self.changes)
            warn(f"{recorder.name} goes on, but is no longer bit-exact: {reason}.")
            recorder.set_tags({tags.NOT_BIT_EXACT: f"from step {step}: {reason}"})
        # From here on its config and its graph need no migration.
        recorder.set_tags({tags.FORMAT: migrations.RUN_VERSION})
        if self.has_new_code:
            warn(f"your code has changed since {recorder.name} was saved; it goes on with the new code.")
            recorder.set_tags({tags.CODE_CHANGED: step})

    def inherit(self, source: RunInfo, name: str) -> None:
        """Take a file from another run, unless this one has it."""
        if not (self.recorder.files / name).exists():
            link_or_copy(fetch(self.store, source, name), self.recorder.files / name)

    def describe(self) -> None:
        text = provenance.description(self.store, self.config.notes, self.next_commands(self))
        self.recorder.set_tags({tags.DESCRIPTION: text})

    def finish(self, progress: Progress, ending: Mapping[str, Any]) -> RunResult:
        """Record the last times and the tags `ending`, which give the run's score and its weights' hash."""
        recorder = self.recorder
        recorder.log_metrics(progress.step, self.cadence.ledger.metrics() | self.device.sample())
        ending = {**ending, **stop_tags(progress.step, progress.stopped_by)}
        recorder.set_tags(ending)
        metrics = recorder.metrics
        if self.earlier:
            metrics = {**self.earlier.metrics, **metrics}
        return RunResult.from_record(recorder.id, recorder.name, metrics, ending)

    def _record_config(self) -> None:
        recorder = self.recorder
        config = self.whole_config or self.config
        values = flatten(stored_config.stored_values(config))
        file = recorder.files / CONFIG
        if file.exists():
            before = flatten(stored_config.stored_values(from_dict(stored_config.read_config(file))))
            changed = {key: new for key, (_, new) in differences(before, values).items() if key != "resume"}
            texts = {key: new if isinstance(new, str) else json.dumps(new) for key, new in changed.items()}
            recorder.set_tags({tags.CHANGED_PREFIX + key: text for key, text in texts.items()})
            if changed.get("run_name"):
                recorder.name = changed["run_name"]
                recorder.set_tags({tags.NAME: recorder.name})
        else:
            changed = values
            # A script's own values are recorded as it receives them.
            params = params_of(config, values)
            recorder.log_params({key: value for key, value in params.items() if not is_passed_to_script(key)})
        if "notes" in changed:
            self.describe()
        provenance.store_code(config, recorder.files)
        if changed:
            stored_config.write_config(recorder.files, config)


def stop_tags(steps: int, stopped_by: str | None) -> dict[str, Any]:
    pruned = "true" if stopped_by == "pruning" else None
    return {tags.STEPS: steps, tags.STOPPED_EARLY: stopped_by, tags.PRUNED: pruned}


def reopen(store: Store, earlier: RunInfo, is_trial: bool) -> Recorder:
    if is_trial:  # its earlier worker may still be saving
        return Recorder.reopen(store, earlier, _TRIAL_WAIT_S, is_known_dead=True)
    return Recorder.reopen(store, earlier)


@contextlib.contextmanager
def open_run(
    cadence: Cadence,
    store: Store,
    config: Config,
    run_tags: Mapping[str, Any],
    trial_name: str | None,
    recorded: Numerics | None,
    next_commands: Callable[[OpenRun], Sequence[Sequence[str]]],
    earlier: RunInfo | None,
    *,
    records_numerics: bool,
) -> Iterator[OpenRun]:
    """Reopen `earlier`, or create a run with `run_tags` once it is known that there is a device for it.

    The run ends with the block: FINISHED, KILLED by a signal, or FAILED by an error.
    It has the `recorded` numerics of another run until it has its own.
    """
    is_trial = trial_name is not None
    changes = []
    with contextlib.ExitStack() as stack:
        if earlier:
            (earlier,) = with_current_code_hash([earlier], modules_of(config))
            run_tags = {**earlier.tags, **{key: run_tags[key] for key in _RENEWED_TAGS}}
            recorder = stack.enter_context(reopen(store, earlier, is_trial))
            if earlier.status in ("FINISHED", "KILLED") and not is_trial:
                recorder.status_on_error = earlier.status  # until `checking` has passed
            changes = migrations.corrections(earlier.tags)
            if records_numerics:
                changes += numerics.why_unknown(recorder.files, earlier.tags)
            recorded = Numerics.read(recorder.files) or recorded
            if recorded:
                state.choose_kernels(recorded.kernels)
        device, team = stack.enter_context(workers_with_numerics(config, recorded))
        if not earlier:
            name = trial_name or config.run_name
            recorder = stack.enter_context(Recorder.create(store, config.name, name, run_tags))
        tell_parent("run_id", recorder.id)
        recorder.set_tags({tags.DEVICE: device.description})
        yield OpenRun(
            store,
            config,
            recorder,
            device,
            cadence,
            run_tags,
            earlier,
            recorded,
            is_trial,
            team,
            changes,
            next_commands,
        )
