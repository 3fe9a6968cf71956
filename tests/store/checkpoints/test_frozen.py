import shutil

import keras
import numpy as np
import pytest

from orchestrator.engine.progress import Progress
from orchestrator.engine.state import TrainingState
from orchestrator.errors import UserError
from orchestrator.store.checkpoints.file import each_array, read_checkpoint, write_checkpoint
from orchestrator.store.checkpoints.folder import Checkpoints, load_choice


@pytest.fixture
def model():
    layers = [keras.layers.Dense(300, trainable=False), keras.layers.Dense(300, trainable=False)]
    return keras.Sequential([keras.Input([300]), *layers, keras.layers.Dense(1)])


def save(files, state, *steps):
    checkpoints = Checkpoints(files, keep=2)
    for step in steps:
        checkpoints.save(state.snapshot(Progress(step=step)))
    checkpoints.wait()
    return {file.name: file.stat().st_ino for file in files.glob("checkpoints/frozen-*")}


def assert_holds(checkpoint, model):
    for stored, variable in zip(checkpoint.arrays["model/model"], model.variables, strict=True):
        np.testing.assert_array_equal(stored, variable.numpy())


def test_frozen_weights_are_written_once_also_across_a_resume_and_are_fetched_with_a_step(model, tmp_path):
    files, downloads = tmp_path / "run", tmp_path / "downloads"
    written = save(files, TrainingState({"model": model}, {}), 1, 2)
    assert save(files, TrainingState({"model": model}, {}), 3) == written and len(written) == 1
    assert max(file.stat().st_size for file in files.glob("checkpoints/step-*")) < 20_000

    def fetch(name):
        (downloads / name).parent.mkdir(parents=True, exist_ok=True)
        return shutil.copy(files / name, downloads / name)

    write_checkpoint(tmp_path / "whole.npz", load_choice(fetch, "last"))
    assert_holds(read_checkpoint(tmp_path / "whole.npz"), model)


def test_a_frozen_weight_that_is_assigned_is_saved_as_it_is_now_and_restored_as_it_was(model, tmp_path):
    state = TrainingState({"model": model}, {})
    (old,), kernel = save(tmp_path, state, 1), model.layers[0].kernel
    before, values = state.snapshot(Progress()), kernel.numpy()
    kernel.value.assign_add(np.ones_like(values))  # in place, as a step does
    assert len(save(tmp_path, state, 2)) == 2
    assert_holds(Checkpoints(tmp_path, 2).newest(), model)
    assert old not in save(tmp_path, state, 3)
    state.restore(before)
    np.testing.assert_array_equal(kernel.numpy(), values)


def test_a_damaged_file_of_frozen_weights_is_noticed_and_written_again(model, tmp_path, capsys):
    (name,) = save(tmp_path, TrainingState({"model": model}, {}), 1)
    file = tmp_path / "checkpoints" / name
    file.write_bytes(file.read_bytes()[:-999])
    assert Checkpoints(tmp_path, 2).newest() is None
    assert f"{name} does not match its checksum" in capsys.readouterr().err
    save(tmp_path, TrainingState({"model": model}, {}), 2)
    assert_holds(Checkpoints(tmp_path, 2).newest(), model)


def test_each_array_gives_frozen_and_trained_weights_with_their_places(model, tmp_path):
    assert save(tmp_path, TrainingState({"model": model}, {}), 1)
    (path,) = tmp_path.glob("checkpoints/step-*")
    read = dict(each_array(path, ["model"]))
    assert len(read) == len(model.variables)
    for position, variable in enumerate(model.variables):
        np.testing.assert_array_equal(read["model/model", position], variable.numpy())


def dense(*widths, dtype="float32"):
    return keras.Sequential([keras.Input([3]), *(keras.layers.Dense(n, dtype=dtype) for n in widths)])


def test_a_state_is_restored_from_its_file(tmp_path):
    save(tmp_path, TrainingState({"model": dense(2, 2)}, {}), 1)
    (path,) = tmp_path.glob("checkpoints/step-*")
    other = dense(2, 2)
    TrainingState({"model": other}, {}).restore_from(path, ["model"])
    assert_holds(read_checkpoint(path), other)


@pytest.mark.parametrize(
    ("widths", "dtype"), [([2], "float32"), ([2, 2, 2], "float32"), ([2, 5], "float32"), ([2, 2], "float64")]
)
def test_a_file_with_other_arrays_than_the_state_is_refused(widths, dtype, tmp_path):
    save(tmp_path, TrainingState({"model": dense(2, 2)}, {}), 1)
    (path,) = tmp_path.glob("checkpoints/step-*")
    with pytest.raises(UserError, match="does not fit the model"):
        TrainingState({"model": dense(*widths, dtype=dtype)}, {}).restore_from(path, ["model"])
