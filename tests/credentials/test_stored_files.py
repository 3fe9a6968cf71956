"""Every secret in these tests is made up."""

import re

import pytest
from omegaconf import OmegaConf

from orchestrator.config.user_code import code_hash
from orchestrator.credentials.lookups import require_secrets
from orchestrator.credentials.stored_files import stored_modules
from orchestrator.errors import UserError
from orchestrator.jobs.sweeps.record import CONF, SweepRecord
from orchestrator.runs.earlier_runs import earlier_code_hash

SOURCE = '''\
"""Start it with --api-key MADEup001."""
import os
# API_KEY = MADEup002
제목, API_KEY = "é", "MADEup003"
VENDOR = "MADEup004"
SECRET = (
    b"MADE"
    b"up005"
)
host = "db.example"
ADDRESS = f"postgresql://me:MADEup006@{host!s:>10}/rows"
HEADERS = {"Authorization": "Bearer MADEup007", "token": "word"}
FALLBACK = os.getenv("UNSET_PASSWORD", "MADEup008")
def connect(api_key, *, retries, password="MADEup009"):
    return api_key, password
RESULT = connect(api_key=VENDOR, retries=1), dict(token="MADEup010"), dict(token="MADEup011".strip())
LINE = __import__("sys")._getframe().f_lineno
'''


def values_of(source):
    namespace = {}
    exec(source, namespace)
    return {name: value for name, value in namespace.items() if name.isupper()}


def store(workdir, *names):
    folder = workdir / "stored"
    folder.mkdir(exist_ok=True)
    for name, content in stored_modules({name: workdir / name for name in names}).items():
        (folder / name).write_bytes(content)
    return folder


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_stored_module_has_no_secret_and_means_the_same(workdir, newline):
    (workdir / "mine.py").write_text(SOURCE, "utf-8", newline=newline)
    stored = store(workdir, "mine.py") / "mine.py"
    assert not re.findall(r"MADE|up0\d\d", stored.read_text("utf-8"))
    assert values_of(stored.read_bytes()) == values_of(SOURCE)
    assert code_hash({"mine.py": stored}) == code_hash({"mine.py": workdir / "mine.py"})
    assert stored_modules({"mine.py": stored}) == {"mine.py": stored.read_bytes()}


def test_only_the_secrets_are_left_out_of_the_hash(workdir):
    def hashed(source):
        (workdir / "mine.py").write_text(source, "utf-8")
        return code_hash({"mine.py": workdir / "mine.py"})

    assert hashed(SOURCE.replace("up0", "up9")) == hashed(SOURCE)
    assert hashed(SOURCE.replace("/rows", "/other")) != hashed(SOURCE)
    assert hashed(SOURCE.replace('"word"', '"character"')) != hashed(SOURCE)
    assert hashed('TOKEN = "word"') == earlier_code_hash({"mine.py": workdir / "mine.py"})


def test_a_missing_secret_is_named_and_may_come_from_the_environment(workdir, monkeypatch):
    (workdir / "mine.py").write_text('VENDOR_PASSWORD = "fish"')
    folder = store(workdir, "mine.py")
    (workdir / "mine.py").write_text('VENDOR_PASSWORD = ""')
    with pytest.raises(UserError, match=r"VENDOR_PASSWORD in mine\.py"):
        require_secrets(folder)
    monkeypatch.setenv("VENDOR_PASSWORD", "renewed")
    assert values_of((folder / "mine.py").read_bytes()) == {"VENDOR_PASSWORD": "renewed"}


def test_a_secret_is_not_taken_for_another_after_an_edit(workdir):
    (workdir / "mine.py").write_text('A = dict(password="one")\nB = dict(password="two")')
    folder = store(workdir, "mine.py")
    (workdir / "mine.py").write_text('B = dict(password="two")')
    with pytest.raises(UserError, match="password 1 of 2"):
        require_secrets(folder)


def test_the_texts_of_a_git_ignored_module_are_not_stored_and_must_stay_the_same(workdir):
    (workdir / ".gitignore").write_text("*\n/private.py\n")
    (workdir / "mine.py").write_text('import private\nTITLE = "my first model"')
    (workdir / "private.py").write_text('WORDS = "correct horse"\nUNITS = 8')
    folder = store(workdir, "mine.py", "private.py")
    assert (folder / "mine.py").read_bytes() == (workdir / "mine.py").read_bytes()
    assert b"horse" not in (folder / "private.py").read_bytes()
    assert values_of((folder / "private.py").read_bytes()) == {"WORDS": "correct horse", "UNITS": 8}
    (workdir / "private.py").write_text('WORDS = "battery staple"\nUNITS = 8')
    with pytest.raises(UserError, match=r"WORDS in private\.py"):
        require_secrets(folder)


def test_a_sweeps_copy_of_a_config_file_has_no_secret_and_means_the_same(workdir):
    (workdir / "mine.yaml").write_text(
        "# @package _global_\n# password: MADEup001\nhost: db.example\n"
        "hooks: [{api_key: &key MADEup002, token: word}, {again: *key}]\n"
        "secret: |\n  MADEup003\naddress: 'x://me:MADEup004@${host}/rows'\npassword: 471100\n"
    )
    record = SweepRecord(workdir / "sweep")
    record.snapshot(CONF, {"mine.yaml": workdir / "mine.yaml"})
    stored = record.config_dir / "mine.yaml"
    assert not re.findall("MADEup|471100", stored.read_text())
    assert stored.read_text().startswith("# @package _global_\n")
    original = OmegaConf.to_container(OmegaConf.load("mine.yaml"), resolve=True)
    assert OmegaConf.to_container(OmegaConf.load(stored), resolve=True) == original


def test_code_from_a_later_release_is_refused(workdir):
    (workdir / "mine.py").write_text('PASSWORD = "fish"')
    stored = (store(workdir, "mine.py") / "mine.py").read_text()
    with pytest.raises(UserError, match="format version 2"):
        values_of(stored.replace("secret(1,", "secret(2,"))
