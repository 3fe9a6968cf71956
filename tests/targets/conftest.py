import numpy as np
import pandas as pd
import pytest


@pytest.fixture
def table(workdir):
    """400 rows of `a` and `b`, from which a test makes its targets."""
    return pd.DataFrame(np.random.default_rng(0).normal(size=(400, 2)).round(3), columns=["a", "b"])
