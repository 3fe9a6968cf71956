"""A weight that is trained as it is, and predicts with its moving average."""

from typing import Any

import keras
from keras import ops

# The average spans about the last quarter of the steps so far, and at most about this many.
_SHARE = 4
_MOST_STEPS = 1000


class AveragedWeight(keras.Layer):
    """While the learning rate is high, the average is both better and steadier than the weight.

    So an early checkpoint is a good one too, and few validation rows mislead less. Keras's `use_ema` would
    keep the average in the optimizer, where validation and prediction do not see it.

    The variable holds the weight divided by `gain`, so under Adam it learns `gain` times as fast as others.
    """

    def __init__(self, shape: tuple[int, ...], initializer: Any, name: str, gain: float = 1.0) -> None:
        super().__init__(name=name, dtype="float32")
        self.gain = gain
        untrained = {"trainable": False, "autocast": False, "aggregation": "only_first_replica"}
        self.value = self.add_weight(shape, initializer, autocast=False, name=name)
        self.average = self.add_weight(shape, "zeros", name=f"{name}_average", **untrained)
        self.count = self.add_weight((), "zeros", name=f"{name}_count", **untrained)
        self.value.assign(self.value / gain)
        self.average.assign(self.value)
        self.built = True

    def read(self, training: bool, dtype: str = "float32") -> Any:
        """Return the average, or in training the weight itself, which also moves the average."""
        if not training:
            return ops.cast(self.average * self.gain, dtype)
        rate = ops.maximum(_SHARE / (self.count + _SHARE), 1 / _MOST_STEPS)
        self.average.assign(self.average + rate * (self.value - self.average))
        self.count.assign(self.count + 1)
        return ops.cast(self.value * self.gain, dtype)
