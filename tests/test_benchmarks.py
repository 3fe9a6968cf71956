"""The benchmarks still fit the code. Nothing here is timed."""

import importlib.util
import json
import os
import pkgutil
import subprocess
import sys

import pytest

from benchmarks import registry
from benchmarks.checks import plainness
from benchmarks.crashes import crash_commands
from benchmarks.crashes.kill_probe import sitecustomize as probe
from benchmarks.processes import ROOT

# A stand-in for another commit, whose runs log one point.
OTHER_PACKAGE = """
import os, sqlite3, types

def train(overrides):
    with sqlite3.connect("mlflow.db") as store:
        store.executescript(f'''
            CREATE TABLE runs (run_uuid);
            CREATE TABLE tags AS SELECT 'a' run_uuid, 'jit' key, 'false' value;
            INSERT INTO tags VALUES ('a', 'micro_batches', '1');
            CREATE TABLE metrics AS
                SELECT 'a' run_uuid, 'train/loss' key, 2 step, {os.environ["LOSS"]} value, 0 is_nan;
        ''')
    return types.SimpleNamespace(id="a", steps=2, best_step=2, stopped_by=None, weights_sha256="00")
"""
REQUIRED_ARGUMENTS = {
    "fit": ["--data", ".", "--fashion", "."],
    "run_speed": ["--data", "."],
    "pretrained": ["--data", "."],
    "prepare_speed": ["."],
    "workers_speed": ["."],
    "text_quality": ["."],
    "tables": ["."],
    "same_bits": ["--check", "record.json"],
}


def benchmark(*arguments, **variables):
    command = [sys.executable, "-m", "benchmarks", *map(str, arguments)]
    return subprocess.run(
        command, cwd=ROOT, env=os.environ | variables, capture_output=True, encoding="utf-8", check=False
    )


@pytest.mark.parametrize("name", registry.FOLDERS)
def test_a_benchmark_imports_and_parses_its_arguments(name):
    parser = registry.parser_of(name)
    parser.parse_args(REQUIRED_ARGUMENTS.get(name, []))
    assert f"python -m benchmarks {name}" in parser.description


def test_the_help_lists_every_module_that_has_a_main(capsys):
    with pytest.raises(SystemExit):
        registry.main(["--help"])
    listed = capsys.readouterr().out
    names = {file.stem for file in ROOT.glob("benchmarks/*/*.py") if "\ndef main(" in file.read_text("utf-8")}
    assert names == set(registry.FOLDERS)
    assert all(f"\n  {name} " in listed for name in names)


def test_what_the_kill_campaign_wraps_and_preloads_exists():
    for module, name, _ in [*probe.WRAPPED, *probe.PLANTS.values()]:
        assert callable(pkgutil.resolve_name(f"{module}:{name}"))
    ours = [name for name in crash_commands.SLOW_IMPORTS if name.startswith("orchestrator.")]
    assert all(map(importlib.util.find_spec, ours))


def test_plainness_counts_the_dense_forms(tmp_path, capsys):
    (tmp_path / "orchestrator").mkdir()
    (tmp_path / "orchestrator/__init__.py").write_text("a, b = 1, 2\nc, d = a if b else b\n")
    plainness.main(registry.parser_of("plainness").parse_args([str(tmp_path)]))
    assert capsys.readouterr().out.splitlines()[-1].split() == ["all", "26", "2", "500.0", "1"]


def test_same_bits_trains_with_the_checkout_on_pythonpath_and_notices_a_change(tmp_path):
    (tmp_path / "orchestrator").mkdir()
    (tmp_path / "orchestrator/__init__.py").write_text(OTHER_PACKAGE)
    (tmp_path / "benchmarks").mkdir()
    (tmp_path / "benchmarks/__init__.py").write_text("raise ImportError('these are not the ones to run')")
    record = tmp_path / "record.json"
    arguments = ["same_bits", "--only", "^table$"]

    written = benchmark(*arguments, "--write", record, PYTHONPATH=str(tmp_path), LOSS="0.5")
    checked = benchmark(*arguments, "--check", record, PYTHONPATH=str(tmp_path), LOSS="0.25")

    assert written.returncode == 0, written.stdout + written.stderr
    assert json.loads(record.read_text())["table"]["curves"] == {"train/loss": [[2, 0.5]]}
    assert checked.returncode == 1
    assert "train/loss had [step, value] [2, 0.5], and has [2, 0.25]" in checked.stdout
