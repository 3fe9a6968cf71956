"""A sweep's parent run in MLflow."""

import textwrap
from collections.abc import Sequence

from orchestrator.config.schema import as_dict, flatten, params_of
from orchestrator.config.user_code import code_hash
from orchestrator.files import write_atomically
from orchestrator.jobs.history import WAITING
from orchestrator.jobs.sweeps.data import SharedData, sweeps_alike
from orchestrator.jobs.sweeps.plan import SweepPlan
from orchestrator.jobs.sweeps.script_sweep import changed_inputs
from orchestrator.jobs.sweeps.trials import Objective, TrialRecord
from orchestrator.redaction import redact, value_without_secrets
from orchestrator.reports.page import comparison_page
from orchestrator.runs.matching import can_continue, is_seeded_alike
from orchestrator.runs.provenance import command_for, origin_tags
from orchestrator.store.tracking import tags
from orchestrator.store.tracking.labels import current_notes, follow_labels
from orchestrator.store.tracking.lookup import find_trained_run, runs_tagged
from orchestrator.store.tracking.recorder import Recorder
from orchestrator.store.tracking.session import settle_runs
from orchestrator.store.tracking.store import RunInfo, Store, describe
from orchestrator.terminal import listed, note, warn

PAGE = "report.html"


def settle_source(data: SharedData, plan: SweepPlan) -> SweepPlan:
    """Decide which run `init_from=last` or `best` means. A sweep that this command continues has decided."""
    if not plan.relative_source:
        return plan
    for run in sweeps_alike(data.store, plan):
        if can_continue(data.store, run):
            earlier = plan.with_source(run.tags.get(tags.INITIALISED_FROM))
            if _same(earlier, data.prepare_all(earlier.checked), [run]):
                return earlier
    source = find_trained_run(data.store, plan.relative_source)
    note(f"init_from={plan.relative_source} is {source.name} ({source.id[:8]}) for the whole sweep.")
    return plan.with_source(source.id)


def open_parent(store: Store, plan: SweepPlan, fingerprints: list[str], overrides: Sequence[str]) -> Recorder:
    """The unfinished sweep that this command started, or else a new one."""
    wanted = identity_tags(plan, fingerprints)
    with store.lock("sweeps"):
        alike = [run for run in sweeps_alike(store, plan) if is_seeded_alike(run, overrides)]
        same = _same(plan, fingerprints, alike)
        changes = []
        for run in (run for run in same if can_continue(store, run)):
            changed = changed_inputs(store, run)
            if not changed:
                return Recorder.reopen(store, follow_labels(store, run, plan.shared))
            changes.append(f"{listed(changed, 3)} changed since the unfinished sweep {run.name}")
        if changes:
            note(f"Starting anew: {changes[0]}.")
        elif same:
            resume = command_for(store, "resume", same[0].name)
            note(f"Starting anew: {same[0].name} is the same sweep. To add to it: {resume} key=values")
        elif other := next((run for run in alike if not run.has_ended), None):
            what = "data or the pretrained model" if plan.shared.model.get("preset") else "data"
            if other.tags.get(tags.CODE_HASH) != wanted[tags.CODE_HASH]:
                what = "code"
            note(f"Starting anew: the {what} changed since the unfinished sweep {other.name}.")
        first_tags = origin_tags(overrides) | wanted
        return Recorder.create(store, plan.shared.name, plan.shared.run_name, first_tags, kind="sweep")


def _same(plan: SweepPlan, fingerprints: list[str], runs: list[RunInfo]) -> list[RunInfo]:
    wanted = identity_tags(plan, fingerprints)
    return [run for run in runs if wanted.items() <= run.tags.items()]


def identity_tags(plan: SweepPlan, fingerprints: list[str]) -> dict[str, str]:
    return {
        tags.SWEEP: plan.identity(),
        tags.DATA_FINGERPRINT: ",".join(fingerprints[:100]),
        tags.CODE_HASH: code_hash(plan.modules()),
        **({tags.INITIALISED_FROM: plan.source_id} if plan.source_id else {}),
    }


def describe_parent(store: Store, parent: Recorder, plan: SweepPlan) -> None:
    """Its params are what its trials share, and the values that they choose from."""
    first, *others = (flatten(redact(as_dict(config))) for config in plan.checked)
    shared = {key: value for key, value in first.items() if all(other.get(key) == value for other in others)}
    swept = {
        key: ",".join(value_without_secrets(key, value) for value in axis.values) or f"interval{axis.bounds}"
        for key, axis in plan.space.axes.items()
    }
    parent.log_params(params_of(plan.shared, shared) | swept)
    commands = (command_for(store, command, parent.id[:12]) for command in ("compare", "resume"))
    # Indented lines are code in the MLflow UI, so the notes stay plain text.
    notes = current_notes(store.get_run(parent.id), plan.shared.notes)
    lines = [
        textwrap.indent(notes, "    "),
        f"A sweep. When it has ended, {PAGE} among its artifacts compares the trials.",
        textwrap.indent("\n".join(commands), "    "),
    ]
    parent.set_tags({tags.DESCRIPTION: "\n\n".join(filter(None, lines))})


def record_best(parent: Recorder, best: TrialRecord | None, ended: int, objective: Objective | None) -> None:
    if best and objective and best.score is not None:
        parent.log_metrics(ended, {"sweep/best_score": best.score})
        direction = "maximize" if objective.direction == "max" else "minimize"
        scored = {tags.MAIN_METRIC: objective.metric, tags.DIRECTION: direction, tags.BEST_SCORE: best.score}
        parent.set_tags({**scored, tags.BEST_TRIAL: best.run_id})


def record_ranking(parent: Recorder, why_unranked: str | None) -> None:
    """A sweep that was ranked may since have been given other data or another target."""
    parent.set_tags({tags.UNRANKED: why_unranked})
    if why_unranked:
        parent.set_tags({tags.BEST_TRIAL: None, tags.BEST_SCORE: None})


def mark_failed(store: Store, parent: Recorder, trial: TrialRecord) -> None:
    """Link a failed trial to its run, and say so there if its worker did not live to."""
    for run in runs_tagged(store, {tags.PARENT: parent.id, tags.TRIAL: str(trial.number)})[:1]:
        trial.run_id = run.id
        if run.status in ("RUNNING", "KILLED", WAITING):
            recorder = Recorder.reopen(store, run, wait_s=10, is_known_dead=True)
            recorder.set_tags({tags.ERROR: trial.error})
            recorder.end("FAILED")


def store_page(store: Store, parent: Recorder) -> None:
    parent.flush()
    try:
        settle_runs(store)  # trials that ended during an outage
        write_atomically(parent.files / PAGE, comparison_page(store, [parent.id]))
    except Exception as error:  # the trials are done, and `compare --html` can write the page later
        warn(f"could not write the sweep's {PAGE}: {describe(error)}")
