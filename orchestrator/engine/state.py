"""Every variable of a run, matched to a checkpoint's arrays by position within each named object."""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from orchestrator.compat.keras import layers_of
from orchestrator.compat.tensorflow import mirrored_variable_of
from orchestrator.engine.frozen import FrozenWeights, view_of
from orchestrator.engine.progress import Diverged, Progress
from orchestrator.engine.step_randomness import is_set_from_seed
from orchestrator.errors import UserError
from orchestrator.store.checkpoints.file import KINDS, Checkpoint, each_array
from orchestrator.store.checkpoints.folder import Checkpoints
from orchestrator.tasks.base import Task

Stored = list[tuple[str, np.ndarray]]
_SHOWN_MISMATCHES = 8
LARGE_BYTES = 128 << 20


class TrainingState:
    def __init__(
        self,
        models: Mapping[str, keras.Model],
        optimizers: Mapping[str, keras.Optimizer],
        step: Any = None,
        holder: object = None,
    ) -> None:
        """The variables of these, of the traced `step`, and among the attributes of `holder`."""
        # `variables` rather than `weights`: dropout's seed state is only in the former.
        self.variables: dict[str, list[Any]] = {
            **{f"model/{name}": list(model.variables) for name, model in models.items()},
            **{f"optimizer/{name}": list(optimizer.variables) for name, optimizer in optimizers.items()},
        }
        owned = {id(_plain(variable)) for variables in self.variables.values() for variable in variables}
        loose = {
            id(variable): variable for variable in (*_held_by(holder), *(_captured_by(step) if step else ()))
        }
        self.variables["other"] = [variable for key, variable in loose.items() if key not in owned]
        self._models, self.optimizers = list(models.values()), list(optimizers.values())
        self._frozen = FrozenWeights(self.variables)

    @classmethod
    def of_task(cls, task: Task, step: Any) -> Self:
        """`step` is the traced step: tracing may create variables, and shows which ones it uses."""
        return cls(task.models, task.optimizers, step, task)

    def all_variables(self) -> Iterator[Any]:
        return itertools.chain.from_iterable(self.variables.values())

    @functools.cached_property
    def is_large(self) -> bool:
        """Whether a copy should stay in memory no longer than it must. Frozen weights are never copied."""
        trained = [each for each in self.all_variables() if each.trainable]
        moments = [each for optimizer in self.optimizers for each in optimizer.variables]
        return sum(4 * math.prod(each.shape) for each in (*trained, *moments)) >= LARGE_BYTES

    def snapshot(self, progress: Progress, read: Callable[[Any], np.ndarray] | None = None) -> Checkpoint:
        """`read` gives a variable's values in place of its present ones."""
        frozen, read = self._frozen.read(), read or _read
        shared = frozen.arrays if frozen else {}
        arrays = {
            owner: [shared[owner, at] if (owner, at) in shared else read(each) for at, each in enumerate(own)]
            for owner, own in self.variables.items()
        }
        names = {owner: list(map(name_of, variables)) for owner, variables in self.variables.items()}
        return Checkpoint(progress.step, arrays, names, dataclasses.asdict(progress), frozen)

    def restore(
        self, checkpoint: Checkpoint, kinds: Collection[str] = KINDS, with_seeds: bool = True
    ) -> None:
        """All of these kinds, or nothing. Without seeds, a model may have gained or lost its dropout."""
        self.refuse_mismatches(checkpoint, kinds, with_seeds)
        for owner in self.variables:
            if owner.partition("/")[0] in kinds:
                variables, stored = self.counterparts(owner, checkpoint, with_seeds)
                for variable, (_, array) in zip(variables, stored, strict=True):
                    self.assign(variable, array)

    def restore_from(self, path: Path, kinds: Collection[str]) -> None:
        """From one of this run's own files, an array at a time. A misfit may leave some of them loaded."""
        waiting = {
            (owner, at): variable
            for owner, own in self.variables.items()
            if owner.partition("/")[0] in kinds
            for at, variable in enumerate(own)
        }
        misfit = UserError(f"{path} does not fit the model of its run. Put back the file that the run wrote.")
        for place, array in each_array(path, kinds):
            if place not in waiting or any(_mismatches([waiting[place]], [("", array)])):
                raise misfit
            self.assign(waiting.pop(place), array)
        if waiting:
            raise misfit

    def frozen_values(self) -> dict[int, np.ndarray]:
        """By the id of each variable whose memory a snapshot shares instead of copying it."""
        frozen = self._frozen.read()
        return {
            id(self.variables[owner][at]): array
            for (owner, at), array in (frozen.arrays if frozen else {}).items()
        }

    def assign(self, variable: Any, array: np.ndarray) -> None:
        if not self._frozen.is_as_read(variable, array):
            variable.assign(array)

    def refuse_mismatches(
        self, checkpoint: Checkpoint, kinds: Collection[str] = KINDS, with_seeds: bool = True
    ) -> None:
        if mismatches := self.mismatches(checkpoint, kinds, with_seeds):
            more = (
                [f"and {len(mismatches) - _SHOWN_MISMATCHES} more"]
                if len(mismatches) > _SHOWN_MISMATCHES
                else []
            )
            listed = "".join(f"\n  {line}" for line in mismatches[:_SHOWN_MISMATCHES] + more)
            raise UserError(
                f"The checkpoint of step {checkpoint.step} does not fit the model, so nothing was loaded:"
                f"{listed}\n"
                "Undo the change to the model, or start a run from the weights that fit with init_from=RUN."
            )

    def mismatches(
        self, checkpoint: Checkpoint, kinds: Collection[str], with_seeds: bool = True
    ) -> list[str]:
        found: list[str] = []
        for owner in dict.fromkeys([*self.variables, *checkpoint.arrays]):
            if owner.partition("/")[0] in kinds:
                found += _mismatches(*self.counterparts(owner, checkpoint, with_seeds))
        return found

    def counterparts(self, owner: str, checkpoint: Checkpoint, with_seeds: bool) -> tuple[list[Any], Stored]:
        """One object's variables here, and its named arrays in the checkpoint."""
        stored = zip(checkpoint.names.get(owner, []), checkpoint.arrays.get(owner, []), strict=True)
        own = self.variables.get(owner, [])
        return (
            [variable for variable in own if with_seeds or not _is_seed(name_of(variable))],
            [(name, array) for name, array in stored if with_seeds or not _is_seed(name)],
        )

    @contextlib.contextmanager
    def random_state_kept(self) -> Iterator[None]:
        """For evaluation, where a model that samples would move its seeds by however far it got."""
        seeds = (variable for variable in self.all_variables() if _is_seed(name_of(variable)))
        before = [(variable, _read(variable)) for variable in (*seeds, *self.variables["other"])]
        try:
            yield
        finally:
            for variable, array in before:
                variable.assign(array)

    def renew_constants(self) -> bool:
        """Keras's Normalization works on copies of its variables. Returns whether there is such a layer."""
        layers = layers_of(*self._models)
        normalisers = [layer for layer in layers if isinstance(layer, keras.layers.Normalization)]
        for layer in normalisers:
            layer.finalize_state()
        return bool(normalisers)

    def is_finite(self, checkpoint: Checkpoint) -> bool:
        """Trained weights must be finite. Other variables may hold infinities on purpose, but never NaN."""
        unchanged = checkpoint.frozen.arrays if checkpoint.frozen else {}
        return all(
            np.isfinite(array).all() if variable.trainable else not np.isnan(array).any()
            for owner, variables in self.variables.items()
            if owner.startswith("model/")
            for at, (variable, array) in enumerate(zip(variables, checkpoint.arrays[owner], strict=True))
            if array.dtype.kind == "f" and (owner, at) not in unchanged
        )

    def weights_sha256(self) -> str:
        digest = hashlib.sha256()
        for model in self._models:
            for weight in model.weights:
                is_plain = weight.dtype == "float32"  # a large table is hashed where it lies
                digest.update(view_of(weight).data if is_plain else _read(weight).tobytes())
        return digest.hexdigest()


@dataclasses.dataclass(frozen=True)
class Saver:
    """What the loop saves, and where."""

    state: TrainingState
    checkpoints: Checkpoints
    requires_finite: bool = True

    def snapshot(self, progress: Progress) -> Checkpoint:
        """Raises `Diverged` rather than let weights that are not finite replace a good checkpoint."""
        if self.state.is_large:
            self.checkpoints.wait()  # until the last copy is let go
        checkpoint = self.state.snapshot(progress)
        if self.requires_finite and not self.state.is_finite(checkpoint):
            raise Diverged(progress.step, "weights")
        return checkpoint

    def restore(self) -> Progress | None:
        """Put back the newest whole checkpoint, and return its progress. None if there is none."""
        if (checkpoint := self.checkpoints.newest()) is None:
            return None
        self.state.restore(checkpoint)
        self.checkpoints.adopt(checkpoint)
        return Progress(**checkpoint.progress)


def _mismatches(variables: list[Any], stored: Stored) -> Iterator[str]:
    for variable, (_, array) in zip(variables, stored, strict=False):
        dtype = tf.as_dtype(variable.dtype).name
        if (tuple(variable.shape), dtype) != (array.shape, array.dtype.name):
            now = f"{dtype} {tuple(variable.shape)}"
            yield f"{name_of(variable)} is {now}, and was {array.dtype} {array.shape}"
    yield from (f"{name_of(variable)} is new" for variable in variables[len(stored) :])
    yield from (f"{name} is gone" for name, _ in stored[len(variables) :])


def _is_seed(name: str) -> bool:
    return "seed_generator_state" in name


def name_of(variable: Any) -> str:
    return str(getattr(variable, "path", variable.name))


def _read(variable: Any) -> np.ndarray:
    return np.asarray(variable.numpy())


def _plain(variable: Any) -> Any:
    """The TensorFlow variable behind a Keras one, or the mirrored one that a replica's copy belongs to."""
    return mirrored_variable_of(variable.value if isinstance(variable, keras.Variable) else variable)


def _held_by(holder: object) -> Iterator[Any]:
    for value in tf.nest.flatten(list(getattr(holder, "__dict__", {}).values())):
        if isinstance(value, tf.Variable | keras.Variable):
            yield _plain(value)
        elif isinstance(value, tf.random.Generator | keras.random.SeedGenerator):
            yield _plain(value.state)


def _captured_by(step: Any) -> Iterator[Any]:
    """In the order of capture, which unlike that of `step.variables` is the same in every process."""
    by_handle = {
        id(copy.handle): _plain(copy)
        for variable in step.variables
        if not is_set_from_seed(variable)
        for copy in getattr(variable, "values", [variable])
    }
    return (by_handle[id(handle)] for handle in step.captured_inputs if id(handle) in by_handle)
