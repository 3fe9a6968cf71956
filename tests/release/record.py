"""How this folder's archive and JSON files were written, with version 0.1.0 first on the path:

    PYTHONPATH=RELEASE_CHECKOUT:. python tests/release/record.py archive|results|interface

It replaces no file. What a release has written is never regenerated, and a later release gets its own files.
"""

import contextlib
import csv
import io
import itertools
import json
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import numpy as np

import orchestrator
from orchestrator.cli.main import dispatch
from tests.release import interface
from tests.release.project import ARCHIVE, FINISHED, HERE, KILLED, SWEEP, output_of, unpack
from tests.release.uses import NEED_A_PROCESS, USES

COMMAND = [sys.executable, "-m", "orchestrator"]
USER_CODE = """import pathlib
import time

import keras


def net(outputs, activation=None):
    hidden = [keras.layers.Dense(8, "relu"), keras.layers.Dropout(0.2)]
    return keras.Sequential([*hidden, keras.layers.Dense(outputs, activation)])


def rescaling_net(outputs):
    layers = [keras.layers.Rescaling(1 / 255), keras.layers.Flatten(), keras.layers.Dense(outputs)]
    return keras.Sequential(layers)


def jitter(batch, generator):
    batch["numbers"] = batch["numbers"] + generator.normal(0, 0.1, batch["numbers"].shape).astype("float32")
    return batch


def remember(evaluation):
    losses = evaluation.state.setdefault("losses", [])
    losses.append(evaluation.scores["val/loss"])
    evaluation.log("val/loss_so_far", sum(losses))
    rate = float(evaluation.task.optimizers["optimizer"].learning_rate)
    if evaluation.step == 12 and pathlib.Path(f"hold-{rate:.2f}").exists():
        pathlib.Path("held").touch()
        time.sleep(600)


def wait(evaluation):
    time.sleep(2)
"""


def in_this_process(*arguments):
    out, err = io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            status = dispatch(list(arguments))
        except SystemExit as stop:
            status = stop.code
    return subprocess.CompletedProcess(arguments, status, out.buffer.getvalue().decode(), err.getvalue())


def in_a_new_process(*arguments):
    return subprocess.run([*COMMAND, *arguments], capture_output=True, encoding="utf-8", check=False)


def kill_when_held(command):
    Path("hold-0.02").touch()
    with subprocess.Popen([*COMMAND, *command.split()]) as process:
        while not Path("held").exists():
            assert process.poll() is None
            time.sleep(0.1)
        time.sleep(2)  # for the checkpoint, which another thread writes
        process.kill()
    time.sleep(5)  # for a sweep's workers, which end with it
    Path("held").unlink()
    Path("hold-0.02").unlink()


def write_rows():
    colours = {"빨간": "red", "파란": "blue", "노란": "yellow", "검은": "black"}
    things = {"사과": "apple", "바다": "sea", "구름": "cloud", "나무": "tree"}
    rng = np.random.default_rng(0)
    rows = [["질문", "answer", "size", "shop", "grade", "large", "price"]]
    for place, colour, thing in itertools.product(["여기", "저기", "거기", "멀리"], colours, things):
        size, answer = int(rng.integers(1, 100)), f"a {colours[colour]} {things[thing]}"
        shop, grade = ["서울", "부산"][size % 2], ["001", "보통", "큰"][size // 34]
        rows.append(
            [f"{place} {colour} {thing}", answer, size, shop, grade, int(size > 50), 1000 + 10 * size]
        )
    for name, chosen in {"rows.csv": rows[1:61], "new.csv": rows[61:]}.items():
        with open(name, "w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([rows[0], *chosen])


@contextlib.contextmanager
def empty_folder():
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        yield


def write_archive(file):
    write_rows()
    Path("shop.py").write_text(USER_CODE)
    for name, command in FINISHED.items():
        cli = in_a_new_process if name == "replicas" else in_this_process
        output_of(cli, *command.split(), f"run_name={name}", "checkpoint.keep=1")
    output_of(in_this_process, "export", "text", "exported")
    shutil.rmtree("exported/code")
    kill_when_held(SWEEP)
    kill_when_held(KILLED)  # last, so that no command has tidied up after it
    pack(file)


def pack(file):
    def anonymous(entry):
        entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "", ""
        return None if "__pycache__" in entry.name else entry

    with tarfile.open(file, "w:xz") as archive:
        archive.add(".", filter=anonymous)


def results():
    found = {}
    for name, use in USES.items():
        with empty_folder():
            unpack()
            found[name] = use(in_a_new_process if name in NEED_A_PROCESS else in_this_process)
    return found


def named_paths(checkout):
    """Every dotted name of the package in its configs, docs, examples and template, and its entry points."""
    places = ["README.md", "conf/**/*", "docs/*.md", "examples/**/*", "orchestrator/cli/template/**/*"]
    files = [
        file for place in places for file in checkout.glob(place) if file.suffix in (".md", ".py", ".yaml")
    ]
    text = "\n".join(file.read_text("utf-8") for file in files)
    paths = set(re.findall(r"(?<![\w./])orchestrator(?:\.[A-Za-z]\w*)+", text)) - {"orchestrator.format"}
    for module, names in re.findall(r"from (orchestrator\S*) import (.+)", text):
        paths |= {f"{module}.{name.strip()}" for name in names.split(",")}
    paths |= {f"orchestrator.{name}" for name in orchestrator.__all__}
    return sorted({*paths, "orchestrator.cli.main:main", "orchestrator.inference.serving._load_pyfunc"})


def facts():
    found = {}
    for read in (interface.commands, interface.json_fields, interface.doctor_fields, interface.new_run):
        with empty_folder():
            found[read.__name__] = read(in_this_process)
    found["config"] = defaults = interface.config(in_this_process)
    found["group_options"] = {}
    for option in interface.group_options(in_this_process):
        values = interface.config(in_this_process, option)
        found["group_options"][option] = {
            "sets": {key: value for key, value in values.items() if defaults.get(key, ...) != value},
            "drops": sorted(defaults.keys() - values.keys()),
        }
    found["python_paths"] = named_paths(Path(orchestrator.__file__).parents[1])
    found["python_names"] = interface.python_names(found["python_paths"])
    return found


def main(what):
    file = HERE.resolve() / (f"{ARCHIVE}.tar.xz" if what == "archive" else f"{what}-0.1.0.json")
    if file.exists():
        sys.exit(f"{file.name} exists already.")
    with empty_folder():
        if what == "archive":
            write_archive(file)
        else:
            content = {"results": results, "interface": facts}[what]()
            file.write_text(json.dumps(content, ensure_ascii=False, indent=1) + "\n", "utf-8")


if __name__ == "__main__":
    main(sys.argv[1])
