"""Finding and reading a preset, and preparing data for it. None of this needs TensorFlow."""

import hashlib
import importlib.util
import json
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pyarrow as pa
import pytest
from huggingface_hub import constants
from PIL import Image

from orchestrator.config.compose import compose
from orchestrator.config.identity import identify
from orchestrator.data.columns.preset_images import PresetImageColumn
from orchestrator.data.presets.layouts import read_preset
from orchestrator.errors import UserError
from orchestrator.runs.provenance import identity_tags
from orchestrator.workloads.configured.data import prepare_anew
from tests.tiny_encoders import LENGTH, POSITIONS, TOKENS, own_ids, text_encoder

COMMIT = "c0ffee" + "0" * 34


@pytest.fixture
def hub(bert, tmp_path, monkeypatch):
    """A hub on loopback that has `tiny/bert`, and an empty cache. Gives the requests that it has had."""
    asked = []

    class Files(BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.append(self.path)
            names = [file.relative_to(bert).as_posix() for file in bert.rglob("*.*")]
            listing = [{"type": "file", "path": name, "size": 0, "oid": "0"} for name in names]
            repository, _, rest = self.path.partition("/resolve/")
            content = b""
            if self.path.startswith("/api/models/tiny/bert/tree/"):
                content = json.dumps(listing).encode()
            elif repository == "/tiny/bert" and (name := rest.partition("/")[2]) in names:
                content = (bert / name).read_bytes()
            self.send_response(200 if content else 403)
            headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(content).hexdigest()}
            for name, value in (headers | {"Content-Length": len(content)}).items():
                self.send_header(name, value)
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Files)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    yield asked
    server.shutdown()
    server.server_close()


def prepared(preset, sentences, *more, experiment="text"):
    keys = ["model=pretrained", f"model.preset={preset}", f"data.path={sentences}", "data.target=label"]
    return prepare_anew(compose([f"+experiment={experiment}", *keys, *more]))


def test_a_download_is_announced_and_recorded_and_then_the_cache_is_enough(hub, bert, monkeypatch, capsys):
    monkeypatch.setattr("orchestrator.data.presets.download_bar._LEAST_BYTES_ANNOUNCED", 100_000)
    preset = read_preset("hf://tiny/bert")
    assert "Downloading model.safetensors" in capsys.readouterr().err
    assert (preset.revision, preset.digest) == (COMMIT, read_preset(str(bert)).digest)
    weights = hashlib.sha256((bert / "model.safetensors").read_bytes()).hexdigest()
    assert preset.hashes["model.safetensors"] == weights
    hub.clear()
    assert read_preset("hf://tiny/bert") == preset
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert read_preset("hf://tiny/bert", COMMIT) == preset
    with pytest.raises(UserError, match="not in Hugging Face's cache, and HF_HUB_OFFLINE is set"):
        read_preset("hf://tiny/bert", "other")
    assert not hub


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("hf://tiny/bret", "Hugging Face has no model tiny/bret"),
        ("hf://a/b/c", "Hugging Face has no model a/b/c"),
        ("tiny/bert", "write model.preset=hf://tiny/bert"),
        ("bert_tiny_en_uncase", "Did you mean bert_tiny_en_uncased?"),
    ],
)
def test_an_unknown_name_gets_one_line(hub, name, words):
    with pytest.raises(UserError) as error:
        read_preset(name)
    assert words in str(error.value) and "\n" not in str(error.value)


def test_a_name_of_keras_hubs_is_asked_of_kaggle_by_its_versioned_handle(bert, monkeypatch):
    asked = []

    def model_download(handle, file):
        asked.append(handle)
        raise ConnectionError("no route")

    monkeypatch.setitem(sys.modules, "kagglehub", type("Kaggle", (), {"model_download": model_download}))
    with pytest.raises(
        UserError, match=r"Cannot fetch config.json of bert_tiny_en_uncased from Kaggle: no route"
    ):
        read_preset("bert_tiny_en_uncased")
    assert asked[0].rstrip("0123456789") == "keras/bert/keras/bert_tiny_en_uncased/"


def test_a_missing_extra_is_named(bert, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "keras_hub" else find(name))
    with pytest.raises(UserError, match="needs keras_hub, of the extra pretrained"):
        read_preset(str(bert))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"model_type": "mpnet"}, "the architecture mpnet, which is not supported"),
        ({"auto_map": {"AutoModel": "mine.Model"}}, "needs code from its repository, which is never run"),
        ({"position_embedding_type": "relative_key"}, "position_embedding_type=relative_key, which is not"),
        ({"hidden_act": "silu"}, "the activation silu"),
        ({"pooling": "lasttoken"}, "the pooling lasttoken"),
        ({"vocab_size": 9}, "tokens, and its model 9"),
    ],
)
def test_what_we_would_compute_otherwise_is_refused(tmp_path, arguments, words):
    with pytest.raises(UserError, match=words):
        read_preset(str(text_encoder(tmp_path, **arguments)))


def test_a_pickle_and_a_further_module_are_refused(bert, tmp_path):
    folder = shutil.copytree(bert, tmp_path / "copy")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(UserError, match=r"has no model\.safetensors\. Weights in a pickle"):
        read_preset(str(folder))
    (folder / "modules.json").write_text(json.dumps([{"path": "2_Dense", "type": "models.Dense"}]))
    with pytest.raises(UserError, match="module 2_Dense, which is not supported"):
        read_preset(str(folder))


def test_the_files_are_part_of_the_identity(bert, tmp_path):
    config = compose(["model=pretrained", "model.preset=folder"])
    presets = (read_preset(str(folder)) for folder in (bert, text_encoder(tmp_path, seed=1)))
    first, second = (identity_tags(identify(config, "", preset.digest)) for preset in presets)
    assert first != second


@pytest.mark.parametrize(
    ("keys", "limit"),
    [
        (["data.inputs=[a]"], LENGTH),
        (["data.inputs=[a]", "data.max_tokens=999"], POSITIONS),
        (["data.inputs=[a,b]", "data.max_tokens=999"], POSITIONS // 2),
    ],
)
def test_text_is_cut_where_the_publisher_the_user_or_the_positions_say(bert, sentences, workdir, keys, limit):
    rows = prepared(bert, sentences, *keys).preprocessor.encode({"a": ["z" * 99], "b": ["b"]})
    (ids,) = rows.take(np.arange(1))["text_0"]
    assert list(ids - 1) == [0, *own_ids("z" * 99)[: limit - 2], 2]


def test_only_tokens_of_training_rows_are_trained_and_a_stored_preprocessor_stands_alone(bert, workdir):
    (workdir / "rows.csv").write_text("a,label\n" + "ab,x\nc,y\n" * 5)
    (workdir / "held.csv").write_text("a,label\nq,x\n")
    dataset = prepared(shutil.copytree(bert, workdir / "copy"), "rows.csv", "data.validation_path=held.csv")
    trained = {TOKENS[token] for token in dataset.preprocessor.preset.trained_tokens}
    assert trained == {"[CLS]", "[SEP]", "a", "##b", "c"}
    shutil.rmtree(workdir / "copy")
    program = f"""
import sys, pathlib, numpy
from orchestrator.data.columns.preprocessor import Preprocessor
rows = Preprocessor.load(pathlib.Path({str(dataset.folder)!r})).encode(["Q 가"])
assert not sys.modules.keys() & {{"tensorflow", "keras", "huggingface_hub"}}
print((rows.take(numpy.arange(1))["text_0"][0] - 1).tolist())
"""
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout
    assert json.loads(printed) == [0, *own_ids("q 가"), 2]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        (["data.inputs=[a,b,tags]"], r"takes one or two columns of text, and the data gives a \(text\), b"),
        (["data.inputs=[a]", "data.vocabulary_size=500"], "brings its own vocabulary"),
        (["data.inputs=[a]", "model.revision=main"], "applies only to a model.preset that starts with hf://"),
        (["data.inputs=[a]", "model.preset=null"], "model=pretrained needs model.preset"),
    ],
)
def test_settings_that_do_not_suit_the_encoder_are_refused(bert, sentences, workdir, keys, words):
    with pytest.raises(UserError, match=words):
        prepared(bert, sentences, *keys)


def test_an_image_is_resized_by_its_short_side_and_its_middle_taken(tmp_path):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (50, 80, 3), np.uint8))
    image.save(tmp_path / "wide.png")
    cells = pa.array([str(tmp_path / "wide.png")])
    column = PresetImageColumn("image", own_size=32, crop=0.8, resampling="bicubic")
    expected = image.resize((64, 40), Image.Resampling.BICUBIC).crop((16, 4, 48, 36))
    np.testing.assert_array_equal(column.fitted(column.measure(cells)).encode(cells).fixed[0], expected)
    larger = PresetImageColumn("image", own_size=224)
    assert larger.fitted(larger.measure(cells)).shape == [160, 160, 3]


def test_fine_tuning_has_its_own_defaults_and_the_user_overrides_them():
    def config(experiment, *more):
        return compose([f"+experiment={experiment}", "model=pretrained", *more])

    usual = config("text")
    assert (usual.optimizer["learning_rate"], usual.schedule.kind, usual.trainer.epochs) == (
        5e-5,
        "cosine",
        3,
    )
    assert usual.schedule.warmup(200) == 20
    chosen = config("similarity", "optimizer=adamw", "schedule.warmup_steps=7", "trainer.max_steps=9999")
    assert (chosen.optimizer["learning_rate"], chosen.schedule.warmup(200)) == (5e-5, 7)
    assert chosen.trainer.epochs is None
    assert config("images", "optimizer.learning_rate=0.5").optimizer["learning_rate"] == 0.5
    for keys, task in [([], "Retrieval"), (["data.target=same"], "Pairs"), (["data.negatives=2"], "Pairs")]:
        assert config("pairs", *keys).task["_target_"].endswith(task)
