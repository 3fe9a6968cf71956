"""`rerun`: train a stored run again from its own config, code and numerics, as a new run that links to it."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from orchestrator.config.identity import LENGTH_KEYS, Identity, identify, modules_of
from orchestrator.config.schema import Config
from orchestrator.config.script import FIT_CALL
from orchestrator.config.user_code import code_root
from orchestrator.data.dataset import Dataset
from orchestrator.engine.cadence import Halt, Paused
from orchestrator.engine.callbacks.pruning import Pruner
from orchestrator.errors import RunFailed, UserError
from orchestrator.files import link_or_copy
from orchestrator.inference.fold_runs import has_folds
from orchestrator.inference.model_files import CODE
from orchestrator.jobs.resume import changed_settings, stored_configs, supervised_on
from orchestrator.jobs.train import prepare_like, train_open_run
from orchestrator.jobs.verdict import last_logged_step, learned_names
from orchestrator.runs import legs, numerics
from orchestrator.runs.earlier_runs import with_current_code_hash
from orchestrator.runs.legs import Leg, LegCadence
from orchestrator.runs.numerics import Numerics
from orchestrator.runs.open_run import Command, OpenRun, keep_kernels, open_run, started_command
from orchestrator.runs.provenance import command_for, identity_tags, origin_tags
from orchestrator.runtime.clock import TimeLedger
from orchestrator.runtime.devices.budget import usable_cores
from orchestrator.runtime.subprocesses.process import restarted_run
from orchestrator.runtime.subprocesses.supervisor import needs_supervisor
from orchestrator.store.checkpoints.folder import file_name
from orchestrator.store.tracking import tags
from orchestrator.store.tracking.artifacts import fetch
from orchestrator.store.tracking.lookup import runs_tagged
from orchestrator.store.tracking.store import RunInfo, Store
from orchestrator.terminal import note

_NOT_INHERITED = ("run_name=null", "notes=null", "resume=auto")
_INHERITED_TAGS = (tags.FORKED_FROM, tags.FORKED_AT, tags.INITIALISED_FROM)


def original_of(store: Store, rerun: RunInfo) -> tuple[RunInfo, list[str]]:
    """The run that this one repeats, and the overrides that it was started with.

    For a fold it is their parent, so that no verdict on one fold passes for all.
    """
    original = store.get_run(rerun.tags[tags.RERUN_OF])
    if tags.PARENT in original.tags and has_folds(parent := store.get_run(original.tags[tags.PARENT])):
        original = parent
    return original, json.loads(rerun.tags[tags.OVERRIDES])[2:]


def require_repeatable(store: Store, run: RunInfo) -> None:
    """Raises `UserError` where the record lacks what a true rerun would need."""
    if run.script == FIT_CALL:
        raise UserError(
            f"{run.name} is a call of orchestrator.fit, whose model and data are not stored.\n"
            "Put the call in a script, and start it with: python -m orchestrator run SCRIPT.py"
        )
    if tags.SETTINGS_HASH not in run.tags:
        raise UserError(f"{run.name} was not trained by orchestrator, so it has no stored config.")
    if not run.has_ended:
        resume = command_for(store, "resume", run.id[:12])
        raise UserError(f"{run.name} has not finished, so there is no end to compare with.\nFirst: {resume}")
    if not (learned_names(run) or run.tags.get(tags.WEIGHTS_SHA256) or tags.DIVERGED in run.tags):
        raise UserError(f"{run.name} has neither weights nor curves, so there is nothing to compare with.")
    has_new_length = any(tags.CHANGED_PREFIX + key in run.tags for key in LENGTH_KEYS)
    if has_new_length and tags.LEGS not in run.tags and any(json.loads(run.tags.get(tags.RESUMED_AT, "[]"))):
        raise UserError(
            f"{run.name} was given another length by an earlier release, which did not record where.\n"
            "To repeat it, type its first command again, and then each `resume`."
        )
    if tags.FORKED_FROM in run.tags:
        parent, step = store.get_run(run.tags[tags.FORKED_FROM]), int(run.tags[tags.FORKED_AT])
        try:
            fetch(store, parent, file_name(step))
        except FileNotFoundError:
            raise UserError(
                f"{run.name} is a fork of {parent.name}, which no longer has its checkpoint of step {step}."
            ) from None


@dataclass(frozen=True)
class Repetition:
    """What a rerun takes over from its original."""

    command: Command
    store: Store
    original: RunInfo
    config: Config
    overrides: Sequence[str]
    recorded: Numerics | None

    @contextlib.contextmanager
    def open(self, identity: Identity) -> Iterator[OpenRun]:
        """The unfinished rerun that the same command started, or else a new one."""
        store, original = self.store, self.original
        run_tags = origin_tags(["rerun", original.id, *self.overrides])
        run_tags |= {name: original.tags[name] for name in _INHERITED_TAGS if name in original.tags}
        run_tags |= identity_tags(identity) | {tags.RERUN_OF: original.id}
        (rehashed,) = with_current_code_hash([original], modules_of(self.config))
        if rehashed.tags[tags.CODE_HASH] == identity.code:
            run_tags[tags.CODE_HASH] = original.tags[tags.CODE_HASH]  # or the verdict would blame the code
        with contextlib.ExitStack() as stack:
            with store.lock(f"rerun-{original.id[:16]}"):
                earlier = self._unfinished(run_tags)
                opened = open_run(
                    self.command, store, self.config, run_tags, earlier, inherited=self.recorded
                )
                run = stack.enter_context(opened)
            with contextlib.suppress(FileNotFoundError):
                self.inherit(numerics.FILE, run)
            if not earlier:
                note(f"Rerunning {original.name} as {run.recorder.name}.")
            yield run

    def inherit(self, name: str, run: OpenRun) -> None:
        if not (run.recorder.files / name).exists():
            link_or_copy(fetch(self.store, self.original, name), run.recorder.files / name)

    def pruner(self, leg: Leg | None = None) -> Pruner | None:
        """Ends the rerun where a sweep ended the original, or that leg of it."""
        if (leg.stopped_by if leg else self.original.tags.get(tags.STOPPED_EARLY)) != "pruning":
            return None
        step = leg.last_step if leg else last_logged_step(self.store, self.original)
        return lambda report: report.step >= step

    def _unfinished(self, run_tags: dict) -> RunInfo | None:
        if run_id := restarted_run():
            return self.store.get_run(run_id)
        same = {name: run_tags[name] for name in (tags.RERUN_OF, tags.OVERRIDES, tags.DATA_FINGERPRINT)}
        for run in runs_tagged(self.store, same) if self.config.resume == "auto" else ():
            # One that failed may have done so for its data, which a script's run cannot tell beforehand.
            if run.is_unfinished_rerun and run.status != "FAILED" and self.store.is_ours(run.tags):
                return run
        return None


@contextlib.contextmanager
def repetition_of(store: Store, original: RunInfo, overrides: Sequence[str]) -> Iterator[Repetition]:
    """Within this, the user's modules are the original's copies."""
    with started_command() as command, _stored_code(store, original):
        recorded = keep_kernels(store, original)
        before, config = stored_configs(store, original, [*_NOT_INHERITED, *overrides], None)
        changes = changed_settings(before, config)
        if before.trainer.log_every != config.trainer.log_every:  # the curves would have other steps
            changes["trainer.log_every"] = before.trainer.log_every, config.trainer.log_every
        if changes:
            listed = ", ".join(f"{key} ({old} -> {new})" for key, (old, new) in changes.items())
            raise UserError(
                f"These changes would make it another run than {original.name}: {listed}.\n"
                "A rerun takes only paths, devices and names. Train a new run for the rest."
            )
        config = replace(config, trainer=replace(config.trainer, max_minutes=None))
        # More threads than cores are slower, and give the recorded bits.
        if recorded and recorded.threads > usable_cores() and not config.device.threads:
            config = replace(config, device=replace(config.device, threads=recorded.threads))
        yield Repetition(command, store, original, config, overrides, recorded)


def rerun_config(store: Store, original: RunInfo, overrides: Sequence[str] = ()) -> str:
    """Train a config's run again, to its end or until it diverges. Returns the new run's id."""
    with repetition_of(store, original, overrides) as repetition:
        config = repetition.config
        if needs_supervisor(config):
            return supervised_on(store, original, rerun_config, overrides)
        dataset = prepare_like(original, config, store)
        preset, run_id = dataset.preprocessor.preset, None
        try:
            with repetition.open(
                identify(config, dataset.fingerprint, preset.digest if preset else "")
            ) as run:
                run_id = run.recorder.id
                _train_legs(repetition, run, dataset)
        except RunFailed:
            if not (run_id and tags.DIVERGED in store.get_run(run_id).tags):
                raise
        return run_id


def _train_legs(repetition: Repetition, run: OpenRun, dataset: Dataset) -> None:
    ending, config = repetition.original.tags, run.config
    earlier = legs.earlier_legs(ending)
    last = Leg(int(ending.get(tags.STEPS, 0)), None, ending.get(tags.STOPPED_EARLY))
    if earlier:
        with run.checking():  # records the whole run's config, and not that of a leg
            pass
    stop, ledger = run.cadence.stop, run.cadence.ledger
    for number, leg in list(enumerate([*earlier, last]))[len(legs.earlier_legs(run.tags)) :]:
        part = replace(
            run,
            cadence=LegCadence(leg, config.checkpoint, stop, ledger),
            tags={**run.tags, **legs.legs_tag(earlier[:number])},
        )
        if leg.total_steps:
            trainer = replace(config.trainer, epochs=None, max_steps=leg.total_steps)
            part = replace(part, config=replace(config, trainer=trainer), earlier=None)
        # A population replaces a member once it has paused, and a search prunes a trial as it evaluates.
        is_replaced = leg.stopped_by == "pruning" and config.search.kind == "pbt"
        halt = Halt(leg.last_step, prunes=is_replaced) if is_replaced or leg.is_interrupted else None
        with contextlib.suppress(Paused):
            train_open_run(part, dataset, None if halt else repetition.pruner(leg), halt)
        ledger = TimeLedger()  # the next leg takes the time so far from the checkpoint
        if run.team:
            run.team.forget()


def _stored_code(store: Store, run: RunInfo) -> contextlib.AbstractContextManager[None]:
    try:
        folder: Path = fetch(store, run, CODE)
    except FileNotFoundError:
        if run.script:
            raise UserError(
                f"The stored copy of {run.script} is gone from the files of {run.name}."
            ) from None
        return contextlib.nullcontext()
    return code_root(folder)
