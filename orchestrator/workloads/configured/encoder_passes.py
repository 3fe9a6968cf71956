"""What an encoder does before the first step: it mines hard negatives, or if frozen encodes each row once."""

import functools
import hashlib
import inspect
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from orchestrator.data.cache.arrays import map_array, offsets_of
from orchestrator.data.cache.cache import explaining_failures, require_room
from orchestrator.data.dataset import Dataset
from orchestrator.data.encoded_rows import EncodedRows
from orchestrator.data.fields import Batch, Rows, input_fields
from orchestrator.data.hard_negatives import WithHardNegatives, mine
from orchestrator.data.progress import ProgressBar
from orchestrator.data.read.sources.fingerprint import digest_of
from orchestrator.engine.evaluation import as_tensors, batch_signature
from orchestrator.engine.stepper import StepPlan
from orchestrator.errors import UserError
from orchestrator.files import whole_file
from orchestrator.inference.model_files import HARD_NEGATIVES
from orchestrator.models.pretrained.model import Pretrained
from orchestrator.runs.numerics import Numerics
from orchestrator.runs.open_run import OpenRun
from orchestrator.tasks.arrays import ArrayRegression
from orchestrator.tasks.base import Task
from orchestrator.tasks.classification import Classification
from orchestrator.tasks.labels import MultiLabel
from orchestrator.tasks.model_graph import traced
from orchestrator.tasks.pairs import Pairs
from orchestrator.tasks.regression import Regression
from orchestrator.tasks.retrieval import Retrieval
from orchestrator.tasks.several import SeveralOutputs
from orchestrator.tasks.similarity import Similarity
from orchestrator.tasks.tags import Tagging
from orchestrator.tasks.towers import TwoTowers
from orchestrator.terminal import note

# These give their inputs to the model and to nothing else, so vectors can stand in for them.
_TAKE_VECTORS = (
    *(Classification, Regression, MultiLabel, ArrayRegression, SeveralOutputs, Tagging),
    *(Pairs, Similarity, Retrieval),
)
_METHODS_WITHOUT_INPUTS = ("__init__", "scores", "calibrate", "after_evaluation")


def encoder_passes(
    run: OpenRun, task: Task, dataset: Dataset, splits: Mapping[str, Rows]
) -> "EncoderPasses | None":
    """Return the passes that the run needs, if any."""
    data = run.config.data
    if data.hard_negatives and not isinstance(task, Retrieval):
        raise UserError(
            "data.hard_negatives is for pairs that have no labels.\n"
            "Use +experiment=pairs model=pretrained without data.target, or task=retrieval."
        )
    frozen = _frozen_encoders(task)
    if frozen and isinstance(task, Retrieval):
        raise UserError("Retrieval trains only the encoder, and trainer.freeze names all of it.")
    # Rows that are read as needed have no store, and may differ from one reading to the next.
    if data.hard_negatives or (frozen and not data.batch_transform and dataset.folder.is_dir()):
        return EncoderPasses(run, task, dataset, splits, frozen)
    return None


class EncoderPasses:
    """Mines negatives, or else runs the `frozen` encoders. `blank_splits` have the shapes of `splits`."""

    def __init__(
        self,
        run: OpenRun,
        task: Task,
        dataset: Dataset,
        splits: Mapping[str, Rows],
        frozen: Mapping[str, Pretrained],
    ) -> None:
        self._run = run
        self._task = task
        self._dataset = dataset
        self._raw = dict(splits)
        self._frozen = frozen
        self._negatives = run.config.data.hard_negatives

    @property
    def encodes_rows(self) -> bool:
        """Whether the rows that are scored differ from those that a loaded run is given."""
        return bool(self._frozen)

    def blank_splits(self) -> dict[str, Rows]:
        def zeros(rows: Rows, name: str, _split: str) -> np.ndarray:
            return np.broadcast_to(np.float32(0), (len(rows), self._frozen[name].encoder.width))

        return self._splits(zeros, lambda: np.broadcast_to(0, (len(self._raw["train"]), self._negatives)))

    def splits(self) -> dict[str, Rows]:
        return self._splits(self._vectors, self._mined)

    def _splits(
        self, vectors: Callable[[Rows, str, str], np.ndarray], mined: Callable[[], np.ndarray]
    ) -> dict[str, Rows]:
        if self._negatives:
            second = list(input_fields(self._task.fields))[1]
            return self._raw | {"train": WithHardNegatives(self._raw["train"], second, mined())}
        return {
            split: EncodedRows(
                rows, {name: vectors(rows, name, split) for name in self._frozen}, self._token_offsets(rows)
            )
            for split, rows in self._raw.items()
        }

    def _mined(self) -> np.ndarray:
        """Return the negatives, which the run keeps, as it will not have the encoder that it started with."""
        task = self._task
        train = self._raw["train"]
        file = self._run.recorder.files / HARD_NEGATIVES
        assert isinstance(task, Retrieval)
        if not file.exists():
            encoders = [
                self._batched(functools.partial(task.embed_side, side=side, training=False))
                for side in (0, 1)
            ]

            def embed(side: int, rows: np.ndarray) -> np.ndarray:
                size = self._run.config.trainer.batch_size
                parts = (train.take(rows[at : at + size]) for at in range(0, len(rows), size))
                return np.concatenate(list(map(encoders[side], parts)))

            table = mine(self._raw, task.sides, embed, self._negatives)
            with whole_file(file) as unfinished, unfinished.open("wb") as stream:
                np.save(stream, table)
        table = np.load(file)
        if table.shape != (len(train), self._negatives):
            raise UserError(f"{file} is not that of this run's data.\nStart anew with resume=never.")
        return table

    def _vectors(self, rows: Rows, name: str, split: str) -> np.ndarray:
        """Return the encoded rows. They are kept in the data's store, for later runs with these weights."""
        offsets = self._token_offsets(rows)
        file = self._dataset.folder / f"encoded-{digest_of([self._circumstances, name, split])[:24]}"
        count = len(rows) if offsets is None else int(offsets[-1])
        width = self._frozen[name].encoder.width
        size = 4 * count * width
        if not (file.exists() and file.stat().st_size == size):
            note(f"The encoder is frozen, so the {len(rows):,} {split} rows are encoded once.")
            require_room(file.parent, size, "The frozen encoder's output")
            with explaining_failures(file.parent), whole_file(file) as unfinished:
                self._write_vectors(unfinished, rows, name, offsets)
        return map_array(file, "float32", (width,))

    def _write_vectors(self, path: Path, rows: Rows, name: str, offsets: np.ndarray | None) -> None:
        def encoded(batch: Any) -> tf.Tensor:
            if isinstance(self._task, TwoTowers):
                return self._frozen[name].encode(batch[name])
            return self._frozen[name].encode(self._task.inputs(batch))

        encode = self._batched(encoded)
        size = self._run.config.trainer.batch_size
        with path.open("wb") as file, ProgressBar("Encoding", len(rows)) as progress:
            for start in range(0, len(rows), size):
                batch = rows.take(np.arange(start, min(start + size, len(rows))))
                vectors = encode(batch)
                progress.advance(len(vectors))
                if offsets is not None:
                    vectors = vectors[batch[name] != 0]
                file.write(vectors.tobytes())
            file.flush()
            os.fsync(file.fileno())

    def _batched(self, function: Callable[[Any], tf.Tensor]) -> Callable[[Batch], np.ndarray]:
        signature = batch_signature(self._raw["train"].take(np.arange(1)), self._task.fields)
        compiled = traced(lambda batch: function(batch), signature)

        def call(batch: Batch) -> np.ndarray:
            self._run.cadence.stop.raise_if_requested()
            return compiled(as_tensors(batch)).numpy()

        return call

    def _token_offsets(self, rows: Rows) -> np.ndarray | None:
        name, model = next(iter(self._frozen.items()))
        if model.pooling:
            return None
        return offsets_of(rows.lengths(name, np.arange(len(rows))))

    @functools.cached_property
    def _circumstances(self) -> list[Any]:
        """All that decides the bits of the vectors, besides the store."""
        config = self._run.config
        digest = hashlib.sha256()
        for model in self._frozen.values():
            for weight in model.encoder.weights:
                digest.update(np.ascontiguousarray(tf.convert_to_tensor(weight)).data)
        trainer = config.trainer
        machine = Numerics.of(self._run.device, StepPlan(), log_every=0)
        poolings = [model.pooling for model in self._frozen.values()]
        computing = [trainer.batch_size, trainer.precision, trainer.fast_paths, tf.__version__]
        return [digest.hexdigest(), poolings, config.data.negatives, computing, repr(machine)]


def _frozen_encoders(task: Task) -> dict[str, Pretrained]:
    """Return the encoders by the field that their output replaces, if all are frozen and the task allows."""
    if not _takes_vectors(type(task)):
        return {}
    models = {next(iter(input_fields(task.fields)), ""): task.model}
    if isinstance(task, TwoTowers):
        models = dict(task.towers())
    if all(isinstance(model, Pretrained) and model.is_frozen for model in models.values()):
        return models
    return {}


def _takes_vectors(task_type: type) -> bool:
    """Return whether the task is one of those, or a subclass with no method that may need the raw inputs."""
    for each in task_type.__mro__:
        if each in _TAKE_VECTORS:
            return True
        methods = (name for name, value in vars(each).items() if inspect.isfunction(value))
        if any(name not in _METHODS_WITHOUT_INPUTS for name in methods):
            return False
    return False
