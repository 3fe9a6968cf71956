"""Each built-in step, traced as on a GPU. TensorFlow registers its GPU kernels without having a GPU."""

import functools
import json
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from omegaconf import OmegaConf
from tensorflow.python.framework import kernels

from orchestrator.config.compose import compose
from orchestrator.data.negatives import with_negatives
from orchestrator.diagnostics.graph import all_nodes
from orchestrator.run.data import prepare_anew
from orchestrator.training.build import build_task, fresh_keras
from orchestrator.training.evaluation import as_tensors, batch_signature
from tests.devices.imitation import show_a_gpu
from tests.samples import OVERRIDES, write_samples
from tests.tiny_encoders import image_encoder, text_encoder

pytestmark = pytest.mark.skipif(not tf.test.is_built_with_cuda(), reason="this build has no GPU kernels")

# The operations that may run on the host, each with its reason.
ON_THE_HOST = {"Const string": "the message of a check of shapes, in the sparse cross-entropy"}
ROWS = ["data.path=rows.jsonl", "data.inputs=[a]", "data.weight=w", "model.dropout=0.1"]
TEXT = ["+experiment=text", "data.path=rows.csv", "data.inputs=[answer]", "data.target=grade"]
PRICES = ["+experiment=regression", "data.path=rows.csv", "data.inputs=[size,shop]", "data.target=price"]
CHATBOT = [*OVERRIDES["chatbot"], "model.dropout=0.1"]
PRETRAINED = ["model=pretrained", "model.preset=bert", "data.path=rows.csv"]
STEPS = {
    "table": OVERRIDES["classification"],
    "table_ensemble": [*PRICES, "model=table_ensemble"],
    "images": [*OVERRIDES["images"], "model.batch_norm=true"],
    "regression": PRICES,
    "text": TEXT,
    "gru": CHATBOT,
    "lstm_attention": [*CHATBOT, "model=lstm_attention", "trainer.precision=mixed_float16"],
    "transformer": [*CHATBOT, "model=transformer", "model.depth=1", "trainer.precision=mixed_bfloat16"],
    "pairs": OVERRIDES["pairs"],
    "similarity": OVERRIDES["similarity"],
    "retrieval": [*PRETRAINED, "+experiment=pairs", "data.inputs=[질문,answer]"],
    "pretrained_images": [*OVERRIDES["images"], "model=pretrained", "model.preset=vit"],
    "several": [*ROWS, "data.target=[sign,b]"],
    "labels": [*ROWS, "data.target=signs", "data.target_kind=labels"],
    "array": [*ROWS, "data.target=pair", "data.target_kind=array"],
    "tags": [*ROWS, "data.inputs=[words]", "data.target=signs", "data.target_kind=tags"],
    "mask": [
        *[*ROWS, "data.path=rows.npz", "data.inputs=[x]", "data.target=y", "data.target_kind=mask"],
        *["model.filters=[2,2]", "task.flips=[vertical]"],
    ],
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, generator = tmp_path_factory.mktemp("steps"), np.random.default_rng(0)
    write_samples(folder)
    text_encoder(folder / "bert")
    image_encoder(folder / "vit")
    with (folder / "rows.jsonl").open("w") as file:
        for a, b in generator.normal(size=(40, 2)).round(2).tolist():
            signs = ["up" if value > 0 else "down" for value in (a, b)]
            row = {"a": a, "b": b, "w": abs(b), "sign": signs[0], "signs": signs, "pair": [a, b]}
            print(json.dumps(row | {"words": f"{a} {b}"}), file=file)
    images = generator.integers(0, 256, (40, 6, 6), np.uint8)
    np.savez(folder / "rows.npz", x=images, y=(images > 127).astype(np.uint8), w=np.ones(40))
    return folder


@functools.cache
def gpu_kernels(operation):
    registered = kernels.get_registered_kernels_for_op(operation).kernel
    return [kernel for kernel in registered if kernel.device_type in ("GPU", "DEFAULT") and not kernel.label]


def has_gpu_kernel(node):
    def allows(constraint):
        attribute = node.attr[constraint.name]
        allowed = constraint.allowed_values.list
        if allowed.s:
            return attribute.s in allowed.s
        return set(attribute.list.type or [attribute.type]) <= set(allowed.type)

    return any(all(map(allows, kernel.constraint)) for kernel in gpu_kernels(node.op))


def on_the_host(function):
    """The operations without a kernel for their types, and the scatters, which determinism moves there."""
    graph = function.graph.as_graph_def()
    called = {each.signature.name for each in graph.library.function} | {"Placeholder"}
    return {
        " ".join(
            [node.op, *sorted({tf.as_dtype(each.type).name for each in node.attr.values() if each.type})]
        )
        for node in all_nodes(graph)
        if node.op not in called and ("Scatter" in node.op or not has_gpu_kernel(node))
    }


def test_the_check_finds_a_missing_kernel_a_missing_type_and_a_scatter_inside_a_loop():
    def body(values):
        values = tf.tensor_scatter_nd_add(values, [[0]], [1.0])
        return [values + tf.strings.to_number(tf.strings.as_string(tf.math.cumsum(tf.cast(values, tf.int8))))]

    loop = tf.function(
        lambda values: tf.while_loop(lambda each: each[0] < 9, body, [values]), autograph=False
    )
    assert on_the_host(loop.get_concrete_function(tf.zeros(2))) == {
        "AsString int8",
        "StringToNumber float32",
        "Cumsum int32 int8",
        "TensorScatterAdd float32 int32",
    }


@pytest.mark.slow
def test_every_built_in_task_is_among_the_steps(folder, monkeypatch):
    monkeypatch.chdir(folder)
    files = (Path(__file__).parents[2] / "conf/task").glob("*.yaml")
    built_in = {OmegaConf.load(file)["_target_"] for file in files}
    assert built_in == {compose(overrides).task["_target_"] for overrides in STEPS.values()}


@pytest.mark.parametrize(
    "name", [name if name == "gru" else pytest.param(name, marks=pytest.mark.slow) for name in STEPS]
)
def test_each_operation_of_a_step_has_a_gpu_kernel(folder, monkeypatch, name):
    monkeypatch.chdir(folder)
    config = compose(STEPS[name])
    dataset = prepare_anew(config)
    splits = with_negatives(dataset.splits, config.data.negatives)
    rows = splits["train"].take(np.arange(2))
    with fresh_keras(config):
        task = build_task(
            config, dataset.preprocessor, splits, as_tensors(rows), tf.distribute.get_strategy()
        )
        show_a_gpu(monkeypatch)
        signature = batch_signature(rows, dataset.preprocessor.fields), tf.TensorSpec([2], tf.int32)
        step = tf.function(task.train_step, autograph=False).get_concrete_function(*signature)
    assert on_the_host(step) <= ON_THE_HOST.keys()
