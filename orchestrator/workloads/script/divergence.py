"""Whether a script has ended with a model or a score that is not finite."""

import math

import numpy as np

from orchestrator.workloads.script.session import ScriptRun

# A model may be left with weights that are finite and still overflow. No model that has learned has such.
_LARGEST_WEIGHT = 1e10


def diverged_at(script: ScriptRun) -> int | None:
    """Return the step by which the script diverged, or None if it did not, or went back to sound weights."""
    if script.trained is None:
        ranked = script.run.config.search.metric
        score = script.run.recorder.metrics.get(ranked or "", 0.0)
        if math.isfinite(score):
            return None
        return script.step
    import keras

    limit = _LARGEST_WEIGHT if script.lost_at else math.inf
    for weight in script.trained.model.trainable_weights:
        values = keras.ops.convert_to_numpy(weight)
        has_floats = values.size and values.dtype.kind == "f"
        if has_floats and not np.abs([values.min(), values.max()]).max() < limit:
            return script.lost_at or script.step
    return None
