"""Put a run in the state that it trains on from: its own checkpoint, a fork's, other weights, or fresh."""

import functools
import json
from pathlib import Path

from orchestrator.config.schema import Config, from_dict
from orchestrator.config.targets import TARGET
from orchestrator.engine.callbacks.hook_memory import HOOK_OBJECTS
from orchestrator.engine.learning_rates import CONFIGURED_RATES
from orchestrator.engine.progress import Progress
from orchestrator.engine.state import Saver, TrainingState, name_of
from orchestrator.errors import UserError
from orchestrator.inference.keras_weights import load_keras_file
from orchestrator.inference.model_files import CONFIG
from orchestrator.runs import stored_config
from orchestrator.runs.legs import tag_after
from orchestrator.runs.open_run import OpenRun
from orchestrator.store.checkpoints.file import KINDS
from orchestrator.store.checkpoints.folder import load_choice
from orchestrator.store.tracking import tags
from orchestrator.store.tracking.artifacts import fetch, fetch_required
from orchestrator.store.tracking.recorder import Recorder
from orchestrator.store.tracking.store import RunInfo, Store
from orchestrator.tasks.base import Task
from orchestrator.terminal import note, warn
from orchestrator.workloads.configured.data import weights_source
from orchestrator.workloads.training import ENDING_TAGS, continue_if_given_time

_CALIBRATION = "model/calibration"  # from a cosine to a logit in one task, and to a score in another


def starting_point(run: OpenRun, task: Task, saver: Saver, total_steps: int) -> Progress:
    """Set the variables, and return their progress. Raises `UserError` if they do not fit."""
    if progress := saver.restore():
        run.cadence.ledger.add(progress.seconds)
        legs = tag_after(run.tags, progress)
        if total_steps != progress.total_steps:
            _change_length(run.recorder, progress, total_steps)
            run.recorder.set_tags(legs)
        continue_if_given_time(run, progress, legs)
        return progress
    progress = _first_state(run, task, saver.state, total_steps)
    if progress.step:  # from here on a fork needs none of its parent's files
        saver.save(progress)
    return progress


def _change_length(recorder: Recorder, progress: Progress, total_steps: int) -> None:
    if total_steps < progress.step:
        raise UserError(
            f"Run {recorder.name} is already at step {progress.step}, past the new end at step {total_steps}."
        )
    change = "Extending" if total_steps > progress.total_steps else "Shortening"
    note(
        f"{change} {recorder.name} from {progress.total_steps} to {total_steps} steps: the schedule is "
        "fitted to that, patience starts again, and the test split is scored at the new end."
    )
    progress.extend_to(total_steps)
    recorder.set_tags(dict.fromkeys(ENDING_TAGS))


def _first_state(run: OpenRun, task: Task, state: TrainingState, total_steps: int) -> Progress:
    store = run.store
    config = run.config
    if tags.FORKED_FROM in run.tags:
        parent = store.get_run(run.tags[tags.FORKED_FROM])
        return _forked(store, parent, run.tags[tags.FORKED_AT], config, state, total_steps)
    source: RunInfo | Path | None
    if source_id := run.tags.get(tags.INITIALISED_FROM):
        source = store.get_run(source_id)
    else:
        source = weights_source(config, store)
    if isinstance(source, Path):
        _report(str(source), load_keras_file(task.model, source))
    elif source:
        _load_weights(store, source, config, state)
        _compare_scaling(source, task)
    return Progress(total_steps=total_steps)


def _forked(
    store: Store, parent: RunInfo, step: str, config: Config, state: TrainingState, total_steps: int
) -> Progress:
    checkpoint = load_choice(functools.partial(fetch, store, parent), step, KINDS)
    if checkpoint.step >= total_steps:
        raise UserError(
            f"The fork starts at step {checkpoint.step}, and its config ends at step {total_steps}.\n"
            "Raise trainer.epochs or trainer.max_steps, or pass an earlier --checkpoint."
        )
    before = from_dict(stored_config.read_config(fetch_required(store, parent, CONFIG)))
    kinds = ("model", "other")
    state.restore(checkpoint, kinds, with_seeds=not state.mismatches(checkpoint, kinds))
    is_same_optimizer = before.optimizer[TARGET] == config.optimizer[TARGET]
    trains_the_same = before.trainer.freeze == config.trainer.freeze
    if is_same_optimizer and trains_the_same and not state.mismatches(checkpoint, ["optimizer"]):
        state.restore(checkpoint, ["optimizer"])
    else:
        note("The optimizer or the layers that it trains have changed, so it starts with no state.")
    inherited = Progress(**checkpoint.progress)
    progress = Progress(checkpoint.step, total_steps, reviewed_step=checkpoint.step)
    if config.schedule == before.schedule:
        progress.plateau_scale = inherited.plateau_scale
    kept_states = [CONFIGURED_RATES]
    if config.hooks == before.hooks:
        kept_states.append(HOOK_OBJECTS)
        progress.hook_states = inherited.hook_states
        if config.optimizer == before.optimizer:
            progress.base_rates = inherited.base_rates
    states = inherited.callback_states
    progress.callback_states = {key: states[key] for key in states if key in kept_states}
    return progress


def _load_weights(store: Store, source: RunInfo, config: Config, state: TrainingState) -> None:
    """Load by position where a model has as many weights as before, and else by name."""
    checkpoint = load_choice(functools.partial(fetch, store, source), "best", kinds=("model",))
    before = stored_config.read_config(fetch_required(store, source, CONFIG))
    mismatches = []
    loaded = 0
    for owner in state.variables:
        if not owner.startswith("model/"):
            continue
        if owner == _CALIBRATION and before["task"][TARGET] != config.task[TARGET]:
            note(f"The calibration of {source.name} belongs to another task, so it is learned anew.")
            continue
        wanted, stored = state.counterparts(owner, checkpoint, with_seeds=False)
        by_name = {name.partition("/")[2]: index for index, (name, _) in enumerate(stored)}
        places = [by_name.get(name_of(variable).partition("/")[2]) for variable in wanted]
        if len(wanted) == len(stored):
            places = list(range(len(wanted)))
        for variable, place in zip(wanted, places, strict=True):
            name = name_of(variable)
            shape = tuple(variable.shape)
            if place is None:
                mismatches.append(f"{name} is not in {source.name}")
            elif (array := stored[place][1]).shape != shape:
                mismatches.append(f"{name} is {shape}, and was {array.shape}")
            else:
                variable.assign(array)
                loaded += 1
        left_over = (name for index, (name, _) in enumerate(stored) if index not in places)
        mismatches += [f"{name} has no place here" for name in left_over]
    if not loaded:
        raise UserError(
            f"init_from: no weight of {source.name} fits this model ({mismatches[0]}).\n"
            "Use the same model, or leave init_from out."
        )
    _report(f"{source.name} at step {checkpoint.step}", mismatches)


def _compare_scaling(source: RunInfo, task: Task) -> None:
    before = json.loads(source.tags.get(tags.SCALING, "{}"))
    for name, now in task.scaling().items():
        usual = "0 to 1" if task.fields[name].kind == "image" else "standardised"
        if (then := before.get(name, usual)) != now:
            warn(
                f"{source.name} had {name} as {then}, and this run has it as {now}.\n"
                "Set task.scale_images, task.scale_numbers or task.standardize to scale as it did."
            )


def _report(source: str, mismatches: list[str]) -> None:
    note(f"Starting from the weights of {source}.")
    if mismatches:
        warn("these did not fit, and are left out:" + "".join(f"\n  {mismatch}" for mismatch in mismatches))
