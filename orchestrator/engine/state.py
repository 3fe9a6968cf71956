"""Every variable of a run, matched to a checkpoint's arrays by position within each named object."""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol, Self

import keras
import numpy as np
import tensorflow as tf

from orchestrator.compat.keras import layers_of
from orchestrator.compat.tensorflow import mirrored_variable_of
from orchestrator.compat.tensorflow_cluster import written_handles
from orchestrator.engine.frozen import FrozenWeights, view_of
from orchestrator.engine.progress import Diverged, Progress
from orchestrator.engine.step_randomness import is_set_from_seed
from orchestrator.errors import UserError
from orchestrator.store.checkpoints.file import KINDS, Checkpoint, Frozen, Place, each_array
from orchestrator.store.checkpoints.folder import Checkpoints
from orchestrator.tasks.base import Task

Stored = list[tuple[str, np.ndarray]]
_SHOWN_MISMATCHES = 8
LARGE_BYTES = 128 << 20


class TrainingState:
    """The variables of some models and optimizers, of the traced `step`, and among those of `holder`."""

    def __init__(
        self,
        models: Mapping[str, keras.Model],
        optimizers: Mapping[str, keras.Optimizer],
        step: Any = None,
        holder: object = None,
    ) -> None:
        self._models = list(models.values())
        self.optimizers = list(optimizers.values())
        # `variables` rather than `weights`: dropout's seed state is only in the former.
        self.variables: dict[str, list[Any]] = {
            **{f"model/{name}": list(model.variables) for name, model in models.items()},
            **{f"optimizer/{name}": list(optimizer.variables) for name, optimizer in optimizers.items()},
        }
        owned = {id(_plain(variable)) for variable in self.all_variables()}
        loose = {id(variable): variable for variable in (*_held_by(holder), *_captured_by(step))}
        self.variables["other"] = [variable for key, variable in loose.items() if key not in owned]
        self._frozen = FrozenWeights(self.variables)

    @classmethod
    def of_task(cls, task: Task, step: Any) -> Self:
        """Return a task's state once `step` is traced, which may create variables and shows those it uses."""
        return cls(task.models, task.optimizers, step, task)

    def keep_copies_apart(self, step: Any) -> None:
        """Also keep each replica's own copy of what it changes by itself, such as totals and moving averages.

        The copies come last, so they are restored after the mirrored variable has set them all alike.
        """
        written = set(map(id, written_handles(step)))
        plain_optimizers = (each for each in self.optimizers if not each.gradient_accumulation_steps)
        in_sync = {id(variable) for optimizer in plain_optimizers for variable in optimizer.variables}
        for variable in list(self.all_variables()):
            copies = getattr(_plain(variable), "values", ())
            is_written = any(id(copy.handle) in written for copy in copies)
            if is_written and not variable.trainable and id(variable) not in in_sync:
                self.variables["other"] += copies

    def all_variables(self) -> Iterator[Any]:
        return itertools.chain.from_iterable(self.variables.values())

    @functools.cached_property
    def is_large(self) -> bool:
        """Whether a copy should stay in memory no longer than it must. Frozen weights are never copied."""
        trained = [each for each in self.all_variables() if each.trainable]
        moments = [each for optimizer in self.optimizers for each in optimizer.variables]
        return sum(4 * math.prod(each.shape) for each in (*trained, *moments)) >= LARGE_BYTES

    def snapshot(self, progress: Progress, read: Callable[[Any], np.ndarray] | None = None) -> Checkpoint:
        """Copy all values. `read` gives a variable's values in place of its present ones."""
        frozen = self._frozen.read()
        shared = _arrays_of(frozen)
        read = read or _read
        arrays = {
            owner: [shared[owner, at] if (owner, at) in shared else read(each) for at, each in enumerate(own)]
            for owner, own in self.variables.items()
        }
        names = {owner: list(map(name_of, variables)) for owner, variables in self.variables.items()}
        return Checkpoint(progress.step, arrays, names, dataclasses.asdict(progress), frozen)

    def restore(
        self, checkpoint: Checkpoint, kinds: Collection[str] = KINDS, with_seeds: bool = True
    ) -> None:
        """Load all of these kinds, or nothing. Without seeds, a model may have gained or lost its dropout."""
        self.refuse_mismatches(checkpoint, kinds, with_seeds)
        for owner in self.variables:
            if owner.partition("/")[0] in kinds:
                variables, stored = self.counterparts(owner, checkpoint, with_seeds)
                for variable, (_, array) in zip(variables, stored, strict=True):
                    self.assign(variable, array)

    def restore_from(self, path: Path, kinds: Collection[str]) -> None:
        """Load one of this run's own files, an array at a time. A misfit may leave some of them loaded."""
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
        """Return the memory that a snapshot shares instead of copying it, by the id of its variable."""
        shared = _arrays_of(self._frozen.read())
        return {id(self.variables[owner][at]): array for (owner, at), array in shared.items()}

    def assign(self, variable: Any, array: np.ndarray) -> None:
        if not self._frozen.is_as_read(variable, array):
            variable.assign(array)

    def refuse_mismatches(
        self, checkpoint: Checkpoint, kinds: Collection[str] = KINDS, with_seeds: bool = True
    ) -> None:
        mismatches = self.mismatches(checkpoint, kinds, with_seeds)
        if not mismatches:
            return
        if len(mismatches) > _SHOWN_MISMATCHES:
            mismatches[_SHOWN_MISMATCHES:] = [f"and {len(mismatches) - _SHOWN_MISMATCHES} more"]
        listed = "".join(f"\n  {line}" for line in mismatches)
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
        """Return one object's variables here, and its named arrays in the checkpoint."""
        stored = zip(checkpoint.names.get(owner, []), checkpoint.arrays.get(owner, []), strict=True)
        own = self.variables.get(owner, [])
        return (
            [variable for variable in own if with_seeds or not _is_seed(name_of(variable))],
            [(name, array) for name, array in stored if with_seeds or not _is_seed(name)],
        )

    @contextlib.contextmanager
    def random_state_kept(self) -> Iterator[None]:
        """Put the seeds back after an evaluation, which would move them by however far it got."""
        seeds = (variable for variable in self.all_variables() if _is_seed(name_of(variable)))
        before = [(variable, _read(variable)) for variable in (*seeds, *self.variables["other"])]
        try:
            yield
        finally:
            for variable, array in before:
                variable.assign(array)

    def renew_constants(self) -> bool:
        """Update the copies of its variables that Keras's Normalization uses. Return whether there is one."""
        layers = layers_of(*self._models)
        normalisers = [layer for layer in layers if isinstance(layer, keras.layers.Normalization)]
        for layer in normalisers:
            layer.finalize_state()
        return bool(normalisers)

    def is_finite(self, checkpoint: Checkpoint) -> bool:
        """Return whether the trained weights are finite, and no other variable of a model is NaN."""
        unchanged = _arrays_of(checkpoint.frozen)
        return all(
            _is_sound(variable, checkpoint.arrays[owner][at])
            for owner, variables in self.variables.items()
            if owner.startswith("model/")
            for at, variable in enumerate(variables)
            if (owner, at) not in unchanged
        )

    def weights_sha256(self) -> str:
        digest = hashlib.sha256()
        for model in self._models:
            for weight in model.weights:
                if weight.dtype == "float32":
                    digest.update(view_of(weight).data)  # a large table is hashed where it lies
                else:
                    digest.update(_read(weight).tobytes())
        return digest.hexdigest()


class Stateful(Protocol):
    """Something beside the variables that a checkpoint holds, under a name in its `callback_states`."""

    def state(self) -> Any:
        """Return JSON values and NumPy arrays, or None if there is nothing to keep."""

    def restore(self, state: Any) -> None:
        """Go back to what `state` once returned."""


@dataclasses.dataclass(frozen=True)
class Saver:
    """Saves and restores the variables, the progress and the named `parts`. It needs no loop."""

    state: TrainingState
    checkpoints: Checkpoints
    requires_finite: bool = True
    parts: dict[str, Stateful] = dataclasses.field(default_factory=dict)

    def add(self, name: str, part: Stateful, progress: Progress) -> None:
        """Keep a part that is made once `progress` has been restored, and give it its state from there."""
        if name not in self.parts:
            self.parts[name] = part
            self._restore_part(name, progress)
        elif self.parts[name] is not part:
            raise ValueError(f"Two parts of a checkpoint are named {name}.")

    def snapshot(self, progress: Progress) -> Checkpoint:
        """Copy all state. Raise `Diverged` rather than let weights that are not finite be saved."""
        for name, part in self.parts.items():
            if (state := part.state()) is not None:
                progress.callback_states[name] = state
        if self.state.is_large:
            self.checkpoints.wait()  # until the last copy is let go
        checkpoint = self.state.snapshot(progress)
        if self.requires_finite and not self.state.is_finite(checkpoint):
            raise Diverged(progress.step, "weights")
        return checkpoint

    def save(self, progress: Progress) -> None:
        """Take a snapshot, which a thread then writes."""
        self.checkpoints.save(self.snapshot(progress))

    def restore(self, replay: Callable[[Checkpoint], None] | None = None) -> Progress | None:
        """Put back the newest whole checkpoint, and return its progress, or None if there is none.

        Args:
            replay: Reads the data up to the checkpoint. It comes first, since reading may change variables.
        """
        checkpoint = self.checkpoints.newest()
        if checkpoint is None:
            return None
        if replay:
            self.state.refuse_mismatches(checkpoint)
            replay(checkpoint)
        self.state.restore(checkpoint)
        progress = Progress(**checkpoint.progress)
        for name in self.parts:
            self._restore_part(name, progress)
        self.checkpoints.adopt(checkpoint)
        return progress

    def _restore_part(self, name: str, progress: Progress) -> None:
        if name in progress.callback_states:
            self.parts[name].restore(progress.callback_states[name])


def _arrays_of(frozen: Frozen | None) -> Mapping[Place, np.ndarray]:
    return frozen.arrays if frozen else {}


def _is_sound(variable: Any, array: np.ndarray) -> bool:
    if array.dtype.kind != "f":
        return True
    if variable.trainable:
        return bool(np.isfinite(array).all())
    return not np.isnan(array).any()  # it may hold infinities on purpose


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
    """Return the TensorFlow variable behind a Keras one, or the mirrored one that a copy belongs to."""
    if isinstance(variable, keras.Variable):
        variable = variable.value
    return mirrored_variable_of(variable)


def _held_by(holder: object) -> Iterator[Any]:
    for value in tf.nest.flatten(list(getattr(holder, "__dict__", {}).values())):
        if isinstance(value, tf.Variable | keras.Variable):
            yield _plain(value)
        elif isinstance(value, tf.random.Generator | keras.random.SeedGenerator):
            yield _plain(value.state)


def _captured_by(step: Any) -> list[Any]:
    """List them in the order of capture, which unlike that of `step.variables` is the same in any process."""
    if step is None:
        return []
    by_handle = {
        id(copy.handle): _plain(copy)
        for variable in step.variables
        if not is_set_from_seed(variable)
        for copy in getattr(variable, "values", [variable])
    }
    return [by_handle[id(handle)] for handle in step.captured_inputs if id(handle) in by_handle]
