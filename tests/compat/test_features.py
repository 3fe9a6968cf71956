"""Without a private name that it needs, a feature gives way with one line, or stops with the cause."""

import sys
import types

import keras
import numpy as np
import pytest
import tensorflow as tf

import orchestrator
from orchestrator.compat import features, keras_fit, keras_graph, tensorflow_cluster
from orchestrator.compat import keras as keras_compat
from orchestrator.compat import tensorflow as tf_compat
from orchestrator.compat.patches import Patches
from orchestrator.compat.private_names import is_present
from orchestrator.compat.tensorflow_sums import order_sums
from orchestrator.compat.tf_data import last_batch_size
from orchestrator.engine.compiled_loop import compiled_loop
from orchestrator.engine.fast_paths.adam import fuse_adam
from orchestrator.engine.fast_paths.layers import fast_layers
from orchestrator.engine.python_state.global_generators import generator_states, restore_generators
from orchestrator.errors import UserError
from orchestrator.workloads.script.fit.call import FitCall
from tests.compat.hiding import NAMES, command_without, hidden
from tests.runs import SMALL, run_ids, run_info
from tests.workloads.script import launch

WITH_THE_SAME_BITS = [
    features.LAYER_LISTS,
    features.RATE_VARIABLE,
    features.MIRRORED_VARIABLES,
    features.RUNTIME_STATE,
    features.SHARED_LOOPS,
]
SCRIPT = """
import keras, numpy as np, tensorflow as tf

keras.utils.set_random_seed(3)
x = np.random.normal(size=(24, 5, 2)).astype("float32")
rows = tf.data.Dataset.from_tensor_slices((x, x.sum(axis=(1, 2)))).shuffle(24).batch(8)
rows = rows.map(lambda x, y: (x + tf.random.normal(tf.shape(x), seed=1), y))
model = keras.Sequential([keras.layers.Flatten(), keras.layers.Dropout(0.2), keras.layers.Dense(1)])
model.compile("adam", "mse")
model.fit(rows, epochs=2, verbose=0)
print([weights.tobytes().hex() for weights in model.get_weights()])
"""


class Block(keras.Layer):
    def __init__(self):
        super().__init__(name="block")
        self.parts = {"first": [keras.layers.Dense(2, name="first")]}
        self.norm = keras.layers.BatchNormalization(name="norm")
        self.scale = self.add_weight((), "ones", name="scale")

    def call(self, x):
        return self.norm(self.parts["first"][0](x)) * self.scale


class Uses:
    """Each `use_` method goes through some features, and returns what must not depend on them."""

    def __init__(self):
        inner = keras.Sequential([Block(), keras.layers.Dense(1, name="last")], name="inner")
        inputs = keras.Input([2])
        self.model = keras.Model(inputs, inner(inputs), name="outer")
        self.model.compile("sgd", "mse")
        self.batches = tf.data.Dataset.range(8).batch(4).prefetch(1)
        self.weight = tf.Variable(2.0)
        self.step = tf.function(lambda _batch, _seed, _rates: tf.ones([1, 2]) * self.weight, autograph=False)
        self.step = self.step.get_concrete_function({}, tf.TensorSpec([2], tf.int32), tf.TensorSpec([1]))
        self.adam = keras.optimizers.Adam(0.5)
        self.variable = keras.Variable(1.0)
        self.adam.build([self.variable])
        fuse_adam(self.adam)
        tf.random.set_seed(0)
        keras_compat.global_seed_generator(create=True)
        self.generators = generator_states()

    def use_layers(self):
        layers = keras_compat.layers_of(self.model)
        layers = [layer for layer in layers if not isinstance(layer, keras.layers.InputLayer)]
        return [(layer.name, [each.name for each in keras_compat.own_variables(layer)]) for layer in layers]

    def use_variables(self):
        rate = keras_compat.backend_variable(keras_compat.rate_variable(self.adam))
        return float(tf_compat.mirrored_variable_of(rate))

    def use_adam(self):
        self.variable.assign(1.0)
        for moment in self.adam.variables[2:]:
            moment.assign(0.0)
        self.adam.update_step(tf.constant(4.0), self.variable, 0.5)
        return round(float(self.variable.numpy()), 4)

    def use_runtime(self):
        tf_compat.uses_onednn()
        list(tf_compat.autograph_origins("absent.py", 1))
        return tf_compat.runtime_has_started()

    def use_patches(self):
        order_sums(False)
        with fast_layers(), Patches() as patches:
            tf_compat.replace_gradient_operations(patches, print, print)
            keras_graph.attached_logits(tf.zeros(1))
        with tf_compat.random_ops_replaced(lambda original, seed: original(seed), {}):
            tf_compat.global_seed()
            return tf.random.uniform([3]).shape

    def use_generators(self):
        restore_generators(self.generators)
        return generator_states()["python"][1].tolist()

    def use_loop(self):
        loop = compiled_loop(self.step, 3, False)
        return loop({}, tf.constant([0, 0, 3]), tf.zeros([3, 1]), tf.zeros([1, 2]))[1].numpy().tolist()

    def use_engine(self):
        """Read an epoch as the engine does, or else as Keras does."""
        if FitCall(self.batches).obstacle(self.model):
            return 2
        adapter = keras_fit.data_adapter(self.batches, None, None)
        stages = tf_compat.dataset_stages(keras_fit.dataset_of(adapter))
        assert not any(map(tf_compat.dataset_functions, stages))
        return len(list(keras_fit.EpochReader(adapter, None, 1, lambda: iter("ab")).epoch()))

    def use_replicas(self):
        optimizer = keras.optimizers.SGD(gradient_accumulation_steps=2)
        keras_compat.expect_summed_gradients(optimizer)
        return keras_compat.expects_summed_gradients(optimizer)

    def use_compiled_model(self):
        return keras_graph.compile_arguments(self.model)["loss"]

    def use_dataset(self):
        return last_batch_size(self.batches)

    def use_stored_function(self):
        return tf_compat.register_function(self.step.function_def)

    def use_divided_step(self):
        return tensorflow_cluster.written_handles(self.step), tensorflow_cluster.variable_dtype(
            self.weight.handle
        )

    def each(self):
        return {name: getattr(self, name) for name in dir(self) if name.startswith("use_")}


@pytest.fixture(scope="module")
def uses():
    """Return each use with its result when nothing is hidden."""
    return [(use, use()) for use in Uses().each().values()]


def test_the_installed_versions_have_every_declared_name():
    assert [name for name in NAMES if not is_present(name)] == []


def test_a_name_is_found_on_a_module_on_a_class_and_on_its_instances(monkeypatch):
    class Base:
        def __init__(self):
            self._of_instances = 0

    class Kind(Base):
        def _method(self):
            pass

    monkeypatch.setitem(sys.modules, "library", types.SimpleNamespace(Kind=Kind))
    assert all(map(is_present, ["library:Kind", "library:Kind._method", "library:Kind._of_instances"]))
    assert not any(map(is_present, ["library:Kind._gone", "library:Gone._method", "keras.gone:name"]))


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_without_one_name_each_use_gives_the_same_or_stops_with_the_cause(name, uses, capsys):
    cause = f"has no {name.replace(':', '.')}, so "
    with hidden(name):
        for use, expected in uses:
            try:
                assert use() == expected, use.__name__
            except UserError as error:
                assert cause in str(error)
    lines = [line for line in capsys.readouterr().err.splitlines() if line.startswith("warning")]
    assert all(cause in line for line in lines)
    assert len(lines) == len(set(lines))


@pytest.mark.parametrize("name", features.WORKERS.names)
def test_workers_stop_before_they_start(name):
    with hidden(name), pytest.raises(UserError, match=r"device\.workers cannot be used\.\nInstall"):
        tensorflow_cluster.start_collectives(["127.0.0.1:0"], 0)


def test_a_second_fit_knows_the_function_that_keras_has_made():
    model = keras.Sequential([keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    model.make_train_function()
    assert FitCall().obstacle(model) is None


@pytest.mark.slow
def test_public_names_give_a_run_the_same_bits_with_one_line_each(workdir, capsys):
    (workdir / "idle.py").write_text("def hook(evaluation): pass")  # a run with a hook looks at its layers
    overrides = [*SMALL, "trainer.jit=false", "seed=0", "hooks=[idle.hook]"]
    usual = orchestrator.train(overrides)
    capsys.readouterr()
    with hidden(*(name for feature in WITH_THE_SAME_BITS for name in feature.names)):
        assert orchestrator.train(overrides).weights_sha256 == usual.weights_sha256
    said = capsys.readouterr().err
    assert [said.count(feature.without) for feature in WITH_THE_SAME_BITS] == [1] * len(WITH_THE_SAME_BITS)


@pytest.mark.slow
def test_a_resume_whose_fast_path_has_gone_does_not_claim_the_same_bits(cli):
    run = orchestrator.train(SMALL)
    with hidden("keras.optimizers:Adam._momentums"):
        resumed = cli("resume", run.id, "trainer.epochs=3")
    assert "no fused Adam" in run_info(run.id).tags["not_bit_exact"]
    assert resumed.stderr.count(features.FUSED_ADAM.without) == 1


@pytest.mark.slow
def test_without_any_name_a_config_trains_and_a_script_gets_the_weights_of_python(workdir):
    orchestrator.train([*SMALL, "trainer.max_steps=1"])  # makes the store
    trained = launch._launch(workdir, command_without, NAMES, "+experiment=digits", "trainer.epochs=5")
    assert trained.returncode == 0, trained.stderr
    assert run_info(run_ids()[0]).metrics["val/accuracy"] > 0.85

    (workdir / "train.py").write_text(SCRIPT)
    ours = launch._launch(workdir, command_without, NAMES, "run", "train.py")
    assert ours.returncode == 0, ours.stderr
    assert ours.stdout == launch.python(workdir, "train.py").stdout
    assert ours.stderr.count("runs in Keras's own loop, because keras") == 1


def test_a_fit_with_tensorboard_is_left_to_keras_when_its_files_cannot_be_told_from_its_state():
    model = keras.Sequential([keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    with hidden("keras.callbacks:TensorBoard._writers"):
        assert FitCall(np.zeros(1)).obstacle(model) is None
        assert "_writers" in FitCall(callbacks=[keras.callbacks.TensorBoard()]).obstacle(model)
