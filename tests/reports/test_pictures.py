from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.data.fields import Field
from orchestrator.reports.charts import Axis
from orchestrator.reports.pictures import draw

NUMBER = SimpleNamespace(fields={"target": Field("number", (), "float32")}, target="몸무게 <g>")


def with_classes(classes):
    return SimpleNamespace(fields={"target": Field("class", (), "int32", (len(classes),))}, classes=classes)


def texts(svg, element="text"):
    return [node.text for node in ElementTree.fromstring(svg).iterfind(f".//{{*}}{element}")]


def test_the_confusion_matrix_counts_each_pair_under_the_users_own_labels():
    rows = {"true": np.array([0, 0, 0, 1, 2]), "predicted": np.array([0, 0, 1, 1, 1])}

    (svg,) = draw(rows, with_classes(["긍정", "<b>&", "a\x01"])).values()

    assert texts(svg, "title") == [
        "긍정 predicted as 긍정: 2 (67%)",
        "긍정 predicted as <b>&: 1 (33%)",
        "<b>& predicted as <b>&: 1 (100%)",
        "a\ufffd predicted as <b>&: 1 (100%)",
    ]
    assert "60.0% right, of 5 rows" in texts(svg)


def test_of_very_many_classes_the_most_confused_are_shown():
    true = np.arange(50_000)
    predicted = np.where(true == 49_000, 48_000, true)
    classes = with_classes([f"c{index}" for index in true])

    (svg,) = draw({"true": true, "predicted": predicted}, classes).values()

    assert "c49000 predicted as c48000: 1 (100%)" in texts(svg, "title")
    assert len(svg) < 30_000


@pytest.mark.parametrize("values", [[3.0, 3.0], [1.0, np.nan, np.inf], [np.nan], np.arange(1e6)])
def test_predicted_against_true_copes_with_any_values(values):
    pictures = draw({"true": np.array(values), "predicted": np.array(values)}, NUMBER)

    svg = pictures["predicted_against_true.svg"]
    assert "predicted 몸무게 <g>" in texts(svg)
    assert "nan" not in svg
    assert len(svg) < 50_000


def test_rows_that_are_not_predictions_get_no_picture():
    assert draw({}, NUMBER) == {}
    assert draw({"true": np.array([0]), "predicted": np.array([0.3])}, with_classes(["a", "b"])) == {}


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.lists(st.floats(-1e38, 1e38, width=64), min_size=1, max_size=4), st.booleans())
def test_an_axis_holds_its_values_and_a_few_ticks(values, logarithmic):
    axis = Axis.around("", values, logarithmic)

    assert all(
        -1e-6 <= axis.fraction(value) <= 1 + 1e-6 for value in values + [tick for tick, _ in axis.ticks]
    )
    assert 2 <= len(axis.ticks) <= 10
