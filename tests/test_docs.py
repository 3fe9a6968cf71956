"""The docs' commands work, and the config reference matches the schema."""

import io
import json
import random
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from orchestrator.cli.main import COMMANDS
from orchestrator.config.checks import INCIDENTAL
from orchestrator.config.overrides import key_of
from orchestrator.config.schema import OPEN_SECTIONS, schema_keys
from orchestrator.config.search_path import groups

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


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


def write_samples(folder):
    numbers = random.Random(0)
    rows = ["text,reply,size,city,price,label"]
    for index in range(300):
        size, mood = numbers.uniform(20, 200), index % 2
        text = f"{numbers.choice(['오늘은', '이 영화는', '점심이'])} {index}번째로 {['좋다', '별로다'][mood]}"
        reply, label = [("다행이에요", "good"), ("아쉽네요", "bad")][mood]
        rows.append(f"{text},{reply},{size:.1f},{numbers.choice(['서울', '부산'])},{3 * size:.0f},{label}")
    (folder / "rows.csv").write_text("\n".join(rows), encoding="utf-8")
    for index in range(20):
        path = folder / "images" / ["cat", "dog"][index % 2] / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (16, 16), (index % 2 * 200, index, 0)).save(path)
    shutil.copytree(ROOT / "examples", folder / "examples")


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


@each_page
def test_commands_that_cannot_run_here_use_real_keys(page):
    known = {*schema_keys(), *groups()}
    shown = (
        line
        for kind, block in blocks(page)
        if kind == "console"
        for line in block.replace("\\\n", " ").splitlines()
    )
    for line in shown:
        if re.match(r"(\$ )?(python -m )?orchestrator ", line):
            keys = {key_of(word) for word in commands(line)[0] if "=" in word and word[0] != "-"}
            assert all(key in known or key.partition(".")[0] in (*OPEN_SECTIONS, "script") for key in keys), (
                line
            )


@each_page
def test_links_lead_to_files(page):
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8")):
        assert (page.parent / target).exists(), target


def test_the_config_reference_has_every_key_with_its_default():
    rows = re.findall(
        r"^\| `([\w.]+)` \| `(.*?)` \| (free )?\|", (ROOT / "docs/config.md").read_text("utf-8"), re.MULTILINE
    )
    assert {name: (default, bool(free)) for name, default, free in rows} == {
        name: (json.dumps(key.default).strip('"'), INCIDENTAL in key.metadata)
        for name, key in schema_keys().items()
        if name not in OPEN_SECTIONS
    }
