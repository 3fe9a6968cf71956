"""Record which rows a script's score is measured on, so that it is ranked only against its like."""

import keras
import numpy as np

from orchestrator.scripts.digests import digest_of
from orchestrator.scripts.fit_call import FitCall
from orchestrator.tracking import tags
from orchestrator.tracking.recorder import Recorder

_DIGESTED_BYTES = 8 << 20


def tag_scored_rows(recorder: Recorder, call: FitCall) -> None:
    """The targets stand for the rows, since scripts that prepare their inputs differently still compare.

    Only arrays count. Reading a data set or a generator here could change what the script gets from it.
    """
    training, validation = call.training_and_validation()
    _, labels, _ = validation or training
    targets = keras.tree.flatten(labels)
    fingerprint = None
    if targets and all(hasattr(target, "__array__") for target in targets):
        arrays = [np.asarray(target) for target in targets]
        fingerprint = f"{digest_of(arrays, _DIGESTED_BYTES):08x}"
    recorder.set_tags({tags.VALIDATION_FINGERPRINT: fingerprint})
