import keras
import numpy as np
import pytest

import orchestrator
from orchestrator.errors import UserError
from orchestrator.inference.keras_weights import load_keras_file
from tests.runs import SMALL


def network(*units, inputs=(3,), names=(None, None, None)):
    layers = [keras.layers.Dense(count, name=name) for count, name in zip(units, names, strict=False)]
    return keras.Sequential([keras.Input(inputs), keras.layers.Flatten(), *layers])


@pytest.mark.parametrize("name", ["saved.keras", "saved.weights.h5"])
def test_what_fits_is_loaded_and_the_rest_is_listed_and_left_alone(tmp_path, name):
    source, model = network(4, 2, names=("body", "head")), network(4, 5, names=(None, "wider"))
    source.compile("adam", "mse")
    source.fit(np.ones((2, 3)), np.ones((2, 2)), verbose=0)
    (source.save if name.endswith(".keras") else source.save_weights)(tmp_path / name)
    head = model.get_weights()[2]

    mismatches = load_keras_file(model, tmp_path / name)

    assert np.array_equal(model.get_weights()[0], source.get_weights()[0])
    assert np.array_equal(model.get_weights()[2], head)
    assert [mismatch.split("/", 1)[-1] for mismatch in mismatches] == [
        f"wider/kernel (4, 5) has no match in {name}",
        f"wider/bias (5,) has no match in {name}",
        "head (4, 2) (2,) has no place here",
    ]


def test_a_run_starts_from_layers_of_the_same_name_in_another_model(workdir, capsys):
    source = network(10, inputs=(8, 8, 1), names=("output",))
    source.save("source.keras")
    orchestrator.train([*SMALL, "model.hidden=[]", "init_from=source.keras", "optimizer.learning_rate=0"])
    assert "did not fit" not in capsys.readouterr().err
    white = np.ones((1, 8, 8, 1), np.float32)  # the digits' own pixels run from 0 to 16
    assert orchestrator.load("last").predict(16 * white)["probability"] == pytest.approx(
        np.max(keras.ops.softmax(source(white)))
    )


def test_a_file_that_is_damaged_or_fits_nowhere_is_refused(tmp_path):
    network(7).save(tmp_path / "other.keras")
    (tmp_path / "damaged.keras").write_bytes(b"not a zip")
    for name, message in (
        ("other.keras", "no weight of"),
        ("damaged.keras", "not a file that Keras 3 saved"),
    ):
        with pytest.raises(UserError, match=message):
            load_keras_file(network(4), tmp_path / name)
