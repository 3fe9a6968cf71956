"""The kinds of target that are a `Target`, by `DataSettings.kind_of_target`. A new one is registered here."""

from orchestrator.data.columns.array_target import ArrayTarget
from orchestrator.data.columns.label_sets import LabelsTarget
from orchestrator.data.columns.masks import MaskTarget
from orchestrator.data.columns.several import SeveralTargets
from orchestrator.data.columns.tags import TagsTarget
from orchestrator.data.columns.target import Target

TARGET_TYPES: dict[str, type[Target]] = {
    "several": SeveralTargets,
    "labels": LabelsTarget,
    "tags": TagsTarget,
    "mask": MaskTarget,
    "array": ArrayTarget,
}
