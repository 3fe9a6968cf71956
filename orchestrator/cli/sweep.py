"""`-m`, and `resume SWEEP`."""

from collections.abc import Sequence

from orchestrator.config.search_path import ConfigDir
from orchestrator.errors import RunFailed
from orchestrator.jobs.sweeps.board import tally, trial_table
from orchestrator.jobs.sweeps.record import FOLDER
from orchestrator.jobs.sweeps.session import SweepResult
from orchestrator.jobs.sweeps.sweep import resume_sweep, start_sweep
from orchestrator.jobs.sweeps.trials import ranked
from orchestrator.reports import wording
from orchestrator.reports.summary import Summary
from orchestrator.reports.tables import output_width
from orchestrator.runs.provenance import command_for
from orchestrator.store.tracking import tags
from orchestrator.store.tracking.artifacts import fetch_required
from orchestrator.store.tracking.store import RunInfo, Store
from orchestrator.store.tracking.trust import require_trust_to_sweep
from orchestrator.terminal import count

SHOWN_TRIALS = 30


def run(overrides: Sequence[str], config_dir: ConfigDir = None) -> None:
    _report(start_sweep(overrides, config_dir))


def resume(store: Store, sweep: RunInfo, overrides: Sequence[str], config_dir: ConfigDir = None) -> None:
    if store.is_remote:
        require_trust_to_sweep(store, sweep, fetch_required(store, sweep, FOLDER))
    _report(resume_sweep(store, sweep, overrides, config_dir))


def _report(sweep: SweepResult) -> None:
    _print_ranking(sweep)
    print(f"Finished {sweep.name} ({sweep.id[:12]}): {tally(sweep.trials)}.")
    if sweep.unranked:
        print(f"  None is called the best, because {sweep.unranked}.")
    if (best := sweep.best) and sweep.objective:
        score = wording.score(best.score)
        print(f"  best  {sweep.objective.metric} {score} with {sweep.space.name(best.choices)}")
        if best.paused_at or best.since:
            _print_replay(sweep.store, sweep.store.get_run(best.run_id or ""))
    if sweep.left:
        more = command_for(sweep.store, "resume", sweep.name)
        print(f"search.max_minutes left no time for {count(sweep.left, 'trial')}. To go on: {more}")
    print(f"Compare the trials: {command_for(sweep.store, 'compare', sweep.name)}", flush=True)
    sweep.reported()
    if failed := sum(trial.state == "failed" for trial in sweep.trials):
        again = command_for(sweep.store, "resume", sweep.name, "search.retry_failed=true")
        raise RunFailed(f"{failed} of {len(sweep.trials)} trials failed.\nTo try them again: {again}")


def _print_ranking(sweep: SweepResult) -> None:
    """Print the best trials, and the failed ones, which rank last."""
    objective = None if sweep.unranked else sweep.objective  # without one, they stay in their own order
    order = ranked((trial for trial in sweep.trials if trial.ended), objective)
    failed = [trial for trial in order[SHOWN_TRIALS:] if trial.state == "failed"]
    shown = order[:SHOWN_TRIALS] + failed[:SHOWN_TRIALS]
    print(trial_table(sweep.space, shown, sweep.objective, output_width()))
    if len(shown) < len(order):
        print(f"... and {len(order) - len(shown):,} more.")


def _print_replay(store: Store, member: RunInfo) -> None:
    print(f"  weights_sha256 {member.tags[tags.WEIGHTS_SHA256]}")
    print(f"Replay its schedule as one run: {Summary.of(member, '').repeat_command(store)}")
