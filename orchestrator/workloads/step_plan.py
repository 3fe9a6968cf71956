"""Decide whether a training's steps use XLA, and in how many micro-batches they run."""

from collections.abc import Sequence
from dataclasses import replace

from orchestrator.engine.fast_paths.embedding_rows import skips_rows
from orchestrator.engine.feeder import BatchSource
from orchestrator.engine.set_aside import ValuesAside
from orchestrator.engine.state import TrainingState
from orchestrator.engine.stepper import Stepper, StepPlan
from orchestrator.engine.tuning import Tuner, choice_file
from orchestrator.runs.open_run import OpenRun
from orchestrator.terminal import note

# What one XLA compilation must have to gain from, in seconds of training as `rough_step_seconds` counts them.
_XLA_REPAYS_AFTER_S = 3.0


def choose_plan(
    run: OpenRun,
    stepper: Stepper,
    state: TrainingState,
    batches: BatchSource,
    *,
    settled_xla: bool | None,
    steps: float,
    circumstances: Sequence[object],
    tests_memory: bool = False,
) -> StepPlan:
    """Use XLA as `trainer.jit` asks, or else as was settled before, or else if it wins a race.

    Args:
        batches: For rehearsals, after which all variables are put back.
        settled_xla: What an earlier start or the user's code has chosen, if anything.
        steps: Those that one compilation would serve.
        circumstances: What else decides a race, such as the machine. Its outcome is kept under them.
        tests_memory: Whether to rehearse also without XLA, and take micro-batches if memory runs out.
    """
    xla = _wanted_xla(run, stepper, settled_xla, steps)
    plan = replace(stepper.plan, xla=bool(xla))
    is_untried = xla is None or (xla and not (stepper.is_tuned or stepper.step.asks_for_xla))
    if run.team or not (is_untried or tests_memory):
        return plan
    tuner = Tuner(stepper, ValuesAside(state, run.store.home).put_back, batches, run.cadence)
    if xla is not None:
        return tuner.working_plan(plan)
    choice = choice_file(run.store.home / "tuning", stepper.traced_step(), state, *circumstances)
    return tuner.quickest_plan(plan, choice)


def _wanted_xla(run: OpenRun, stepper: Stepper, settled_xla: bool | None, steps: float) -> bool | None:
    """Return None where a race is to decide."""
    jit = run.config.trainer.jit
    obstacle = stepper.step.xla_obstacle
    if run.team:
        obstacle = "it cannot compile a step across workers or shards"
    if obstacle:
        if jit is True and not stepper.is_tuned:
            note(f"This run goes without XLA: {obstacle}.")
        return False
    if jit != "auto":
        return bool(jit)
    if settled_xla is not None:
        return settled_xla
    step = stepper.traced_step()
    if steps * stepper.step.seconds_for_xla(step) < _XLA_REPAYS_AFTER_S or skips_rows(step):
        return False
    return None
