"""Train a config: continue its unfinished run if there is one, and else start a new one."""

import dataclasses
from collections.abc import Sequence

from orchestrator.config.compose import compose
from orchestrator.config.identity import differences
from orchestrator.config.placement import SearchSettings
from orchestrator.config.schema import Config
from orchestrator.jobs.folds import trains_all_folds
from orchestrator.jobs.run import run
from orchestrator.jobs.spec import JobSpec, as_words
from orchestrator.runs.result import RunResult, mark_reported
from orchestrator.terminal import warn


def train(overrides: Sequence[str] | str = ()) -> RunResult:
    """Train, or continue, as the command does. The folds of `data.folds` train in turn, in this process.

    Args:
        overrides: As on the command line, such as `["+experiment=digits", "trainer.epochs=2"]`.

    Raises:
        UserError: For a bad config, bad input or a missing device.
        RunFailed: If the run started and could not finish.
    """
    words = as_words(overrides)
    spec = JobSpec(compose(words), overrides=words)
    _warn_of_search_keys(spec.config)
    if trains_all_folds(spec.config):
        from orchestrator.jobs.sweeps.folds import run_folds_here

        return mark_reported(run_folds_here(spec), spec.tracking_uri)
    return mark_reported(run(spec), spec.tracking_uri)


def start(spec: JobSpec) -> RunResult:
    """Train a command's job. Folds train side by side on Ray, and anything else trains here."""
    has_folds = trains_all_folds(spec.config)
    if not spec.source:
        _warn_of_search_keys(spec.config, used=("parallel", "retries") if has_folds else ())
    if has_folds:
        from orchestrator.jobs.sweeps.ray_folds import run_folds_on_ray

        return run_folds_on_ray(spec)
    return run(spec)


def _warn_of_search_keys(config: Config, used: Sequence[str] = ()) -> None:
    """Warn of the keys under `search.` that are set, and not among those that the command has `used`."""
    changed = differences(dataclasses.asdict(SearchSettings()), dataclasses.asdict(config.search))
    keys = ", ".join(f"search.{name}" for name in changed if name not in used)
    if not keys:
        return
    message = f"training one run, on which {keys} has no effect."
    if "metric" in changed:
        message += " trainer.monitor chooses a run's best checkpoint."
    if "max_minutes" in changed:
        message += " trainer.max_minutes limits a run's time."
    warn(f"{message}\nAdd -m to run a sweep.")
