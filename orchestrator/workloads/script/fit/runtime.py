"""Check and record what a script's steps are computed with: its device, its seeds, and XLA."""

import math
from dataclasses import dataclass, replace

import keras
import numpy as np
import tensorflow as tf

from orchestrator.analysis.bfloat16 import bfloat16_hint
from orchestrator.analysis.graph import all_nodes
from orchestrator.compat.keras import layers_of
from orchestrator.config.seed import is_fresh
from orchestrator.data.batches import Block
from orchestrator.engine.fast_paths.embedding_rows import skips_rows
from orchestrator.engine.set_aside import ValuesAside
from orchestrator.engine.state import TrainingState
from orchestrator.engine.stepper import StepPlan
from orchestrator.engine.tuning import XLA_REPAYS_AFTER_S, Tuner, choice_file, rough_step_seconds
from orchestrator.runs.arithmetic import UNORDERED_SUMS, has_sums_that_vary
from orchestrator.runs.numerics import Numerics
from orchestrator.runtime.devices.budget import usable_cores
from orchestrator.runtime.devices.ordered_sums import apply_sums, has_ordered_sums
from orchestrator.runtime.devices.runtime import after_start
from orchestrator.workloads.script.fit.call import FitCall
from orchestrator.workloads.script.fit.record import FitRecord
from orchestrator.workloads.script.fit.stepper import ModelStepper
from orchestrator.workloads.script.fit.stream import Stream
from orchestrator.workloads.script.session import ScriptRun

_GUESSED_STEPS = 100  # in an epoch of unknown length
# A rehearsal would repeat what these do, or XLA would leave it out.
_SIDE_EFFECTS = ("PyFunc", "Print", "Summary", "Assert", "CheckNumerics")


def check_runtime(script: ScriptRun) -> None:
    """The script has started TensorFlow in its own way, which shows only at its first `fit`."""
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


def choose_plan(
    script: ScriptRun,
    model: keras.Model,
    call: FitCall,
    stepper: ModelStepper,
    state: TrainingState,
    stream: Stream,
    earlier: FitRecord | None,
) -> StepPlan:
    """XLA as before a resume, as `trainer.jit` or the script asks, or else if it wins a race."""
    script.device.note_variables(tf, model.weights)
    run, trainer = script.run, script.run.config.trainer
    threads = tf.config.threading.get_intra_op_parallelism_threads() or usable_cores()
    machine = replace(Numerics.of(run.device, StepPlan(), 0, run.team), threads=threads)
    xla = False if run.team else trainer.jit
    if xla == "auto" and earlier:
        xla = earlier.xla
    elif xla == "auto" and (stepper.has_run or model.jit_compile or not trainer.fast_paths):
        xla = stepper.plan.xla if stepper.has_run else model.jit_compile
    elif xla == "auto" and not _may_repay_xla(model, call, stepper, stream):
        xla = False
    plan = StepPlan(xla=xla is True)
    if xla and not (xla is True and (model.jit_compile or stepper.has_run)):
        choice = choice_file(run.store.home / "tuning", stepper.traced_step(), state, repr(machine))
        put_back = ValuesAside(state, run.store.home).put_back
        tuner = Tuner(stepper, put_back, _SameBatch(stream.peek()), run.cadence, most_micro_batches=1)
        plan = tuner.quickest_plan(plan, choice) if xla == "auto" else tuner.working_plan(plan)
    if plan.xla:
        stepper.step_for_xla()  # now, since a resume goes on to restore the Python values that it may read
    if earlier and earlier.xla != plan.xla:
        script.not_exact(f"jit was {earlier.xla} and is {plan.xla}")
    if not (stepper.has_run or run.team):
        if has_sums_that_vary(stepper.traced_step()):
            script.not_exact(UNORDERED_SUMS) if earlier else script.say_once(
                f"warning: {UNORDERED_SUMS}, so a resume would not be exact."
            )
        how = 'keras.mixed_precision.set_global_policy("mixed_bfloat16")'
        if not run.is_trial and (hint := bfloat16_hint(stepper.traced_step(), _steps(call, stream), how)):
            script.say_once(hint)
    if not script.has_recorded_numerics:
        numerics = replace(machine, jit=plan.xla)
        if run.recorded and (script.step or earlier):
            for cause in numerics.why_inexact(replace(run.recorded, jit=plan.xla)):
                script.not_exact(cause)
        numerics.store(run.recorder, run.recorded)
        script.has_recorded_numerics = True
    return plan


def _may_repay_xla(model: keras.Model, call: FitCall, stepper: ModelStepper, stream: Stream) -> bool:
    operations = {node.op for node in all_nodes(stepper.traced_step().graph.as_graph_def())}
    batch = stream.peek()
    weights = sum(math.prod(weight.shape) for weight in model.weights)
    layers = list(layers_of(model))
    # Keras keeps XLA from these for the sake of cuDNN, which a CPU does not use.
    recurrent = [] if tf.config.list_logical_devices("GPU") else [each for each in layers if _is_rnn(each)]
    rows = math.prod(batch[0].shape[: 2 if recurrent else 1])  # each position is a product of its own
    return (
        _steps(call, stream) * rough_step_seconds(weights, rows) >= XLA_REPAYS_AFTER_S
        and not skips_rows(stepper.traced_step())
        and all(layer.supports_jit or layer in recurrent for layer in layers)
        and not any(array.dtype.kind in "OSU" for array in batch)
        and not any(effect in operation for operation in operations for effect in _SIDE_EFFECTS)
    )


def _steps(call: FitCall, stream: Stream) -> int:
    return (call.epochs - call.initial_epoch) * (stream.steps_per_epoch or _GUESSED_STEPS)


def _is_rnn(layer: keras.Layer) -> bool:
    return type(layer) in (keras.layers.LSTM, keras.layers.GRU)


@dataclass(frozen=True)
class _SameBatch:
    """For rehearsals, which must take nothing from the script's data."""

    batch: list[np.ndarray]

    def take(self, step: int, most: int) -> Block:
        return Block(
            step, most, {str(place): np.stack([array] * most) for place, array in enumerate(self.batch)}
        )
