"""Train a config: continue its unfinished run if there is one, and else start a new one."""

import contextlib
import dataclasses
import hashlib
import json
import threading
from collections.abc import Sequence
from dataclasses import dataclass

from orchestrator.config.identity import Identity, identify
from orchestrator.config.schema import Config
from orchestrator.errors import RunFailed
from orchestrator.run.data import prepare_for, weights_source
from orchestrator.run.launch import Launch, launching
from orchestrator.run.provenance import command_for, identity_tags, origin_tags
from orchestrator.run.result import RunResult
from orchestrator.terminal import note
from orchestrator.tracking import tags
from orchestrator.tracking.lookup import RunInfo, runs_tagged
from orchestrator.tracking.opening import open_store
from orchestrator.tracking.recorder import is_ours
from orchestrator.tracking.store import Store
from orchestrator.training.progress import Pruner


@dataclass(frozen=True)
class Trial:
    parent: str  # the sweep's run id
    key: str  # the same whenever the sweep runs this trial
    name: str
    stop: threading.Event | None = None


def train(
    config: Config,
    trial: Trial | None = None,
    on_evaluation: Pruner | None = None,
    overrides: Sequence[str] = (),
) -> RunResult:
    with launching(trial.stop if trial else None) as launch:
        store = open_store(config.tracking.uri)
        if trial is None:
            return start_or_continue(
                launch, store, config, origin_tags(overrides), on_evaluation=on_evaluation
            )
        membership = {tags.PARENT: trial.parent, tags.TRIAL: trial.key}
        earlier = next(iter(runs_tagged(store, membership)), None)
        if earlier and tags.DIVERGED in earlier.tags:
            raise RunFailed(earlier.tags.get(tags.ERROR, "The run diverged."))
        if earlier and earlier.has_ended:
            return RunResult.from_record(earlier.id, earlier.name, earlier.metrics, earlier.tags)
        dataset = prepare_for(config, store)
        run_tags = origin_tags(overrides) | membership | identity_tags(identify(config, dataset.fingerprint))
        launch.open(
            store, config, earlier, trial.name, run_tags | _weights_tags(config, store), is_trial=True
        )
        return launch.execute(dataset, on_evaluation)


def start_or_continue(
    launch: Launch,
    store: Store,
    config: Config,
    run_tags: dict,
    fork_of: RunInfo | None = None,
    on_evaluation: Pruner | None = None,
) -> RunResult:
    dataset = launch.prepare(config, store, fork_of)
    identity = identify(config, dataset.fingerprint)
    if fork_of:
        origin = f"{identity.settings} {fork_of.id} {run_tags[tags.FORKED_AT]}"
        identity = dataclasses.replace(identity, settings=hashlib.sha256(origin.encode()).hexdigest())
    run_tags = run_tags | identity_tags(identity) | ({} if fork_of else _weights_tags(config, store))
    may_continue = config.resume != "never"
    # Until the run exists and is locked, the same command in another process has to wait here.
    with store.lock(f"start-{identity.settings[:16]}") if may_continue else contextlib.nullcontext():
        earlier = _unfinished(store, identity) if may_continue else None
        launch.open(store, config, earlier, config.run_name, run_tags)
    return launch.execute(dataset, on_evaluation)


def _weights_tags(config: Config, store: Store) -> dict[str, str]:
    """Resolved before the new run exists, which would itself be `last`."""
    source = weights_source(config, store)
    return {tags.INITIALISED_FROM: source.id} if isinstance(source, RunInfo) else {}


def _unfinished(store: Store, identity: Identity) -> RunInfo | None:
    """The run to continue. If there is none, one line names the nearest."""
    alike = [
        run
        for run in runs_tagged(store, {tags.SETTINGS_HASH: identity.settings})
        if tags.PARENT not in run.tags
    ]
    wanted = identity_tags(identity)
    for run in alike:
        if wanted.items() <= run.tags.items() and not run.has_ended and is_ours(store, run):
            return run
    remarks = (_remark(store, run, identity) for run in alike)
    if remark := next(filter(None, remarks), None):
        note(remark)
    return None


def _remark(store: Store, run: RunInfo, identity: Identity) -> str | None:
    parts = {"data": (tags.DATA_FINGERPRINT, identity.data), "code": (tags.CODE_HASH, identity.code)}
    changed = [part for part, (tag, value) in parts.items() if run.tags[tag] != value]
    is_as_long = run.tags[tags.LENGTH] == identity.length
    resume = ("resume", run.name if run.name.isascii() else run.id[:12])
    if not run.has_ended and is_as_long and "train/loss" in run.metrics:
        if changed:
            return (
                f"Starting anew: the {' and the '.join(changed)} changed since the unfinished run {run.name}."
            )
        return (
            f"Starting anew: {run.name} is the same run, but from another folder. To take it over: "
            f"{command_for(store, *resume)}"
        )
    if changed or tags.DIVERGED in run.tags:
        return None
    if is_as_long:
        return (
            f"Starting anew: the same run has finished as {run.name}. To use it: "
            f"{command_for(store, 'evaluate', resume[1])}"
            if run.has_ended
            else None
        )
    old, new = (
        [value or float("inf") for value in json.loads(length)]
        for length in (run.tags[tags.LENGTH], identity.length)
    )
    if all(before <= now for before, now in zip(old, new, strict=True)):
        longer = [
            f"trainer.{key}={json.dumps(value)}"
            for key, value, before, now in zip(
                ("epochs", "max_steps"), json.loads(identity.length), old, new, strict=True
            )
            if before != now
        ]
        return (
            f"Starting anew: {run.name} is the same run, but shorter. To extend it instead: "
            f"{command_for(store, *resume, *longer)}"
        )
    return None
