"""The `prepare` command on public files, with no format option."""

import json
from collections import Counter

import pytest

from tests.data.preparing import labels, prepared

SCORED_PAIRS = "+experiment=regression data.inputs=[sentence1,sentence2] data.target=score"


@pytest.mark.parametrize(
    ("file", "overrides", "rows", "classes"),
    [
        ("ChatbotData.csv", "+experiment=text data.inputs=[Q] data.target=label", 11_823, 3),
        ("xnli.dev.ko.tsv", "+experiment=text data.target=gold_label", 2490, 3),
        ("sts-train.tsv", SCORED_PAIRS, 5749, 0),
        ("sts-dev.tsv", SCORED_PAIRS, 1500, 0),
        ("penguins_raw.csv", "+experiment=table data.target=Species", 344, 3),
        ("cifar10-sample.tar.gz", "+experiment=images", 6000, 10),
    ],
)
def test_every_row_of_a_public_file_is_used(cli, shared_data, file, overrides, rows, classes):
    done = cli("prepare", "--json", *overrides.split(), f"data.path={shared_data / file}")
    summary = json.loads(done.stdout)
    assert sum(summary["rows"].values()) == summary["rows_read"] == rows
    assert len(summary["classes"]) == classes


def test_a_label_with_trailing_spaces_is_no_class_of_its_own(shared_data):
    dataset = prepared(shared_data / "ChatbotData.csv", inputs=["Q"], target="label", validation_fraction=0)
    assert Counter(labels(dataset)) == {"0": 5290, "1": 3570, "2": 2963}


def test_prepare_prints_rows_kinds_classes_and_speed(cli):
    output = cli("prepare", "+experiment=digits").stdout
    for part in ("1,198 train, 299 validation, 300 test", "rows/s", "image, 8x8", "10 classes"):
        assert part in output
    assert "from the cache" in cli("prepare", "+experiment=digits").stdout
