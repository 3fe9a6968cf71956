"""Find runs in a store."""

import itertools
import math
import os
import re
from collections.abc import Mapping

from orchestrator.errors import UserError, did_you_mean
from orchestrator.redaction import redact
from orchestrator.store.tracking import tags
from orchestrator.store.tracking.comparable import basis_of
from orchestrator.store.tracking.store import Query, RunInfo, Store
from orchestrator.terminal import count, note


class NoSuchRun(UserError):
    """The store has no run of that name."""


def runs_tagged(store: Store, wanted: Mapping[str, str]) -> list[RunInfo]:
    """Return the runs of every experiment that have these tags, newest first."""
    return list(store.search(Query(tagged=wanted)))


def is_in_experiment(store: Store, run: RunInfo, name: str) -> bool:
    """Return whether the run was started with this `name=`, or its experiment has that name now."""
    name = redact(name)
    return run.params.get("name") == name or store.experiment_names().get(run.experiment_id) == name


def find_run(store: Store, reference: str) -> RunInfo:
    """Find a run or a sweep by its id, a unique prefix of it, its name, `last` or `best`."""
    if reference in ("last", "best"):
        last = next(store.search(Query(trials=False)), None)
        if last is None:
            raise no_runs(store)
        if reference == "last":
            return last
        return _best(list(store.search(Query(experiment_id=last.experiment_id))), "the last experiment")
    if named := list(store.search(Query(name=reference))):
        if len(named) > 1:
            note(f"{len(named)} runs are named {reference}; using the newest, {named[0].id[:8]}.")
        return named[0]
    matches = []
    if re.fullmatch("[0-9a-f]+", reference):
        matches = list(store.search(Query(id_prefix=reference)))
    if len(matches) > 1:
        shown = ", ".join(f"{run.id[:12]} ({run.name})" for run in matches[:5])
        raise UserError(f"{len(matches)} run ids start with {reference}: {shown}.\nGive more of the id.")
    if matches:
        return matches[0]
    if os.path.isfile(reference):
        raise NoSuchRun(f"{reference} is a file, not a run.\nName a run by its id, its name, last or best.")
    if recent := [run.name for run in itertools.islice(store.search(Query()), 200)]:
        raise NoSuchRun(f"There is no run {reference}. {did_you_mean(reference, [*recent, 'last', 'best'])}")
    raise no_runs(store)


def no_runs(store: Store) -> NoSuchRun:
    return NoSuchRun(
        f"There are no runs in {store.shown_uri}.\n"
        "Train one first, run this in the folder where you trained, or pass tracking.uri=..."
    )


def find_trained_run(store: Store, reference: str) -> RunInfo:
    """Find a run as `find_run` does, but a sweep stands for its best trial."""
    run = find_run(store, reference)
    if not run.is_sweep:
        return run
    if reason := run.tags.get(tags.UNRANKED):
        raise UserError(
            f"The sweep {run.name} has no best trial, because {reason}.\n"
            "Name one of its trials, which the command compare lists."
        )
    trials = runs_tagged(store, {tags.PARENT: run.id})
    # The sweep's own choice, since it may rank by another metric than its trials' main one.
    chosen = (trial for trial in trials if trial.id == run.tags.get(tags.BEST_TRIAL))
    best = next(chosen, None) or _best(trials, f"the sweep {run.name}")
    note(f"{run.name} is a sweep; using its best trial, {best.name}.")
    return best


def _best(newest_first: list[RunInfo], where: str) -> RunInfo:
    cross_validations = {run.id for run in newest_first if run.folds}
    scored = [
        run
        for run in newest_first
        if math.isfinite(float(run.tags.get(tags.BEST_SCORE, "nan")))
        and not run.is_sweep
        and tags.DIVERGED not in run.tags
        and tags.RERUN_OF not in run.tags
        # One lucky fold must not beat the mean of its kin.
        and run.tags.get(tags.PARENT) not in cross_validations
    ]
    if not scored:
        raise UserError(f"No run of {where} has a validation score yet.\nName a run instead.")
    newest = scored[0]
    basis = basis_of(newest, newest.tags[tags.MAIN_METRIC])
    # Oldest first, so that a tie goes to the earlier run, as in a sweep's table.
    alike = [run for run in reversed(scored) if basis_of(run, run.tags[tags.MAIN_METRIC]) == basis]
    if len(alike) < len(scored):
        others = count(len(scored) - len(alike), "run")
        note(
            f"The best is chosen among the runs that are scored as {newest.name} is, and not among "
            f"{others} with other data, another target or another metric. To use one of those, name it."
        )
    choose = max if newest.tags[tags.DIRECTION] == "maximize" else min
    return choose(alike, key=lambda run: float(run.tags[tags.BEST_SCORE]))
