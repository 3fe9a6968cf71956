"""The docs' commands work, and the config reference matches the schema."""

import io
import json
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from benchmarks.registry import parser_of
from orchestrator.cli.main import COMMANDS
from orchestrator.config.checks import INCIDENTAL
from orchestrator.config.compose import compose
from orchestrator.config.overrides import key_of
from orchestrator.config.schema import OPEN_SECTIONS, schema_keys
from orchestrator.config.search_path import groups
from orchestrator.store.tracking.connection import open_store
from tests.docs_samples import write_layouts, write_samples
from tests.workloads.script import launch

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
# These start Ray or a server, or download. Their own tests run them, with other values.
TOO_COSTLY = r"(^| )-m |^(ui|doctor)\b|^resume \S*-sweep-|device\.workers=|ray\.address=|mnist|cifar"
OF_OTHER_PROGRAMS = r"mlflow models serve |curl localhost|python exported.?predict\.py "


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


def commands(block):
    lines = block.replace("\\\n", " ").splitlines()
    return [words for line in lines if (words := shlex.split(line.removeprefix("$ "), comments=True))]


def our_arguments(words):
    for start in (["python", "-m", "orchestrator"], ["orchestrator"]):
        if words[: len(start)] == start:
            return words[len(start) :]
    return None


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if any(kind == "sh" for kind, _ in blocks(page))],
    ids=lambda page: page.name,
)
def test_the_commands_of_a_page_run(page, workdir, cli, monkeypatch):
    write_samples(workdir)
    for kind, block in blocks(page):
        if named := re.match(r"# ([\w/]+\.(?:py|yaml))\n", block):
            Path(named[1]).parent.mkdir(parents=True, exist_ok=True)
            Path(named[1]).write_text(block[named.end() :], encoding="utf-8")
        for words in commands(block) if kind == "sh" else ():
            arguments = our_arguments(words)
            if words[0] == "cd":
                monkeypatch.chdir(words[1])
                continue
            typed = "안녕"
            if words[0] == "echo" and "|" in words:
                typed, arguments = words[1], our_arguments(words[words.index("|") + 1 :])
            if arguments is None or arguments[:1] == ["run"]:  # a script needs a process of its own
                python = f'python() {{ {shlex.quote(sys.executable)} "$@"; }}'
                done = subprocess.run(
                    ["bash", "-ec", f"{python}\n{shlex.join(words)}"],
                    capture_output=True,
                    text=True,
                    check=False,
                )
            else:
                monkeypatch.setattr(sys, "stdin", io.StringIO(f"{typed}\n"))
                is_training = arguments and arguments[0] not in COMMANDS
                done = cli(*arguments, *["data.limit=300"] * bool(is_training))
            assert done.returncode == 0, f"{shlex.join(words)}\n{done.stderr}"


def shown_commands(page):
    """Those of the `console` blocks. Where some lines have a prompt, the others are output."""
    for kind, block in blocks(page):
        lines = block.replace("\\\n", " ").splitlines() if kind == "console" else []
        prompted = [line[2:] for line in lines if line.startswith(("$ ", "> "))]
        yield from commands("\n".join(prompted or lines))


def can_run(words):
    arguments = our_arguments(words)
    return arguments is not None and not re.search(TOO_COSTLY, " ".join(arguments))


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if any(map(can_run, shown_commands(page)))], ids=lambda page: page.name
)
def test_the_commands_on_a_users_own_files_run_on_samples(page, workdir, cli):
    write_samples(workdir)
    write_layouts(workdir)
    open_store()  # from the tests' template, which a new process would not use
    Path("train.py").write_text(next(block for _, block in blocks(ROOT / "docs/from-fit.md")))
    for words in filter(can_run, shown_commands(page)):
        arguments = [re.sub("hf://.*", "encoder", word) for word in our_arguments(words)]
        if any(word.endswith(".py") for word in arguments):
            done = launch.command(workdir, *arguments)
        else:
            done = cli(*arguments, *["trainer.max_steps=2"] * (arguments[0] not in COMMANDS))
        assert done.returncode == 0, f"{shlex.join(words)}\n{done.stderr}"


@each_page
def test_commands_that_cannot_run_here_name_what_exists(page):
    for words in (words for words in shown_commands(page) if not can_run(words)):
        if words[0] == "sbatch":
            assert_is_understood(words[words.index("train.sbatch") + 1 :])
        elif (arguments := our_arguments(words)) is not None:
            assert_is_understood(arguments)
        elif words[0] == "make":
            assert f"\n{words[1]}:" in (ROOT / "Makefile").read_text()
        elif words[0] == "pip":
            extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
            assert set(re.findall(r"\.\[(\w+)", " ".join(words))) <= extras.keys()
        elif words[:3] == ["python", "-m", "benchmarks"]:
            parser_of(words[3]).parse_args(words[4:])
        elif words[:3] == ["python", "-m", "tests.gpu.standin"]:
            assert (ROOT / words[-1].replace(".", "/") / "__main__.py").is_file()
        else:
            assert re.match(OF_OTHER_PROGRAMS, " ".join(words)), words


def assert_is_understood(arguments):
    """A run's config is composed. Of a sweep, a script and any other command, the keys are real."""
    if arguments[0] not in COMMANDS and "-m" not in arguments:
        compose(arguments)
    keys = {key_of(word) for word in arguments if "=" in word and word[0] != "-"}
    unknown = keys - {*schema_keys(), *groups()}
    assert all(key.partition(".")[0] in (*OPEN_SECTIONS, "script") for key in unknown), arguments


@each_page
def test_links_lead_to_files_and_headings(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings}


def test_the_config_reference_has_every_key_with_its_default():
    rows = re.findall(
        r"^\| `([\w.]+)` \| `(.*?)` \| (free )?\|", (ROOT / "docs/config.md").read_text("utf-8"), re.MULTILINE
    )
    assert {name: (default, bool(free)) for name, default, free in rows} == {
        name: (json.dumps(key.default).strip('"'), INCIDENTAL in key.metadata)
        for name, key in schema_keys().items()
        if name not in OPEN_SECTIONS
    }
