"""Check and record what a script's steps are computed with: its device, its seeds, and XLA."""

from dataclasses import dataclass, replace

import keras
import numpy as np
import tensorflow as tf

from orchestrator.analysis.bfloat16 import bfloat16_hint
from orchestrator.config.seed import is_fresh
from orchestrator.data.batches import Block
from orchestrator.engine.state import TrainingState
from orchestrator.engine.stepper import Stepper, StepPlan
from orchestrator.engine.steps.keras_step import named_by_place
from orchestrator.runs.arithmetic import UNORDERED_SUMS, has_sums_that_vary
from orchestrator.runs.numerics import Numerics
from orchestrator.runtime.devices.budget import usable_cores
from orchestrator.runtime.devices.ordered_sums import apply_sums, has_ordered_sums
from orchestrator.runtime.devices.runtime import after_start
from orchestrator.workloads.script.fit.call import FitCall
from orchestrator.workloads.script.fit.record import FitRecord
from orchestrator.workloads.script.fit.stream import Stream
from orchestrator.workloads.script.session import ScriptRun
from orchestrator.workloads.step_plan import choose_plan

_GUESSED_STEPS = 100  # in an epoch of unknown length


def check_runtime(script: ScriptRun) -> None:
    """Check how the script has started TensorFlow, which shows only at its first `fit`."""
    script.device.check(tf)
    config = script.run.config
    gpus = tf.config.list_logical_devices("GPU")
    is_seed_chosen = config.seed and not is_fresh(config.seed)
    if script.is_seeded and is_seed_chosen and script.seeds.scripts_own is not None:
        script.say_once(
            f"warning: the script sets its own seed, so seed={config.seed} changes only how fit "
            "shuffles arrays.\nTo vary the script's seed, use script.set.NAME or script.args.NAME."
        )
    is_serial = tf.config.threading.get_inter_op_parallelism_threads() == 1
    if script.run.earlier and not (is_serial or has_ordered_sums()):
        script.not_exact("TensorFlow was started with several inter-op threads, which may add in any order")
    apply_sums(tf)
    after_start(tf, chooses_kernels=not gpus and script.fits == 1)


def tune(
    script: ScriptRun,
    model: keras.Model,
    call: FitCall,
    stepper: Stepper,
    state: TrainingState,
    stream: Stream,
    earlier: FitRecord | None,
) -> None:
    """Settle the stepper's plan, and record what the script computes with."""
    if stepper.step.is_divided:
        script.device.note_allocations(tf)
    else:
        script.device.note_variables(tf, model.weights)
    run = script.run
    threads = tf.config.threading.get_intra_op_parallelism_threads() or usable_cores()
    machine = replace(Numerics.of(run.device, StepPlan(), 0, run.team), threads=threads)
    steps = (call.epochs - call.initial_epoch) * (stream.steps_per_epoch or _GUESSED_STEPS)
    plan = stepper.plan = choose_plan(
        run,
        stepper,
        state,
        _SameBatch(stream.peek()),
        settled_xla=_settled_xla(script, stepper, earlier),
        steps=steps,
        circumstances=[repr(machine)],
    )
    if plan.xla:
        stepper.step_for_xla()  # now, since a resume goes on to restore the Python values that it may read
    if earlier and earlier.xla != plan.xla:
        script.not_exact(f"jit was {earlier.xla} and is {plan.xla}")
    if not (stepper.is_tuned or run.team):
        if has_sums_that_vary(stepper.traced_step()):
            script.cannot_resume_exactly(UNORDERED_SUMS, is_resumed=earlier is not None)
        how = 'keras.mixed_precision.set_global_policy("mixed_bfloat16")'
        if not run.is_trial and (hint := bfloat16_hint(stepper.traced_step(), steps, how)):
            script.say_once(hint)
    stepper.is_tuned = True
    if not script.has_recorded_numerics:
        numerics = replace(machine, jit=plan.xla)
        if run.recorded and (script.step or earlier):
            for cause in numerics.why_inexact(replace(run.recorded, jit=plan.xla)):
                script.not_exact(cause)
        numerics.store(run.recorder, run.recorded)
        script.has_recorded_numerics = True


def _settled_xla(script: ScriptRun, stepper: Stepper, earlier: FitRecord | None) -> bool | None:
    if earlier:
        return earlier.xla
    if stepper.is_tuned:
        return stepper.plan.xla
    if stepper.step.asks_for_xla or not script.run.config.trainer.fast_paths:
        return stepper.step.asks_for_xla
    return None


@dataclass(frozen=True)
class _SameBatch:
    """A batch source for rehearsals, which must take nothing from the script's data."""

    batch: list[np.ndarray]

    def take(self, step: int, most: int) -> Block:
        return Block(step, most, named_by_place(np.stack([array] * most) for array in self.batch))
