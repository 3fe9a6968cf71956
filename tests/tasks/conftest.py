import numpy as np
import pytest
import tensorflow as tf

from orchestrator.config.compose import compose
from orchestrator.data.negatives import with_negatives
from orchestrator.data.prepare import prepare
from orchestrator.engine.build import build_task
from orchestrator.engine.evaluation import as_tensors
from tests.samples import write_samples


@pytest.fixture
def samples(workdir):
    write_samples(workdir)


@pytest.fixture
def built(samples):
    """The untrained task that these overrides name, and a batch for it."""

    def build(overrides):
        config = compose(overrides)
        dataset = prepare(config.data)
        splits = with_negatives(dataset.splits, config.data.negatives)
        batch = as_tensors(splits["train"].take(np.arange(8)))
        return build_task(config, dataset.preprocessor, splits, batch, tf.distribute.get_strategy()), batch

    return build
