"""Train a config: continue its unfinished run if there is one, and else start a new one."""

import contextlib
import dataclasses
import hashlib
import threading
from collections.abc import Sequence
from dataclasses import dataclass

from orchestrator.config.identity import differences, identify
from orchestrator.config.schema import Config
from orchestrator.config.search import SearchSettings
from orchestrator.errors import RunFailed
from orchestrator.run.data import prepare_for, weights_source
from orchestrator.run.launch import Launch, launching
from orchestrator.run.provenance import conventions_of, identity_tags, origin_tags
from orchestrator.run.resemblance import unfinished_run
from orchestrator.run.result import RunResult
from orchestrator.terminal import warn
from orchestrator.tracking import tags
from orchestrator.tracking.lookup import RunInfo, get_run, runs_tagged
from orchestrator.tracking.opening import open_store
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
            _point_out_search_keys(config)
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
        origin = origin_tags(overrides, conventions_of(get_run(store, trial.parent).tags))
        run_tags = origin | membership | identity_tags(identify(config, dataset.fingerprint))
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
        earlier = unfinished_run(store, identity) if may_continue else None
        launch.open(store, config, earlier, config.run_name, run_tags)
    return launch.execute(dataset, on_evaluation)


def _point_out_search_keys(config: Config) -> None:
    changed = differences(dataclasses.asdict(SearchSettings()), dataclasses.asdict(config.search))
    if keys := ", ".join(f"search.{name}" for name in changed):
        best = " Its best checkpoint is chosen by the task's own score." * ("metric" in changed)
        warn(f"training one run, on which {keys} has no effect.{best}\nAdd -m to run a sweep.")


def _weights_tags(config: Config, store: Store) -> dict[str, str]:
    """Resolved before the new run exists, which would itself be `last`."""
    source = weights_source(config, store)
    return {tags.INITIALISED_FROM: source.id} if isinstance(source, RunInfo) else {}
