"""The tag that records where a run was given another length, or more time, so that a rerun can repeat it.

The learning rate is fitted to the length, and every end is scored, so an extended run is not a long one.
The tag lists each earlier segment as its last step, the length that it trained towards, and why it stopped.
"""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from orchestrator.engine.cadence import Segment
from orchestrator.engine.progress import Progress
from orchestrator.store.tracking import tags

_LENGTH = "trainer.max_steps"


def earlier_segments(run_tags: Mapping[str, Any]) -> list[Segment]:
    return [_segment(*entry) for entry in json.loads(run_tags.get(tags.LEGS, "[]"))]


def legs_tag(segments: Iterable[Segment]) -> dict[str, str]:
    entries = [[segment.until, segment.values[_LENGTH], segment.stopped_by] for segment in segments]
    return {tags.LEGS: json.dumps(entries)}


def tag_after(run_tags: Mapping[str, Any], progress: Progress) -> dict[str, str]:
    """Return the tag with the segment that ends at this checkpoint. To end it again changes nothing."""
    segments = [each for each in earlier_segments(run_tags) if (each.until or 0) <= progress.step]
    if not segments or segments[-1].until != progress.step:
        segments.append(_segment(progress.step, progress.total_steps, progress.stopped_by))
    return legs_tag(segments)


def _segment(last_step: int, total_steps: int, stopped_by: str | None) -> Segment:
    # The next one took over in mid-run, with no evaluation to end this one.
    is_interrupted = stopped_by is None and last_step < total_steps
    return Segment(last_step, {"trainer.epochs": None, _LENGTH: total_steps}, is_interrupted, stopped_by)
