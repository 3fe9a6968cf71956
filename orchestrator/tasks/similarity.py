"""Learn how alike two texts are, from graded scores."""

import tensorflow as tf

from orchestrator.data.fields import TARGET
from orchestrator.errors import UserError
from orchestrator.tasks.base import TaskSetup
from orchestrator.tasks.inputs import Units
from orchestrator.tasks.losses import rmse
from orchestrator.tasks.sums import Measures, Sum, Tensors
from orchestrator.tasks.towers import Calibration, TwoTowers, embedding_outputs, spearman


class Similarity(TwoTowers):
    main_metric = "spearman"
    applies_weights = True

    def build(self, setup: TaskSetup) -> None:
        target = setup.fields.get(TARGET)
        if target is None or target.kind != "number" or target.shape:
            raise UserError(
                "The similarity task needs one graded score for each pair.\nSet data.target to its column."
            )
        # Evenly spread scores, once standardised, run from about -1.7 to 1.7 as cosines run from 0 to 1.
        self.build_towers(setup, Calibration(slope=3.4, offset=-1.7))
        self._units = Units(setup.preprocessor.target_mean, setup.preprocessor.target_scale)

    def measure(self, batch: Tensors, seed: tf.Tensor, training: bool) -> Measures:
        scores = self.score(*self.embed(batch, training))
        return {
            "loss": Sum.of(self.weighted(tf.square(scores - batch[TARGET]), batch)),
            "predicted": self._units.of(scores),
            "true": self._units.of(batch[TARGET]),
        }

    def scores(self, means: Tensors, rows: Tensors) -> Tensors:
        predicted = rows["predicted"]
        true = rows["true"]
        return means | {"spearman": spearman(predicted, true), "rmse": rmse(predicted, true)}

    def predict(self, batch: Tensors) -> Tensors:
        vectors = self.embed(batch, False)
        return {"value": self._units.of(self.score(*vectors))} | embedding_outputs(*vectors)
