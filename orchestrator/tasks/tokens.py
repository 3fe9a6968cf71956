"""What the tasks on text share."""

from collections.abc import Mapping

import tensorflow as tf

from orchestrator.data.fields import PAD, TARGET, Field
from orchestrator.errors import UserError


def text_fields(fields: Mapping[str, Field], count: int, task: str) -> list[str]:
    """The names of the inputs, which must be this many texts."""
    inputs = {name: field.kind for name, field in fields.items() if name != TARGET}
    if list(inputs.values()) != ["tokens"] * count:
        wanted, example = ("one text column", "[question]") if count == 1 else ("two text columns", "[a,b]")
        raise UserError(
            f"{task} takes {wanted}, and the data gives {', '.join(inputs)}.\n"
            f"Set data.inputs, as in data.inputs={example}."
        )
    return list(inputs)


def trimmed(tokens: tf.Tensor) -> tf.Tensor:
    """Cut to the longest row: a batch arrives padded to the bucket of all those in its call."""
    used = tf.reduce_any(tokens != PAD, axis=0)
    return tokens[:, : tf.maximum(tf.reduce_sum(tf.cast(used, tf.int32)), 1)]
