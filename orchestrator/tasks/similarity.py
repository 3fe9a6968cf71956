"""Learn how alike two texts are, from graded scores."""

import numpy as np
import tensorflow as tf

from orchestrator.data.fields import TARGET
from orchestrator.errors import UserError
from orchestrator.tasks.base import TaskSetup
from orchestrator.tasks.ranking import spearman
from orchestrator.tasks.sums import Measures, Sum, Tensors
from orchestrator.tasks.towers import Calibration, TwoTowers, embedding_outputs


class Similarity(TwoTowers):
    main_metric = "spearman"

    def __init__(self, shared: bool = True) -> None:
        self.shared = shared

    def build(self, setup: TaskSetup) -> None:
        target = setup.fields.get(TARGET)
        if target is None or target.kind != "number" or target.shape:
            raise UserError(
                "The similarity task needs one graded score for each pair.\nSet data.target to its column."
            )
        # Evenly spread scores, once standardised, run from about -1.7 to 1.7 as cosines run from 0 to 1.
        self.build_towers(setup, Calibration(slope=3.4, offset=-1.7))
        self.mean = np.float32(setup.preprocessor.target_mean)
        self.scale = np.float32(setup.preprocessor.target_scale)

    def measure(self, batch: Tensors, seed: tf.Tensor, training: bool) -> Measures:
        scores = self.score(*self.embed(batch, training))
        return {
            "loss": Sum.of(tf.square(scores - batch[TARGET])),
            "predicted": self._in_units(scores),
            "true": self._in_units(batch[TARGET]),
        }

    def scores(self, means: Tensors, rows: Tensors) -> Tensors:
        rmse = tf.sqrt(tf.reduce_mean(tf.square(rows["predicted"] - rows["true"])))
        return means | {"spearman": spearman(rows["predicted"], rows["true"]), "rmse": rmse}

    def predict(self, batch: Tensors) -> Tensors:
        vectors = self.embed(batch, False)
        return {"value": self._in_units(self.score(*vectors))} | embedding_outputs(*vectors)

    def _in_units(self, standardised: tf.Tensor) -> tf.Tensor:
        return standardised * self.scale + self.mean
