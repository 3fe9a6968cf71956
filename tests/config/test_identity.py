import pytest

from orchestrator.config.compose import compose
from orchestrator.config.identity import identify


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
