import keras
import numpy as np
import pytest

from orchestrator.engine import state as state_module
from orchestrator.engine.set_aside import ValuesAside
from orchestrator.engine.state import TrainingState


@pytest.mark.parametrize("large_bytes", [0, 1 << 40])
def test_every_variable_comes_back_each_time_and_no_file_is_left(tmp_path, monkeypatch, large_bytes):
    monkeypatch.setattr(state_module, "LARGE_BYTES", large_bytes)
    dense = [keras.layers.Dense(600, trainable=is_trained) for is_trained in (True, False, True)]
    model = keras.Sequential([keras.Input([600]), *dense, keras.layers.Dropout(0.5)])
    optimizer = keras.optimizers.Adam()
    optimizer.build(model.trainable_variables)
    optimizer.variables[2].assign(np.full((600, 600), -0.0))
    state = TrainingState({"model": model}, {"adam": optimizer})

    def contents():
        return [variable.numpy().tobytes() for variable in state.all_variables()]

    before = contents()
    put_back = ValuesAside(state, tmp_path).put_back
    assert not list(tmp_path.iterdir())
    for _ in range(2):
        for variable in state.all_variables():
            variable.assign(variable.numpy() + 1)
        put_back()
        assert contents() == before
