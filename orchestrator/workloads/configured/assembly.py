"""Build the engine's objects from a config and its data, and put them where the run has got to."""

from collections.abc import Mapping

import numpy as np

from orchestrator.config.user_code import import_object
from orchestrator.data.batches import Batches
from orchestrator.data.dataset import Dataset
from orchestrator.data.fields import Rows
from orchestrator.data.negatives import with_negatives
from orchestrator.engine.build import build_hooks, build_task
from orchestrator.engine.callbacks.hooks import Hook
from orchestrator.engine.callbacks.meter import default_log_interval
from orchestrator.engine.evaluation import Scorer, as_tensors, batch_signature, trace_scorer
from orchestrator.engine.learning_rates import LearningRates
from orchestrator.engine.set_aside import ValuesAside
from orchestrator.engine.sharding.divided_step import DividedStep
from orchestrator.engine.sharding.own_step import compare_with_one_device
from orchestrator.engine.sharding.readers import ShardReader
from orchestrator.engine.sharding.scorer import DividedScorer
from orchestrator.engine.sharding.team import Team
from orchestrator.engine.state import Saver
from orchestrator.engine.stepper import LoopForm, Stepper, StepPlan
from orchestrator.engine.steps.base import block_capacity, rough_step_seconds
from orchestrator.engine.steps.task_step import TaskStep
from orchestrator.runs.open_run import OpenRun
from orchestrator.store.checkpoints.folder import Checkpoints
from orchestrator.tasks.base import Task, count_weights, overrides
from orchestrator.terminal import note
from orchestrator.workloads.configured.encoder_passes import encoder_passes
from orchestrator.workloads.configured.monitor import run_objective
from orchestrator.workloads.configured.restore import starting_point

_EXAMPLE_ROWS = 2


class Assembly:
    """All that can still refuse a run is done as this is made.

    Attributes:
        stepper: Takes whole batches in this process.
        divided: Takes them with the team, if the run has one.
        signature: Of the batches that a loaded run is given.
        stored_scorer: For such batches. `scorer` is for `splits`, which an encoder may have passed over.
        score_names: What validation logs, such as val/loss. Empty for a run without validation.
    """

    task: Task
    hooks: list[Hook]
    splits: Mapping[str, Rows]
    total_steps: int
    stepper: Stepper[TaskStep]

    def __init__(self, run: OpenRun, dataset: Dataset, checkpoints: Checkpoints) -> None:
        self._run = run
        self._fields = dataset.preprocessor.fields
        compiling = run.cadence.ledger.phase
        self._build_task(dataset)
        # An encoder's passes need the weights that the run starts from, and so the traced step.
        passes = encoder_passes(run, self.task, dataset, self.splits)
        if passes:
            self.splits = passes.blank_splits()
        self._make_batches()
        self._choose_intervals()
        self._make_stepper()
        with compiling("compile"):
            self.saver = Saver(self.stepper.step.variables(self.stepper.traced_step()), checkpoints)
            self._check_own_step()
        self.progress = starting_point(run, self.task, self.saver, self.total_steps)
        with compiling("compile"):
            if (self.progress.step or run.config.init_from) and self.saver.state.renew_constants():
                self.stepper.retrace()
            self._trace_scorer()
        self.objective = run_objective(run.config.trainer, self.task, self.score_names, bool(self.hooks))
        if passes:
            self.splits = passes.splits()
            self._make_batches()
        self.divided: Stepper | None = None
        with compiling("compile"):
            if passes and passes.encodes_rows:
                self.scorer: Scorer | None = trace_scorer(self.task, self.stepper.step.specs)
            if run.team:
                self._divide(run.team)

    def _build_task(self, dataset: Dataset) -> None:
        config = self._run.config
        self.splits = with_negatives(dataset.splits, config.data.negatives)
        self._transform = None
        if config.data.batch_transform:
            self._transform = import_object(config.data.batch_transform)
        train = self.splits["train"]
        example = train.take(np.arange(min(_EXAMPLE_ROWS, len(train))))
        self.signature = batch_signature(example, self._fields)
        self.hooks = build_hooks(config)
        strategy = self._run.device.strategy
        self.task = build_task(config, dataset.preprocessor, self.splits, as_tensors(example), strategy)
        if overrides(self.task, "after_evaluation"):
            self.hooks.insert(0, self.task.after_evaluation)

    def _make_batches(self) -> None:
        config = self._run.config
        size = config.trainer.batch_size
        self.batches = Batches(self.splits["train"], self._fields, size, config.seed, self._transform)

    def _choose_intervals(self) -> None:
        trainer = self._run.config.trainer
        recorded = self._run.recorded
        self.total_steps = trainer.total_steps(self.batches.steps_per_epoch)
        if self.total_steps < (trainer.max_steps or 0):
            note(
                f"trainer.epochs={trainer.epochs} ends this run at step {self.total_steps}, before "
                "trainer.max_steps. To lift it: trainer.epochs=null"
            )
        self.eval_every = trainer.evaluation_interval(self.batches.steps_per_epoch)
        if trainer.log_every:
            self.log_every = trainer.log_every
        elif (trainer.monitor or "").startswith("train/"):
            self.log_every = self.eval_every  # so that the metric is the mean since the last evaluation
        elif recorded and recorded.log_every:
            self.log_every = recorded.log_every  # an extended run keeps the one that its first length gave it
        else:
            step_s = rough_step_seconds(count_weights(self.task), self.batches.size)
            self.log_every = default_log_interval(self.total_steps, step_s)

    def _make_stepper(self) -> None:
        run = self._run
        config = run.config
        batches = self.batches
        self.rates = LearningRates(self.task.optimizers.values(), config.schedule)
        batches.require_repeatable_transform()
        # A batch transform may give the steps other shapes than evaluation sees.
        self._batch = {name: values[0] for name, values in batches.take(0, 1).arrays.items()}
        step = TaskStep(
            self.task,
            batch_signature(self._batch, self._fields),
            self.rates,
            batches.size,
            block_capacity(self._batch, batches.steps_per_epoch, self.log_every, self.eval_every),
            config.seed,
            run.device.strategy,
            config.trainer.fast_paths,
        )
        self.stepper = Stepper(step)
        micro_batches = run.recorded.micro_batches if run.recorded else 1
        self.stepper.plan = StepPlan(micro_batches=config.trainer.accumulate or micro_batches)

    def _check_own_step(self) -> None:
        """Make a task's own step log on several replicas what it would on one device.

        Raises:
            UserError: It would train otherwise than on one device.
        """
        strategy = self._run.device.strategy
        if strategy.num_replicas_in_sync == 1 or not overrides(self.task, "train_step"):
            return
        step = self.stepper.step
        put_back = ValuesAside(self.saver.state, self._run.store.home).put_back
        step.shares = compare_with_one_device(
            self.task, strategy, step.specs, as_tensors(self._batch), put_back
        )
        if step.shares:
            self.stepper.retrace()

    def _trace_scorer(self) -> None:
        self.scorer = None
        self.score_names = []
        if overrides(self.task, "measure"):
            self.scorer = trace_scorer(self.task, self.signature)
            if "validation" in self.splits:
                self.score_names = [f"val/{name}" for name in self.scorer.names]
        self.stored_scorer = self.scorer

    def _divide(self, team: Team) -> None:
        """Trace the step and the scorer for shards, and send them to the team."""
        whole = self.stepper
        reader = ShardReader(self.batches.rows, team.shards, self._transform, self._run.config.seed)
        # Hooks, and a task that calibrates itself, change variables at each evaluation.
        step = DividedStep(whole.step.gradients(), reader, team, self.rates, whole.capacity, self.eval_every)
        self.divided = Stepper(step).with_plan(whole.plan)
        micro_batches = step.division(self.batches.size, whole.plan.micro_batches)
        team.send_variables(self.divided.loop(LoopForm(micro_batches)))
        if self.scorer:
            self.scorer = DividedScorer.of(self.scorer, team)
