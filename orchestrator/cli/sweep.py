"""`-m`, and `resume SWEEP`."""

from collections.abc import Sequence

from orchestrator.config.compose import ConfigDir
from orchestrator.errors import RunFailed
from orchestrator.run.provenance import command_for
from orchestrator.sweeps.board import print_ranking, score_text, tally
from orchestrator.sweeps.parent import best_trial
from orchestrator.sweeps.sweep import SweepResult, resume_sweep, start_sweep
from orchestrator.tracking.lookup import RunInfo
from orchestrator.tracking.store import Store

SHOWN_TRIALS = 30


def run(overrides: Sequence[str], config_dir: ConfigDir = None) -> None:
    _report(start_sweep(overrides, config_dir))


def resume(store: Store, sweep: RunInfo, overrides: Sequence[str], config_dir: ConfigDir = None) -> None:
    _report(resume_sweep(store, sweep, overrides, config_dir))


def _report(sweep: SweepResult) -> None:
    print_ranking(sweep.space, sweep.trials, sweep.objective, SHOWN_TRIALS)
    print(f"Finished {sweep.name} ({sweep.id[:12]}): {tally(sweep.trials)}.")
    if (best := best_trial(sweep.trials, sweep.objective)) and sweep.objective:
        print(f"  best  {sweep.objective.metric} {score_text(best)} with {sweep.space.name(best.choices)}")
    print(f"Compare the trials: {command_for(sweep.store, 'compare', sweep.name)}", flush=True)
    if failed := sum(trial.state == "failed" for trial in sweep.trials):
        again = command_for(sweep.store, "resume", sweep.name, "search.retry_failed=true")
        raise RunFailed(f"{failed} of {len(sweep.trials)} trials failed.\nTo try them again: {again}")
