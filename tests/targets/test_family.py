"""Every kind of target is one `Target`, which the build and the stored form find in the registry."""

from dataclasses import dataclass

import numpy as np

from orchestrator.config.data import SEVERAL, TARGET_KINDS, DataSettings
from orchestrator.data.columns.base import Encoded
from orchestrator.data.columns.preprocessor import Preprocessor
from orchestrator.data.columns.registry import TARGET_TYPES
from orchestrator.data.columns.target import Target
from orchestrator.data.fields import Field
from orchestrator.data.prepare import prepare


@dataclass(frozen=True)
class LengthTarget(Target):
    kind = "length"

    @classmethod
    def planned(cls, names, inputs, planner):
        return cls(names[0])

    def field(self):
        return Field("array", (), "int32")

    def encode(self, cells):
        return Encoded(np.array([len(cell) for cell in cells.to_pylist()], np.int32))


def test_each_kind_that_the_settings_take_has_its_target():
    assert set(TARGET_TYPES) == {*TARGET_KINDS, SEVERAL} - {"none"}


def test_a_new_kind_takes_one_class_and_its_registration(table, monkeypatch):
    monkeypatch.setitem(TARGET_KINDS, "length", ())
    monkeypatch.setitem(TARGET_TYPES, "length", LengthTarget)
    table.assign(word=["ox", "horse"] * 200).to_csv("words.csv", index=False)
    settings = DataSettings(path="words.csv", target="word", target_kind="length", validation_fraction=0)

    dataset = prepare(settings, workers=1)

    assert dataset.splits["train"].take(np.arange(3))["target"].tolist() == [2, 5, 2]
    assert Preprocessor.load(dataset.folder).target_column == LengthTarget("word")
