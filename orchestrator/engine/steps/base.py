"""The protocol between the stepper and a kind of step."""

import contextlib
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from orchestrator.data.batches import Block
from orchestrator.data.fields import Batch
from orchestrator.engine.compiled_loop import Sums, Tally
from orchestrator.engine.learning_rates import LearningRates
from orchestrator.engine.progress import Diverged, Progress
from orchestrator.engine.state import TrainingState
from orchestrator.errors import UserError
from orchestrator.tasks.gradients import Gradients
from orchestrator.tasks.model_graph import traced
from orchestrator.tasks.sums import Sum, Tensors

_MOST_STEPS = 1000
_MOST_BYTES = 8 << 20


@dataclass(frozen=True)
class StepParts:
    """A step in two halves, between which the gradients of a batch's shards are added up.

    Attributes:
        differentiate: Gives the sums and the gradients of their mean loss, from a batch, a seed and a number
            of micro-batches.
        optimizer: None if the step only updates metrics.
        trace: Makes a concrete function of a batch and a seed.
        fast_paths: Gives the context that both halves are traced in.
        logs: Reads the metrics of a step that keeps its own. Its sums then only weigh the shards.
    """

    differentiate: Callable[[Tensors, tf.Tensor, int], tuple[dict[str, Sum], Gradients]]
    optimizer: keras.Optimizer | None
    signature: Mapping[str, tf.TensorSpec]
    trace: Callable[..., Any] = traced
    fast_paths: Callable[[], contextlib.AbstractContextManager] = contextlib.nullcontext
    logs: Callable[[], Any] | None = None


class Step:
    """One update from one batch. A *signature* is a hashable value that stands for one trace of it.

    Attributes:
        tally: What the compiled loop gives the traced step, and keeps of it.
        most_steps: The most steps in one call of that loop.
        most_micro_batches: How finely a batch may be divided when the device's memory runs out.
        is_divided: Whether several devices or workers share each batch of a step that keeps its own metrics.
        asks_for_xla: Whether the user's code has asked for XLA, which is then used without a rehearsal.
        xla_obstacle: Why XLA cannot be used, if it cannot.
    """

    tally: type[Tally]
    most_steps: int
    most_micro_batches = 1
    is_divided = False
    asks_for_xla = False
    xla_obstacle: str | None = None

    def signature(self, block: Block | None, micro_batches: int) -> Any:
        """Return the signature that serves the block's batches, or a full batch if there is no block."""
        raise NotImplementedError

    def trace(self, signature: Any, for_xla: bool) -> Any:
        """Return a new concrete function. Tracing may create variables."""
        raise NotImplementedError

    def variables(self, traced_step: Any) -> TrainingState:
        """Return all that a checkpoint must hold of the step."""
        raise NotImplementedError

    def gradients(self) -> StepParts:
        """Return the step in the form that workers and shards need.

        Raises:
            UserError: It cannot be divided.
        """
        raise NotImplementedError

    def load(self, block: Block) -> Any:
        """Check the block, and return it as `call` takes it. This runs on the input thread."""
        raise NotImplementedError

    def call(self, loop: Callable, inputs: Any, block: Block, progress: Progress) -> Any:
        """Run the loop on what `load` gave, advance `progress`, and return the last step's logs, if any."""
        raise NotImplementedError

    def known_rows(self, block: Block) -> int | None:
        """Return the rows of the block's batches, if they are to get a loop for that very number."""
        return None

    def batch_specs(self, rows: int | None) -> Any:
        """Return the batches of such a loop, if they are not those of the traced step."""
        return None

    def seconds_for_xla(self, traced_step: Any) -> float:
        """Return the `rough_step_seconds` that XLA might shorten, or 0 if it is not to be tried unasked."""
        return 0

    def repays_xla(self, block: Block) -> bool:
        """Return whether batches of this shape come often enough to be compiled."""
        return True

    def suits_compiled_loop(self, traced_step: Any) -> bool:
        """Return whether XLA may compile the loop. If not, it compiles the step alone, as `fit` has it do."""
        return True


class SummedStep(Step):
    """A step that is given a seed and learning rates, and gives sums for the open logging window."""

    tally: type[Tally] = Sums

    def __init__(self, rates: LearningRates, most_steps: int, seed: int) -> None:
        self.most_steps = most_steps
        self._rates = rates
        self._seed = np.uint32(seed).astype(np.int32)
        self._sum_names: list[str] = []  # tracing sets them

    def call(self, loop: Callable, inputs: Any, block: Block, progress: Progress) -> Any:
        counters = np.array([self._seed, block.step, block.count], np.int32)
        rates = np.zeros((self.most_steps, len(self._rates.variables)), np.float32)
        rates[: block.count] = self._rates.at(progress, block.step, block.count)
        before = np.array([progress.sums.get(name, (0, 0)) for name in self._sum_names], np.float32)
        done, after = self._launch(loop, inputs, counters, rates, before)
        progress.step += int(done.numpy())
        progress.sums = dict(zip(self._sum_names, after.numpy().tolist(), strict=True))
        if not math.isfinite(progress.sums["loss"][0]):
            raise Diverged(progress.step, "loss")

    def _launch(self, loop: Callable, inputs: Any, *arguments: np.ndarray) -> Any:
        return loop(inputs, *map(tf.convert_to_tensor, arguments))


def stacked_sums(sums: Mapping[str, Sum], names: list[str]) -> tf.Tensor:
    """Return the sums as the rows that the loop adds up, and put the rows' names into `names`."""
    names[:] = ["loss", *sorted(sums.keys() - {"loss"})]
    return tf.stack([tf.stack(sums[name]) for name in names])


def block_capacity(batch: Batch, *intervals: int) -> int:
    """Return the most steps in a call, for batches like this one and a return to Python at each interval."""
    batch_bytes = sum(values.nbytes for values in batch.values())
    return max(1, min(_MOST_STEPS, _MOST_BYTES // max(1, batch_bytes), *intervals))


def rough_step_seconds(weights: int, batch_size: int) -> float:
    """Estimate a step on a small CPU: a fixed cost, the optimizer's passes over memory, and the products.

    It is a count rather than a timing, so that what is decided from it is the same on every try.
    """
    return 150e-6 + weights * 1e-9 + weights * batch_size * 1e-10


def tensor_type(array: np.ndarray) -> tf.DType:
    if array.dtype.kind in "OSU":
        return tf.string
    return tf.as_dtype(array.dtype)


def require_signature(arrays: Batch, signature: Mapping[str, tf.TensorSpec], step: int) -> None:
    """Raise `UserError` unless the stacked batches from `step` on suit the traced step."""
    for name, spec in signature.items():
        found = arrays.get(name)
        if found is None or not spec.is_compatible_with(tf.TensorSpec(found.shape[1:], tensor_type(found))):
            raise UserError(
                f"At step {step}, {name} is no longer {spec.dtype.name} {spec.shape}.\n"
                "data.batch_transform must give the same keys, types and row shapes at every step."
            )
