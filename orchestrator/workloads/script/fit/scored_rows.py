"""Record which rows a script's score is measured on, so that it is ranked only against its like."""

from typing import Any

import keras
import numpy as np

from orchestrator.data.batches import Block
from orchestrator.engine.compiled_loop import tensors_in
from orchestrator.engine.digests import digest_of
from orchestrator.store.tracking import tags
from orchestrator.store.tracking.recorder import Recorder
from orchestrator.workloads.script.fit.call import FitCall

_DIGESTED_BYTES = 8 << 20


def tag_scored_rows(recorder: Recorder, call: FitCall) -> None:
    """Tag the run with its targets, so that scripts which prepare their inputs differently still compare.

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
    """Adds up the targets of one pass of validation, whatever their order and their batches.

    Args:
        structure: The nest of one batch.
    """

    def __init__(self, structure: Any) -> None:
        inputs, targets, _ = keras.utils.unpack_x_y_sample_weight(structure)
        first = len(tensors_in(inputs))
        self._places = slice(first, first + len(tensors_in(targets)))
        self._total = 0

    def add(self, block: Block) -> None:
        for targets in list(block.arrays.values())[self._places]:
            if targets.dtype.kind in "biuf":
                bits = targets.astype(np.float32).view(np.uint32)
                self._total += int(bits.sum(dtype=np.uint64))  # zeros, which pad, add nothing

    def tag(self, recorder: Recorder) -> None:
        fingerprint = None
        if self._total:
            fingerprint = f"{digest_of(self._total):08x}"
        recorder.set_tags({tags.VALIDATION_FINGERPRINT: fingerprint})
