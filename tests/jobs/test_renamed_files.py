"""What the names of the files decide belongs to the data's fingerprint."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import orchestrator
from orchestrator.config.data import DataSettings
from orchestrator.data.prepare import prepare
from orchestrator.store.tracking import tags
from orchestrator.store.tracking.connection import open_store
from tests.runs import run_info

_OVERRIDES = ["+experiment=table", "data.path=data", "data.target=label", "trainer.epochs=2"]
_OVERRIDES += ["trainer.batch_size=8", "checkpoint.every_steps=3"]


def write_tables(*names):
    Path("data").mkdir()
    for number, name in enumerate(names):
        rows = "".join(f"{100 * number + row}.5,{'ab'[row % 2]}\n" for row in range(24))
        Path("data", name).write_text(f"size,label\n{rows}")


def fingerprint(**settings):
    return prepare(DataSettings(path="data", **settings), describe=False).fingerprint


@pytest.mark.parametrize(
    ("old", "new", "matters"),
    [
        ("2_학습.csv", "2_테스트.csv", True),
        ("2_trainset.csv", "2_testset.csv", True),
        ("2_eval.csv", "2_more.csv", True),
        ("2_학습.csv", "2_훈련.csv", False),
    ],
)
def test_a_new_name_changes_the_fingerprint_if_it_changes_the_split(workdir, old, new, matters):
    write_tables("1_학습.csv", old)
    before = fingerprint(target="label")
    Path("data", old).rename(Path("data", new))
    assert (fingerprint(target="label") != before) == matters


def test_renaming_the_images_that_a_table_names_changes_the_fingerprint(workdir):
    Path("data").mkdir()
    for number in range(21):
        Image.fromarray(np.full((4, 4), 10 * number, np.uint8)).save(f"data/i{number:02}.png")
    rows = "".join(f"i{number:02}.png,{'ab'[number % 2]}\n" for number in range(1, 21))
    Path("data/labels.csv").write_text(f"image,label\n{rows}")
    before = fingerprint(target="label")
    for number in reversed(range(21)):  # the files keep their order, and each gets another label
        Path(f"data/i{number:02}.png").rename(f"data/i{number + 1:02}.png")
    assert fingerprint(target="label") != before


@pytest.mark.slow
def test_a_run_starts_anew_after_a_renaming(workdir, stop_early):
    write_tables("1_학습.csv", "2_검증.csv", "3_학습.csv")
    stopped = stop_early(_OVERRIDES, step=3)
    Path("data/3_학습.csv").rename("data/3_테스트.csv")
    assert orchestrator.train(_OVERRIDES).id != stopped


@pytest.mark.slow
@pytest.mark.parametrize("by_name", [False, True])
def test_a_run_with_an_earlier_releases_fingerprint_continues(cli, stop_early, by_name):
    write_tables("1_학습.csv", "2_검증.csv")
    stopped = stop_early(_OVERRIDES, step=3)
    earlier = prepare(DataSettings(path="data", target="label")).content_fingerprint
    open_store().client.set_tag(stopped, tags.DATA_FINGERPRINT, earlier)

    other = orchestrator.train([*_OVERRIDES, "seed=5"])
    done = cli("resume", stopped) if by_name else cli(*_OVERRIDES)

    assert done.returncode == 0, done.stderr
    assert run_info(stopped).status == "FINISHED"
    assert run_info(other.id).tags[tags.DATA_FINGERPRINT] != earlier
    assert "has changed" not in cli("evaluate", stopped).stderr
