"""The table of what is refused agrees with the workloads and with the manual."""

from pathlib import Path

from orchestrator.workloads.features import REFUSALS
from orchestrator.workloads.registry import WORKLOADS

PAGE = Path(__file__).parents[2] / "docs" / "limits.md"


def test_the_manual_shows_the_table():
    rows = [
        f"| {subject.capitalize()} | `{feature}` | {cause} | {way_out} |"
        for (subject, feature), (cause, way_out) in REFUSALS.items()
    ]
    lines = [line for line in PAGE.read_text("utf-8").splitlines() if line.startswith("| ")]
    assert lines[1:] == rows


def test_no_workload_has_a_feature_that_the_table_refuses():
    for workload in WORKLOADS:
        support = workload.support
        assert not [feature for feature in support.features if (support.subject, feature) in REFUSALS]
