import importlib.util
import sys
from types import SimpleNamespace

import pytest

from orchestrator.config.compose import compose
from orchestrator.config.identity import identify
from orchestrator.config.user_code import code_root, import_object, user_modules


def identity(*overrides):
    return identify(compose(["+experiment=digits", *overrides]), "fingerprint")


def test_paths_placement_labels_and_intervals_do_not_make_another_run(workdir):
    incidental = [
        "name=x",
        "notes=y",
        "data.path=z",
        "device=cpu",
        "device.threads=1",
        "checkpoint.keep=9",
        "trainer.log_every=3",
        "search=asha",
    ]
    assert identity(*incidental) == identity()


@pytest.mark.parametrize(
    "override", ["seed=1", "model.dropout=0.5", "schedule=constant", "data.limit=99", "trainer.epochs=31"]
)
def test_what_changes_the_result_makes_another_run(workdir, override):
    assert identity(override) != identity()


def test_code_counts_through_its_imports_and_comments_do_not(workdir):
    (workdir / "pkg").mkdir()
    (workdir / "pkg/net.py").write_text("from .parts import size\ndef net(): return size\n")
    (workdir / "unused.py").write_text("x = 1\n")
    hashes = []
    for source in ("size = 1", "# why\nsize  =  (1)\n", "size = 2"):
        (workdir / "pkg/parts.py").write_text(source)
        hashes.append(identity("model._target_=pkg.net.net").code)
    assert hashes[0] == hashes[1] != hashes[2]


def write(file, source):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(source)


def test_code_on_the_import_path_counts_as_it_would_in_the_working_folder(workdir, monkeypatch):
    write(workdir / "src/laid_out/__init__.py", "")
    write(workdir / "src/laid_out/net.py", "import numpy\nfrom .parts import size\ndef net(): return size")
    monkeypatch.syspath_prepend(workdir / "src")
    hashes = []
    for size in (1, 2):
        write(workdir / "src/laid_out/parts.py", f"size = {size}")
        hashes.append(identity("model._target_=laid_out.net.net").code)
        assert import_object("laid_out.net.net")() == size
    assert list(user_modules(["laid_out.net.net"])) == [
        f"laid_out/{n}.py" for n in ("__init__", "net", "parts")
    ]
    monkeypatch.chdir("src")
    assert hashes[0] != hashes[1] == identity("model._target_=laid_out.net.net").code


def test_a_snapshot_hides_the_code_that_it_copied_only_while_it_is_in_use(workdir, monkeypatch):
    write(workdir / "src/copied.py", "size = 2")
    write(workdir / "snapshot/copied.py", "size = 1")
    monkeypatch.syspath_prepend(workdir / "src")
    with code_root(workdir / "snapshot"):
        assert import_object("copied.size") == 1
    assert import_object("copied.size") == 2


def test_an_editable_install_is_the_users_code_and_an_installed_package_is_not(workdir, monkeypatch):
    write(workdir / "checkout/__init__.py", "")
    spec = importlib.util.spec_from_file_location("editable", workdir / "checkout/__init__.py")
    finder = SimpleNamespace(find_spec=lambda name, *_: spec if name == "editable" else None)
    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path, finder])
    write(workdir / "target/vendored.py", "")
    write(workdir / "target/vendored-1.dist-info/RECORD", "")
    monkeypatch.syspath_prepend(workdir / "target")
    found = user_modules(["editable.net", "vendored.net", "keras.layers.Dense", "json.loads", "yaml.load"])
    assert found == {"editable/__init__.py": workdir / "checkout/__init__.py"}


def test_the_query_of_an_address_counts_but_for_its_credentials(workdir):
    write(workdir / "fetching.py", "def net(table=None): pass")

    def settings(query):
        return identity(
            "model._target_=fetching.net", f"+model.table='https://example.org/t?{query}'"
        ).settings

    assert settings("year=2023") != settings("year=2024")
    assert settings("year=2023&X-Amz-Signature=a&token=b") == settings("token=c&year=2023&X-Amz-Signature=d")
