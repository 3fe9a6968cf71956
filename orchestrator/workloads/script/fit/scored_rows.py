"""Record which rows a script's score is measured on, so that it is ranked only against its like."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from orchestrator.data.batches import Block
from orchestrator.engine.digests import digest_of
from orchestrator.store.tracking import tags
from orchestrator.store.tracking.recorder import Recorder
from orchestrator.workloads.script.fit.call import FitCall

_DIGESTED_BYTES = 8 << 20


def tag_scored_rows(recorder: Recorder, call: FitCall) -> None:
    """The targets stand for the rows, since scripts that prepare their inputs differently still compare.

    Only arrays count here. `StreamedTargets` sees other validation data as it is read.
    """
    training, validation = call.training_and_validation()
    _, labels, _ = validation or training
    targets = keras.tree.flatten(labels)
    fingerprint = None
    if targets and all(hasattr(target, "__array__") for target in targets):
        arrays = [np.asarray(target) for target in targets]
        fingerprint = f"{digest_of(arrays, _DIGESTED_BYTES):08x}"
    if fingerprint or not validation:
        recorder.set_tags({tags.VALIDATION_FINGERPRINT: fingerprint})


class StreamedTargets:
    """Tags the run with the targets of one pass of validation, whatever their order and their batches.

    Args:
        structure: The nest of one batch.
    """

    def __init__(self, recorder: Recorder, structure: Any) -> None:
        self._recorder = recorder
        inputs, targets, _ = keras.utils.unpack_x_y_sample_weight(structure)
        self._places = slice(_part_count(inputs), _part_count(inputs) + _part_count(targets))
        self._total = 0
        self._is_done = False

    def add(self, block: Block) -> None:
        for targets in [] if self._is_done else list(block.arrays.values())[self._places]:
            if targets.dtype.kind in "biuf":
                bits = targets.astype(np.float32).view(np.uint32)
                self._total += int(bits.sum(dtype=np.uint64))  # zeros, which pad, add nothing

    def end_pass(self) -> None:
        if not self._is_done:
            fingerprint = f"{digest_of(self._total):08x}" if self._total else None
            self._recorder.set_tags({tags.VALIDATION_FINGERPRINT: fingerprint})
        self._is_done = True


def _part_count(nest: Any) -> int:
    return sum(part is not None for part in tf.nest.flatten(nest, expand_composites=True))
