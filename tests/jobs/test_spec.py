"""A job as text."""

import json
from pathlib import Path

import pytest

from orchestrator.config.compose import compose
from orchestrator.engine.cadence import Segment
from orchestrator.errors import UserError
from orchestrator.jobs.spec import JobOrigin, JobSpec


def test_a_job_is_the_same_when_it_is_read_back(workdir):
    config = compose(["+experiment=digits", "notes=첫 번째", "optimizer.learning_rate=1e-8"])
    config.task["class_weights"] = {0: 1.0, 1: 5.0}
    schedule = (Segment(8, {"trainer.epochs": None}, stopped_by="time"), Segment())
    spec = JobSpec(config, JobOrigin.RERUN, "sweep", schedule, overrides=("seed=0",), code=Path("code"))
    text, withheld = spec.to_json()
    assert not withheld
    assert JobSpec.from_json(text, {}) == spec


def test_a_jobs_text_has_no_secret_and_needs_it_again(workdir):
    words = ("+experiment=digits", "tracking.uri=http://ada:MADEup771@127.0.0.1:1")
    spec = JobSpec(compose(words), overrides=words, store_uri="http://ada:MADEup771@127.0.0.1:1")
    text, withheld = spec.to_json()
    assert "MADEup771" not in text
    assert JobSpec.from_json(text, withheld) == spec
    with pytest.raises(UserError, match="held a credential"):
        JobSpec.from_json(text, {})


def test_a_job_of_a_newer_format_is_refused():
    with pytest.raises(UserError, match="format version 2"):
        JobSpec.from_json(json.dumps({"format": 2}), {})
