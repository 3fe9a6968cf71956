"""What an encoder does to the data before the first step: it mines hard negatives, or if it is frozen it
encodes every row once."""

import functools
import hashlib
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
from orchestrator.tasks.base import Task
from orchestrator.tasks.model_graph import traced
from orchestrator.tasks.retrieval import Retrieval
from orchestrator.tasks.towers import TwoTowers
from orchestrator.terminal import note


class EncoderPasses:
    """The passes need the weights that the run starts from, and the step is traced before those are in
    place. So `blank_splits` have the shapes of what `splits` will give."""

    def __init__(self, run: OpenRun, task: Task, dataset: Dataset, splits: Mapping[str, Rows]) -> None:
        self._run, self._task, self._dataset, self._raw = run, task, dataset, dict(splits)
        self._negatives = run.config.data.hard_negatives
        if self._negatives and not isinstance(task, Retrieval):
            raise UserError(
                "data.hard_negatives is for pairs that have no labels.\n"
                "Use +experiment=pairs model=pretrained without data.target, or task=retrieval."
            )
        self._frozen = _frozen_encoders(task)
        if self._frozen and isinstance(task, Retrieval):
            raise UserError("Retrieval trains only the encoder, and trainer.freeze names all of it.")
        # Rows that are read as needed have no store, and may differ from one reading to the next.
        if run.config.data.batch_transform or not dataset.folder.is_dir():
            self._frozen = {}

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
        if not self._frozen:
            return self._raw
        return {
            split: EncodedRows(
                rows, {name: vectors(rows, name, split) for name in self._frozen}, self._token_offsets(rows)
            )
            for split, rows in self._raw.items()
        }

    def _mined(self) -> np.ndarray:
        """Kept with the run, as a resumed run no longer has the encoder that it started with."""
        task, train, file = self._task, self._raw["train"], self._run.recorder.files / HARD_NEGATIVES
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
        """Kept in the data's store, where later runs with these weights find them."""
        model, offsets = self._frozen[name], self._token_offsets(rows)
        file = self._dataset.folder / f"encoded-{digest_of([self._circumstances, name, split])[:24]}"
        shape = (len(rows) if offsets is None else int(offsets[-1]), model.encoder.width)
        if not (file.exists() and file.stat().st_size == 4 * shape[0] * shape[1]):
            note(f"The encoder is frozen, so the {len(rows):,} {split} rows are encoded once.")
            require_room(file.parent, 4 * shape[0] * shape[1], "The frozen encoder's output")
            with explaining_failures(file.parent), whole_file(file) as unfinished:
                self._write_vectors(unfinished, rows, name, offsets)
        return map_array(file, "float32", shape[1:])

    def _write_vectors(self, path: Path, rows: Rows, name: str, offsets: np.ndarray | None) -> None:
        task, model, size = self._task, self._frozen[name], self._run.config.trainer.batch_size
        is_tower = isinstance(task, TwoTowers)
        encode = self._batched(lambda batch: model.encode(batch[name] if is_tower else task.inputs(batch)))
        with path.open("wb") as file, ProgressBar("Encoding", len(rows)) as progress:
            for start in range(0, len(rows), size):
                batch = rows.take(np.arange(start, min(start + size, len(rows))))
                vectors = encode(batch)
                file.write((vectors if offsets is None else vectors[batch[name] != 0]).tobytes())
                progress.advance(len(vectors))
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
        return None if model.pooling else offsets_of(rows.lengths(name, np.arange(len(rows))))

    @functools.cached_property
    def _circumstances(self) -> list[Any]:
        """All that decides the bits of the vectors, besides the store."""
        digest, config = hashlib.sha256(), self._run.config
        for model in self._frozen.values():
            for weight in model.encoder.weights:
                digest.update(np.ascontiguousarray(tf.convert_to_tensor(weight)).data)
        trainer, machine = config.trainer, Numerics.of(self._run.device, StepPlan(), log_every=0)
        poolings = [model.pooling for model in self._frozen.values()]
        computing = [trainer.batch_size, trainer.precision, trainer.fast_paths, tf.__version__]
        return [digest.hexdigest(), poolings, config.data.negatives, computing, repr(machine)]


def _frozen_encoders(task: Task) -> dict[str, Pretrained]:
    """By the field that their output replaces. A task of the user's may need the raw inputs."""
    if not type(task).__module__.startswith("orchestrator.tasks."):
        return {}
    first = next(iter(input_fields(task.fields)), "")
    models = dict(task.towers()) if isinstance(task, TwoTowers) else {first: task.model}
    frozen = {
        name: model for name, model in models.items() if isinstance(model, Pretrained) and model.is_frozen
    }
    return frozen if len(frozen) == len(models) else {}
