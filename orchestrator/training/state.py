"""Every variable of a run, matched to a checkpoint's arrays by position within each named object."""

import hashlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.distribute.distribute_utils import value_container

from orchestrator.errors import UserError
from orchestrator.tasks.base import Task
from orchestrator.training.checkpoint_file import Checkpoint
from orchestrator.training.progress import Progress

Arrays = Mapping[str, list[np.ndarray]]
_SHOWN_MISFITS = 8


class TrainingState:
    def __init__(self, task: Task, step: Any) -> None:
        """`step` is the traced step: tracing may create variables, and shows which ones it uses."""
        # `variables` rather than `weights`: dropout's seed state is only in the former.
        self.variables: dict[str, list[Any]] = {
            **{f"model/{name}": list(model.variables) for name, model in task.models.items()},
            **{f"optimizer/{name}": list(optimizer.variables) for name, optimizer in task.optimizers.items()},
        }
        owned = {id(_plain(variable)) for variables in self.variables.values() for variable in variables}
        loose = {id(variable): variable for variable in (*_held_by(task), *_captured_by(step))}
        self.variables["other"] = [variable for key, variable in loose.items() if key not in owned]
        self._models = list(task.models.values())

    def snapshot(self, progress: Progress) -> Checkpoint:
        arrays = {
            owner: [_read(variable) for variable in variables] for owner, variables in self.variables.items()
        }
        names = {
            owner: [name_of(variable) for variable in variables]
            for owner, variables in self.variables.items()
        }
        return Checkpoint(progress.step, arrays, names, progress.as_dict())

    def restore(
        self, checkpoint: Checkpoint, kinds: Collection[str] = ("model", "optimizer", "other")
    ) -> None:
        """All of these kinds, or nothing."""
        owners = [
            owner
            for owner in dict.fromkeys([*self.variables, *checkpoint.arrays])
            if owner.partition("/")[0] in kinds
        ]
        misfits = [misfit for owner in owners for misfit in self._misfits(owner, checkpoint)]
        if misfits:
            more = [f"and {len(misfits) - _SHOWN_MISFITS} more"] if len(misfits) > _SHOWN_MISFITS else []
            listed = "".join(f"\n  {line}" for line in misfits[:_SHOWN_MISFITS] + more)
            raise UserError(
                f"The checkpoint of step {checkpoint.step} does not fit the model, so nothing was "
                f"loaded:{listed}\n"
                "Undo the change to the model, or start a run from the weights that fit with init_from=RUN."
            )
        for owner in owners:
            for variable, array in zip(self.variables[owner], checkpoint.arrays[owner], strict=True):
                variable.assign(array)

    def is_finite(self, checkpoint: Checkpoint) -> bool:
        """Trained weights must be finite. Other variables may hold infinities on purpose, but never NaN."""
        return all(
            np.isfinite(array).all() if variable.trainable else not np.isnan(array).any()
            for owner, variables in self.variables.items()
            if owner.startswith("model/")
            for variable, array in zip(variables, checkpoint.arrays[owner], strict=True)
            if array.dtype.kind == "f"
        )

    def weights_sha256(self) -> str:
        digest = hashlib.sha256()
        for model in self._models:
            for weight in model.weights:
                digest.update(np.ascontiguousarray(_read(weight)).tobytes())
        return digest.hexdigest()

    def _misfits(self, owner: str, checkpoint: Checkpoint) -> Iterator[str]:
        if owner not in self.variables or owner not in checkpoint.arrays:
            yield f"{owner} is only in the {'run now' if owner in self.variables else 'checkpoint'}"
            return
        variables, arrays = self.variables[owner], checkpoint.arrays[owner]
        for variable, array in zip(variables, arrays, strict=False):
            dtype = tf.as_dtype(variable.dtype).name
            if (tuple(variable.shape), dtype) != (array.shape, array.dtype.name):
                yield (
                    f"{name_of(variable)} is {dtype} {tuple(variable.shape)}, and was {array.dtype} "
                    f"{array.shape}"
                )
        yield from (f"{name_of(variable)} is new" for variable in variables[len(arrays) :])
        yield from (f"{name} is gone" for name in checkpoint.names[owner][len(variables) :])


def name_of(variable: Any) -> str:
    return str(getattr(variable, "path", variable.name))


def _read(variable: Any) -> np.ndarray:
    return np.asarray(variable.numpy())


def _plain(variable: Any) -> Any:
    """The TensorFlow variable behind a Keras one, or the mirrored one that a replica's copy belongs to."""
    return value_container(variable.value if isinstance(variable, keras.Variable) else variable)


def _held_by(task: Task) -> Iterator[Any]:
    for value in tf.nest.flatten(list(vars(task).values())):
        if isinstance(value, tf.Variable | keras.Variable):
            yield _plain(value)
        elif isinstance(value, tf.random.Generator | keras.random.SeedGenerator):
            yield _plain(value.state)


def _captured_by(step: Any) -> Iterator[Any]:
    """In the order of capture, which unlike that of `step.variables` is the same in every process."""
    by_handle = {
        id(copy.handle): _plain(copy)
        for variable in step.variables
        for copy in getattr(variable, "values", [variable])
    }
    return (by_handle[id(handle)] for handle in step.captured_inputs if id(handle) in by_handle)
