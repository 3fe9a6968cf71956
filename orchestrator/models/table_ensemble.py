"""An ensemble of dense networks that share most of their weights, after TabM (Gorishniy et al. 2025)."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from orchestrator.errors import UserError
from orchestrator.models.averaged_weight import AveragedWeight
from orchestrator.models.mlp import Features
from orchestrator.models.saveable import SaveableModel
from orchestrator.models.table_features import TableFeatures

_TEXT_WIDTH = 16
_FIRST_SCALES_GAIN = 3.0  # these scales choose among the columns


class MemberDense(keras.Layer):
    """A dense layer with one kernel for all members. Each has its own biases, and scales for the inputs."""

    def __init__(self, units: int, members: int, is_first: bool = False, **options: Any) -> None:
        super().__init__(**options)
        self.units = units
        self.members = members
        self.is_first = is_first

    def build(self, values_shape: Any) -> None:
        size = values_shape[-1]
        uniform = keras.initializers.RandomUniform(-(size**-0.5), size**-0.5)
        self.kernel = AveragedWeight((size, self.units), uniform, name="kernel")
        shape = (self.members, size)
        if self.is_first:
            self.scales = AveragedWeight(shape, RandomSigns(), name="scales", gain=_FIRST_SCALES_GAIN)
        else:
            self.scales = AveragedWeight(shape, "ones", name="scales")
        self.biases = AveragedWeight((self.members, self.units), "zeros", name="biases")

    def call(self, values: Any, members: Any, training: bool = False) -> Any:
        """Apply each row's own member, which the one-hot `members` gives."""
        kernel, scales, biases = (
            weight.read(training, self.compute_dtype) for weight in (self.kernel, self.scales, self.biases)
        )
        return ops.matmul(values * ops.matmul(members, scales), kernel) + ops.matmul(members, biases)


class RandomSigns(keras.initializers.RandomUniform):
    """-1 or 1. As the first layer's scales, they make the members differ from the start."""

    def __call__(self, shape: Any, dtype: Any = None) -> Any:
        return ops.sign(super().__call__(shape, dtype))


class TableEnsemble(SaveableModel):
    """In training each row goes to one member, drawn at random. Otherwise the members' outputs are averaged.

    So under any task's loss each member learns from its own errors, on rows of its own, and a step costs
    about what one network's does.

    Args:
        outputs: How many numbers to give for each row.
        input_shapes: The shape of one row, or a dict of shapes with the table's columns as `features`.
        one_hot_spans: Where each category starts and stops among those columns. None if there are no columns.
        members: The size of the ensemble.
        hidden: The width of each hidden layer.
        dropout: The rate after each hidden layer.
        bins: Into how many parts the range of a number is cut.
        number_width: The size of a number's embedding.
        category_width: The size of the embedding of a category with more than 16 values.
        vocabulary_size: For text columns, whose tokens' embeddings are averaged.

    Raises:
        UserError: A size is under 1, or the data has neither numbers nor categories.
    """

    is_plain = True  # it scales no input, and ends in a linear layer

    def __init__(
        self,
        outputs: int,
        input_shapes: Any,
        one_hot_spans: Sequence[tuple[int, int]] | None,
        members: int = 4,
        hidden: Sequence[int] = (128, 128),
        dropout: float = 0.05,
        bins: int = 48,
        number_width: int = 4,
        category_width: int = 8,
        vocabulary_size: int = 0,
    ) -> None:
        super().__init__(name="table_ensemble", autocast=False)
        if one_hot_spans is None:
            raise UserError(
                "model=table_ensemble needs columns of numbers, dates or categories, and the data has none.\n"
                "Check data.inputs and data.kinds, or choose another model."
            )
        sizes = {
            "members": members,
            "bins": bins,
            "number_width": number_width,
            "category_width": category_width,
            "hidden": min(hidden, default=0),
        }
        for name, value in sizes.items():
            if value < 1:
                raise UserError(f"model.{name} is too small: each size must be 1 or more.")
        self.members = members
        self.width = outputs
        has_other_inputs = isinstance(input_shapes, dict)
        (size,) = input_shapes["features"] if has_other_inputs else input_shapes
        self.table = TableFeatures(size, one_hot_spans, bins, number_width, category_width)
        self.others = Features(vocabulary_size, _TEXT_WIDTH) if has_other_inputs else None
        self.hidden = [
            MemberDense(units, members, is_first=index == 0, name=f"hidden_{index}")
            for index, units in enumerate(hidden)
        ]
        self.dropouts = [keras.layers.Dropout(dropout) for _ in hidden]
        self.head = MemberDense(outputs, members, name="output", dtype="float32")
        self.seeds = keras.random.SeedGenerator()

    def build(self, _shapes: Any) -> None:
        """Each layer builds itself on its first call."""

    def adapt(self, inputs: Any) -> None:
        """Fit the scaling of numbers to training rows, given as the model is called with them."""
        if self.others is not None:
            inputs = inputs["features"]
        self.table.adapt(ops.convert_to_numpy(inputs))

    def call(self, inputs: Any, training: bool = False) -> Any:
        features = self._features(inputs, training)
        rows = ops.shape(features)[0]
        if training:
            drawn = keras.random.randint((rows,), 0, self.members, seed=self.seeds)
            return self._member_outputs(features, drawn, training)
        everyone = ops.tile(ops.arange(self.members), [rows])
        outputs = self._member_outputs(ops.repeat(features, self.members, axis=0), everyone, training)
        return ops.mean(ops.reshape(outputs, (-1, self.members, self.width)), axis=1)

    def _features(self, inputs: Any, training: bool) -> Any:
        if self.others is None:
            return self.table(inputs, training=training)
        others = self.others({name: values for name, values in inputs.items() if name != "features"})
        table = self.table(inputs["features"], training=training)
        return ops.concatenate([table, ops.cast(others, "float32")], axis=1)

    def _member_outputs(self, values: Any, member_of_row: Any, training: bool) -> Any:
        members = ops.one_hot(member_of_row, self.members, dtype="float32")
        for layer, dropout in zip(self.hidden, self.dropouts, strict=True):
            values = dropout(ops.relu(layer(values, members, training=training)), training=training)
        return self.head(values, members, training=training)
