"""`diagnose SCRIPT.py` on planted slowdowns, and on the ways in which a script can end."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from orchestrator.analysis.script import diagnose_script
from orchestrator.runtime.devices.gpu import Gpu

SCRIPTS = Path(__file__).parent / "scripts"


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


PLANTED = [
    ("one_hot_loop.py", "python", "sparse loss"),
    slow("iterrows.py", "python", "whole columns"),
    slow("retracing.py", "retracing", "not Python numbers"),
    ("py_function.py", "py_function", "TensorFlow operations"),
    slow("nested_py_function.py", "py_function", "TensorFlow operations"),
    slow("eager_step.py", "eager", "@tf.function"),
    slow("eager_fit.py", "eager", "run_eagerly"),
    slow("tensor_elements.py", "python", "whole arrays"),
    slow("short_bursts.py", "python", "whole arrays"),
    slow("slow_generator.py", "input", "ahead of the step"),
    slow("generator_in_fit.py", "input", "ahead of the step"),
    slow("slow_pipeline.py", "input", "cache()"),
    slow("evaluating.py", "evaluation", "less often"),
    slow("saving.py", "saving", "less often"),
]


@pytest.fixture
def diagnose(workdir, monkeypatch):
    monkeypatch.setattr("orchestrator.runtime.devices.discovery.visible_gpus", list)

    def run(script, *arguments):
        outcome = diagnose_script(script, [str(script), *arguments])
        sys.modules.pop("common", None)
        assert outcome.exit_status == 0
        return outcome.diagnosis

    return run


def write_script(folder, source, name="train.py"):
    (folder / name).write_text(source, encoding="utf-8")
    return folder / name


@pytest.mark.parametrize(("name", "kind", "advice"), PLANTED)
def test_the_first_finding_names_the_planted_line_and_the_mended_script_has_none(
    diagnose, name, kind, advice
):
    first = diagnose(SCRIPTS / name).findings[0]

    assert first.kind == kind
    assert advice in first.message
    assert f"{first.file}:{first.line}" in first.message
    assert Path(first.file) == SCRIPTS / ("common.py" if name == "eager_fit.py" else name)
    assert Path(first.file).read_text(encoding="utf-8").splitlines()[first.line - 1].endswith("# slow")
    assert diagnose(SCRIPTS / name, "mended").findings == []


@pytest.mark.slow
def test_a_plain_fit_with_many_short_epochs_has_no_finding(diagnose, workdir):
    script = (
        "import keras, numpy as np\n"
        "x, y = np.ones((2048, 32), 'float32'), np.ones(2048)\n"
        "model = keras.Sequential([keras.layers.Dense(64), keras.layers.Dense(1)])\n"
        "model.compile('adam', 'mse')\n"
        "model.fit(x, y, epochs=20)\n"
    )

    assert diagnose(write_script(workdir, script)).findings == []


def test_a_single_long_stall_in_a_loop_is_not_taken_for_a_habit(diagnose, workdir):
    # As a collection does, this call keeps the GIL.
    script = "import ctypes, time\nfor _ in range(1):\n    ctypes.PyDLL(None).sleep(2)\ntime.sleep(0.2)"
    if sys.platform == "win32":
        pytest.skip("calls the C library's sleep")

    diagnosis = diagnose(write_script(workdir, script))

    assert diagnosis.findings == []
    assert diagnosis.seconds["other"] > 1.5


def test_time_in_an_import_is_start_up_and_never_blamed_on_the_importing_line(diagnose, workdir):
    (workdir / "site-packages").mkdir()
    write_script(
        workdir / "site-packages", "import time\nfor _ in range(15): time.sleep(0.1)", "heavy_library.py"
    )
    script = "import sys\nsys.path.append('site-packages')\nfor _ in range(1):\n    import heavy_library\n"

    diagnosis = diagnose(write_script(workdir, script))

    assert diagnosis.findings == []
    assert diagnosis.seconds["startup"] > 1


def test_a_module_of_the_users_that_trains_while_it_is_imported_is_still_diagnosed(diagnose, workdir):
    write_script(workdir, "import time\nfor _ in range(15):\n    time.sleep(0.1)\n", "trains_on_import.py")

    (finding,) = diagnose(write_script(workdir, "import trains_on_import")).findings

    assert (finding.file, finding.line) == ("trains_on_import.py", 3)


def test_a_gpu_that_the_script_left_unused_is_named(diagnose, workdir, monkeypatch):
    import tensorflow as tf

    if tf.config.list_physical_devices("GPU"):
        pytest.skip("the script would use this machine's GPU")
    monkeypatch.setattr(
        "orchestrator.runtime.devices.discovery.visible_gpus", lambda: [Gpu("CUDA", 0, "RTX", "a", "0")]
    )
    script = (
        "import time, tensorflow as tf\n"
        "step, x = tf.function(lambda x: x @ x), tf.ones((300, 300))\n"
        "for _ in range(500): step(x)\n"
    )

    (finding,) = diagnose(write_script(workdir, script)).findings

    assert finding.kind == "idle_gpu"
    assert "RTX" in finding.message


def test_json_stands_alone_on_standard_output_whatever_the_script_prints(cli_process, workdir):
    (workdir / "code").mkdir()
    write_script(workdir / "code", "WORD = '안녕'", "neighbour.py")
    script = (
        "import atexit, os, subprocess, sys\n"
        "from neighbour import WORD\n"
        "atexit.register(print, 'at exit')\n"
        "print(WORD, __name__, sys.argv[1:])\n"
        "os.write(1, b'from C')\n"
        "subprocess.run([sys.executable, '-c', 'print(\"from a child\")'])\n"
    )
    write_script(workdir / "code", script)

    result = cli_process("diagnose", "--json", "code/train.py", "--json", "--help", "other.py")

    assert result.returncode == 0
    assert json.loads(result.stdout)["findings"] == []
    for printed in ("안녕 __main__ ['--json', '--help', 'other.py']", "from C", "from a child", "at exit"):
        assert printed in result.stderr


def test_a_script_may_rewrap_its_output_and_start_processes_by_spawning(cli_process, workdir):
    script = (
        "import io, multiprocessing, sys\n"
        "def double(x): return 2 * x\n"
        "if __name__ == '__main__':\n"
        "    sys.stdout = io.TextIOWrapper(sys.stdout.detach(), encoding='utf-8')\n"
        "    with multiprocessing.get_context('spawn').Pool(1) as pool:\n"
        "        print('결과', pool.map(double, [21]))\n"
    )

    result = cli_process("diagnose", write_script(workdir, script))

    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("결과 [42]\n\nWhere")


@pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_script_that_is_stopped_is_still_reported(workdir, stop):
    script = (
        "import itertools, time\n"
        "for step in itertools.count():\n"
        "    time.sleep(0.05)\n"
        "    if step == 30: print('under way', flush=True)\n"
    )
    command = [sys.executable, "-m", "orchestrator", "diagnose", write_script(workdir, script).name]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
        # A test suite that was started in the background would hand down an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        assert process.stdout.readline() == "under way\n"
        process.send_signal(stop)
        output, errors = process.communicate(timeout=60)

    assert process.returncode == 128 + stop
    assert "is Python in train.py:3" in output
    assert "Traceback" not in errors


def test_a_script_that_fails_keeps_its_own_traceback_and_is_reported(cli, workdir):
    result = cli("diagnose", write_script(workdir, "def train():\n    1 / 0\ntrain()\n"))

    assert result.returncode == 1
    assert "ZeroDivisionError" in result.stderr
    assert "runpy" not in result.stderr
    assert "too short to tell" in result.stdout


def test_a_syntax_error_is_shown_without_our_frames(cli, workdir):
    result = cli("diagnose", write_script(workdir, "def train(:\n"))

    assert "SyntaxError" in result.stderr and "runpy" not in result.stderr


@pytest.mark.parametrize(("ending", "status"), [("", 0), ("0", 0), ("3", 1), ("'no data'", 1)])
def test_sys_exit_ends_the_script_and_not_the_report(cli, workdir, ending, status):
    result = cli("diagnose", write_script(workdir, f"import sys\nsys.exit({ending})"))

    assert result.returncode == status
    assert "No findings" in result.stdout


def test_a_missing_script_is_a_users_error(cli):
    result = cli("diagnose", "absent.py")

    assert result.returncode == 2
    assert "no script at absent.py" in result.stderr
