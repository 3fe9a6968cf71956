"""Settle how a run's steps are computed, record that, and say if it differs from before a resume."""

from orchestrator.run.launch import Launch
from orchestrator.run.numerics import Numerics
from orchestrator.tasks.base import Task, overrides
from orchestrator.terminal import note, warn
from orchestrator.tracking import tags
from orchestrator.training.progress import Progress
from orchestrator.training.tuning import Tuner


def tune(launch: Launch, task: Task, tuner: Tuner, recorded: Numerics | None, steps_left: int) -> None:
    jit, can_accumulate = launch.config.trainer.jit, not overrides(task, "train_step")
    if jit is True and not task.suits_xla:
        note("This run goes without XLA: the task's shapes depend on its data, so every step would compile.")
        tuner.fit_memory(can_accumulate, jit=False)
    elif jit != "auto":
        tuner.fit_memory(can_accumulate, bool(jit))
    elif recorded:
        tuner.fit_memory(can_accumulate, recorded.jit)
    elif task.suits_xla and tuner.may_repay_xla(steps_left):
        machine = Numerics.of(launch.device, jit=False, micro_batches=1, log_every=0)
        tuner.choose_xla(launch.store.home / "tuning", repr(machine), can_accumulate)
    else:
        tuner.fit_memory(can_accumulate, jit=False)


def record(launch: Launch, numerics: Numerics, recorded: Numerics | None, progress: Progress) -> None:
    recorder = launch.recorder
    if recorded and progress.step and (changes := numerics.changes_since(recorded)):
        warn(f"{recorder.name} goes on, but is no longer bit-exact: {changes}.")
        recorder.set_tags({tags.NOT_BIT_EXACT: f"from step {progress.step}: {changes}"})
    if numerics != recorded:
        numerics.write(recorder.files)
