"""The project in `formats-3.tar.xz`, which has a sample of each format that came after version 0.1.0.

    PYTHONPATH=. python tests/release/samples.py

wrote it, with what each model answered in `answers.json` inside it. It replaces no file.
"""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from orchestrator.runtime.devices.process_state import state
from tests.release import record
from tests.release.project import HERE, json_of, output_of
from tests.tiny_encoders import text_encoder
from tests.workloads.script import launch

ARCHIVE = "formats-3"
_ROWS = "device=cpu trainer.jit=false data.path=rows.csv trainer.batch_size=8 trainer.log_every=3"
_TABLE = f"+experiment=table {_ROWS} data.inputs=[size,shop] model.hidden=[4] trainer.epochs=1"
_ENCODER = f"{_ROWS} model=pretrained model.preset=encoder trainer.epochs=2 checkpoint.every_steps=4"
SCRIPT = """import keras
import numpy as np

x = np.load("x.npy")
model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(4, "relu"), keras.layers.Dense(1)])
model.compile("adam", "mse")
stopping = keras.callbacks.EarlyStopping(patience=9, restore_best_weights=True)
model.fit(x, x.sum(axis=1), batch_size=8, epochs=3, validation_split=0.2, callbacks=[stopping], verbose=0)
"""
FINISHED = {
    "table": f"{_TABLE} data.target=grade",
    "several": f"{_TABLE} data.target=[grade,price]",
    "frozen": f"+experiment=text {_ENCODER} data.inputs=[answer] data.target=large trainer.freeze=[encoder]",
    "mined": f"+experiment=pairs {_ENCODER} data.inputs=[질문,answer] data.hard_negatives=1",
    "script": "run checkpoint.every_steps=4 train.py",
    "population": f"-m {_TABLE} data.target=grade trainer.epochs=2 search=pbt search.trials=2 "
    "search.parallel=1 optimizer.learning_rate=tag(log,interval(1e-3,1e-1))",
}
# Each is also there as NAME-killed, with a checkpoint of step 8.
KILLED = ("frozen", "mined", "script")
EXPORTS = ("savedmodel", "keras", "onnx", "litert")
MODELS = (*FINISHED, *(f"as-{kind}" for kind in EXPORTS))


def answers(cli, model):
    return json_of(cli, "predict", model, "x.npy" if model == "script" else "new.csv")


def _write_inputs():
    record.write_rows()
    np.save("x.npy", np.random.default_rng(0).normal(size=(50, 3)).astype("float32"))
    Path("train.py").write_text(SCRIPT)
    file = text_encoder(Path("encoder")) / "model.safetensors"
    weights, table = load_file(file), "embeddings.word_embeddings.weight"
    weights[table] = np.resize(weights[table][:61], weights[table].shape)  # so that it compresses
    save_file(weights, file)


def _write_project():
    def cli(*arguments):
        if arguments[0] in ("run", "-m"):
            return launch.command(Path.cwd(), *arguments)
        return record.in_this_process(*arguments)

    def named(name, command):
        first, *rest = command.split()
        return [first, f"run_name={name}", *rest]

    state.choose_kernels()
    _write_inputs()
    for name, command in FINISHED.items():
        output_of(cli, *named(name, command))
    output_of(cli, "resume", "table", "trainer.epochs=2")
    output_of(cli, "rerun", "table", "run_name=again")
    diverging = f"{_TABLE} data.target=grade optimizer=sgd optimizer.learning_rate=1e30"
    assert cli(*named("diverged", diverging)).returncode == 1
    for kind in EXPORTS:
        output_of(cli, "export", "table", f"as-{kind}", "--format", kind)
        shutil.rmtree(f"as-{kind}/code")
    found = {model: answers(cli, model) for model in MODELS}
    found["diagnosis"] = json_of(cli, "diagnose", "diverged")
    Path("answers.json").write_text(json.dumps(found, ensure_ascii=False, indent=1), "utf-8")
    for name in KILLED:
        assert launch.command(Path.cwd(), *named(f"{name}-killed", FINISHED[name]), kill_at=9).returncode < 0


if __name__ == "__main__":
    archive = HERE.resolve() / f"{ARCHIVE}.tar.xz"
    if archive.exists():
        sys.exit(f"{archive.name} exists already.")
    with record.empty_folder():
        _write_project()
        record.pack(archive)
