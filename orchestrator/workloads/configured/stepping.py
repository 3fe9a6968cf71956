"""How a config's task is stepped: tuned for one process, or divided among a team of workers or shards."""

import contextlib
from typing import Any

from orchestrator.analysis.bfloat16 import bfloat16_hint
from orchestrator.data.batches import Batches
from orchestrator.data.fields import Batch
from orchestrator.engine.evaluation import as_tensors
from orchestrator.engine.fast_paths.embedding_rows import skips_rows
from orchestrator.engine.fast_paths.layers import fast_layers
from orchestrator.engine.learning_rates import LearningRates
from orchestrator.engine.progress import Progress
from orchestrator.engine.set_aside import ValuesAside
from orchestrator.engine.sharding.own_step import compare_with_one_device
from orchestrator.engine.sharding.readers import ShardReader
from orchestrator.engine.sharding.sharded_step import StepParts
from orchestrator.engine.sharding.stepper import ShardedStepper
from orchestrator.engine.sharding.team import Team
from orchestrator.engine.state import TrainingState
from orchestrator.engine.step_randomness import traced_from_seed
from orchestrator.engine.stepper import StepPlan, TaskStepper
from orchestrator.engine.tuning import XLA_REPAYS_AFTER_S, Tuner, choice_file, rough_step_seconds
from orchestrator.errors import UserError
from orchestrator.runs.arithmetic import UNORDERED_SUMS, has_sums_that_vary
from orchestrator.runs.numerics import Numerics
from orchestrator.runs.open_run import OpenRun
from orchestrator.tasks.base import Task, count_weights, overrides
from orchestrator.tasks.gradients import Gradients, mean_gradients
from orchestrator.tasks.sums import Sum, Tensors
from orchestrator.terminal import note, warn


def check_own_step(
    run: OpenRun, task: Task, stepper: TaskStepper, state: TrainingState, batch: Batch
) -> None:
    """Make a task's own step log on several replicas what it would on one device.

    Raises:
        UserError: It would train otherwise than on one device.
    """
    strategy = run.device.strategy
    if strategy.num_replicas_in_sync == 1 or not overrides(task, "train_step"):
        return
    put_back = ValuesAside(state, run.store.home).put_back
    if shares := compare_with_one_device(task, strategy, stepper.signature, as_tensors(batch), put_back):
        stepper.shares = shares
        stepper.trace_step()


def tuned_stepper(
    run: OpenRun,
    task: Task,
    stepper: TaskStepper,
    step: Any,
    state: TrainingState,
    batches: Batches,
    progress: Progress,
) -> TaskStepper:
    """With XLA if that is asked for or quicker, and with as many micro-batches as memory needs."""
    jit, replicas = run.config.trainer.jit, run.device.strategy.num_replicas_in_sync
    if has_sums_that_vary(step):
        warn(
            f"{UNORDERED_SUMS}, so this run cannot be repeated or resumed bit for bit.\n"
            "In a new process and with trainer.fast_paths=false it can."
        )
    steps_left = progress.total_steps - progress.step
    if not (run.is_trial or run.earlier) and (
        hint := bfloat16_hint(step, steps_left, "trainer.precision=mixed_bfloat16")
    ):
        note(hint)
    most_micro_batches = 1 if overrides(task, "train_step") else batches.size // replicas
    may_use_xla = task.suits_xla and replicas == 1
    if jit is True and not may_use_xla:
        cause = (
            "it cannot compile a step across replicas"
            if task.suits_xla
            else "the task's shapes depend on its data, so every step would compile"
        )
        note(f"This run goes without XLA: {cause}.")
    if state.is_large and run.recorded and not (run.recorded.jit or jit is True or run.device.cards):
        return stepper  # its plan has worked before, and a rehearsal would write the state to disk
    put_back = ValuesAside(state, run.store.home).put_back
    tuner = Tuner(stepper, put_back, batches, run.cadence, most_micro_batches)
    if jit == "auto" and may_use_xla and not run.recorded and not skips_rows(step):
        seconds = steps_left * rough_step_seconds(count_weights(task), batches.size)
        if seconds >= XLA_REPAYS_AFTER_S * batches.shape_count() ** 2:
            machine = repr(Numerics.of(run.device, StepPlan(), log_every=0))
            choice = choice_file(run.store.home / "tuning", step, state, batches.size, machine)
            return stepper.with_plan(tuner.quickest_plan(stepper.plan, choice))
    wants_xla = bool(run.recorded and run.recorded.jit) if jit == "auto" else bool(jit)
    plan = StepPlan(wants_xla and may_use_xla, stepper.plan.micro_batches)
    return stepper.with_plan(tuner.working_plan(plan))


def divided_stepper(
    run: OpenRun,
    team: Team,
    task: Task,
    whole: TaskStepper,
    batches: Batches,
    rates: LearningRates,
    eval_every: int,
) -> ShardedStepper:
    """The step of `whole`, traced for shards and sent to the team.

    Raises:
        UserError: The step cannot be divided.
    """
    if overrides(task, "train_step"):
        owner = task.model if "train_step" in vars(task) else task
        raise UserError(
            f"{type(owner).__name__} has a training step of its own, which cannot be divided among workers "
            "or shards.\nWrite the loss as a Task's measure, or leave out device.workers and trainer.shards."
        )
    trainer = run.config.trainer
    if trainer.jit is True:
        note("This run goes without XLA: it cannot compile a step across workers or shards.")
    (optimizer,) = task.optimizers.values()

    def differentiate(batch: Tensors, seed: object, micro_batches: int) -> tuple[dict[str, Sum], Gradients]:
        return mean_gradients(task.measure, task.models.values(), optimizer, batch, seed, micro_batches)

    stepper = ShardedStepper(
        StepParts(differentiate, optimizer, whole.signature, traced_from_seed),
        ShardReader(batches.rows, team.shards, batches.transform, run.config.seed),
        team,
        rates,
        whole.capacity,
        fast_layers if trainer.fast_paths else contextlib.nullcontext,
        changed_every=eval_every,  # by hooks, and by a task that calibrates itself
    ).with_plan(whole.plan)
    team.send_variables(stepper.traced_loop(batches.size)[1])
    return stepper
