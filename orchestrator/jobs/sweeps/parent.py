"""A sweep's parent run in MLflow."""

import contextlib
import textwrap
from collections.abc import Sequence

from orchestrator.config.schema import as_dict, flatten, params_of
from orchestrator.config.user_code import code_hash
from orchestrator.files import write_atomically
from orchestrator.jobs.matching import find_or_create, is_seeded_alike
from orchestrator.jobs.sweeps.data import SharedData, sweeps_alike
from orchestrator.jobs.sweeps.plan import SweepPlan
from orchestrator.jobs.sweeps.script_sweep import changed_inputs
from orchestrator.redaction import redact, value_without_secrets
from orchestrator.reports.page import comparison_page
from orchestrator.runs.provenance import command_for, origin_tags
from orchestrator.runs.result import can_continue
from orchestrator.store.tracking import tags
from orchestrator.store.tracking.connection import deliver_pending_runs
from orchestrator.store.tracking.labels import current_notes, follow_labels
from orchestrator.store.tracking.lookup import find_trained_run
from orchestrator.store.tracking.recorder import Recorder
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


def open_sweep(
    store: Store, plan: SweepPlan, fingerprints: list[str], overrides: Sequence[str]
) -> contextlib.AbstractContextManager[Recorder]:
    """Open the unfinished sweep that this command started, or else a new one."""

    def opening(earlier: RunInfo | None) -> Recorder:
        if earlier:
            return Recorder.reopen(store, follow_labels(store, earlier, plan.shared))
        first_tags = origin_tags(overrides) | sweep_tags(plan, fingerprints)
        return Recorder.create(store, plan.shared.name, plan.shared.run_name, first_tags, kind="sweep")

    return find_or_create(store, "sweeps", lambda: _unfinished(store, plan, fingerprints, overrides), opening)


def _unfinished(
    store: Store, plan: SweepPlan, fingerprints: list[str], overrides: Sequence[str]
) -> RunInfo | None:
    """Return the sweep to continue. If there is none, one line names the newest that resembles it."""
    alike = [run for run in sweeps_alike(store, plan) if is_seeded_alike(run, overrides)]
    same = _same(plan, fingerprints, alike)
    changes = []
    for run in same:
        if can_continue(store, run):
            changed = changed_inputs(store, run)
            if not changed:
                return run
            changes.append(f"{listed(changed, 3)} changed since the unfinished sweep {run.name}")
    if changes:
        note(f"Starting anew: {changes[0]}.")
    elif same:
        resume = command_for(store, "resume", same[0].name)
        note(f"Starting anew: {same[0].name} is the same sweep. To add to it: {resume} key=values")
    elif other := next((run for run in alike if not run.has_ended), None):
        what = "data"
        if other.tags.get(tags.CODE_HASH) != code_hash(plan.modules()):
            what = "code"
        elif plan.shared.model.get("preset"):
            what = "data or the pretrained model"
        note(f"Starting anew: the {what} changed since the unfinished sweep {other.name}.")
    return None


def _same(plan: SweepPlan, fingerprints: list[str], runs: list[RunInfo]) -> list[RunInfo]:
    wanted = sweep_tags(plan, fingerprints)
    return [run for run in runs if wanted.items() <= run.tags.items()]


def sweep_tags(plan: SweepPlan, fingerprints: list[str]) -> dict[str, str]:
    found = {
        tags.SWEEP: plan.identity(),
        tags.DATA_FINGERPRINT: ",".join(fingerprints[:100]),
        tags.CODE_HASH: code_hash(plan.modules()),
    }
    if plan.source_id:
        found[tags.INITIALISED_FROM] = plan.source_id
    return found


def describe_parent(store: Store, parent: Recorder, plan: SweepPlan) -> None:
    """Log what the trials share, and the values that they choose from, as the parent's params."""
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


def store_page(store: Store, parent: Recorder) -> None:
    parent.flush()
    try:
        deliver_pending_runs(store)  # trials that ended during an outage
        write_atomically(parent.files / PAGE, comparison_page(store, [parent.id]))
    except Exception as error:  # the trials are done, and `compare --html` can write the page later
        warn(f"could not write the sweep's {PAGE}: {describe(error)}")
