"""What to do about each kind of slowdown."""

import re
from collections.abc import Sequence
from typing import NamedTuple


class SlowPattern(NamedTuple):
    """A well-known way to lose time, recognised in the source of a line that was measured to be slow."""

    pattern: str
    advice: str
    # The call is a loop in itself.
    loops: bool = False
    # The time goes to a disk or a network, not to Python.
    waits: bool = False


PATTERNS = (
    SlowPattern(
        r"\.iterrows\(|\.itertuples\(|\.i?loc\[\w+[\],]",
        "Work on whole columns (frame[columns].to_numpy(), .str methods) in place of iterrows and its kin.",
    ),
    SlowPattern(
        r"\.(apply|applymap)\(", "apply calls Python for each row. Work on whole columns.", loops=True
    ),
    SlowPattern(
        r"(?i)one_?hot|to_categorical|np\.eye\(|\] *= *1(\.0?)?\s*$|\b1(\.0?)? if .* else 0",
        "Pass integer targets and use a sparse loss, or use tf.one_hot.",
    ),
    SlowPattern(
        r"\b(np|numpy|pd|tf)\.(append|concat|concatenate|[vh]stack)\(",
        "If this grows an array, each call copies all of it. Collect the pieces and join them once.",
    ),
    SlowPattern(
        r"\bsleep\(|\bopen\(|\.(im)?read\w*\(|\.load\w*\(|\burlopen\(|\brequests\.",
        "Read the data once and keep it in memory or in a cache, or read it ahead of the step in parallel.",
        waits=True,
    ),
    SlowPattern(r"\bprint\(|\.log_metrics?\(|\bsummary\.", "Log every hundred steps or so, not at each one."),
    SlowPattern(r"\bgc\.collect\(|\bclear_session\(", "Call this rarely: it visits every Python object."),
)

PYTHON = "Work on whole arrays with NumPy or TensorFlow operations, or do this once before training."
ONE_CALL = "It runs once. If its result is the same each time, save the result and load that."
EAGER = "Wrap the code that runs the model in @tf.function, and leave run_eagerly and its kin off."
PY_FUNCTION = (
    "It runs Python at each step, one call at a time, and rules out XLA. Write it with TensorFlow operations."
)
RETRACING = (
    "Make the tf.function once, pass it tensors and not Python numbers, "
    "and give varying shapes an input_signature."
)
IDLE_GPU = "Run `python -m orchestrator doctor` to see whether TensorFlow can use it."

# These have a setting in a run, and need a change of code in a script.
FOR_RUNS = {
    "input": "Move work that never varies to data.transform, and keep data.cache_dir on a local disk.",
    "evaluation": "Evaluate less often (trainer.eval_every) or on fewer rows (data.validation_fraction).",
    "saving": "Save less often (checkpoint.every_steps, checkpoint.every_seconds).",
    "retracing": "Each new batch shape is compiled anew. Have data.batch_transform return only a few shapes.",
}
FOR_SCRIPTS = {
    "input": "Batch before map, give map num_parallel_calls, cache() what repeats, and end with prefetch().",
    "evaluation": "Evaluate less often or in larger batches. In a loop, call model(x) and not predict.",
    "saving": "Save less often: every few minutes is enough.",
    "retracing": RETRACING,
}


def recognise(texts: Sequence[str]) -> SlowPattern | None:
    """The slow pattern in the earliest of `texts` that shows one."""
    matches = (slow for text in texts for slow in PATTERNS if re.search(slow.pattern, text, re.MULTILINE))
    return next(matches, None)
