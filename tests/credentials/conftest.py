import pytest

from orchestrator.credentials import detection, lookups
from orchestrator.store.tracking import trust


@pytest.fixture(autouse=True)
def _as_in_a_new_process(monkeypatch):
    monkeypatch.setattr(detection, "_remembered", set())
    monkeypatch.setattr(detection, "_from_files", {})
    monkeypatch.setattr(detection, "_aliases", {})
    monkeypatch.setattr(lookups, "_found", {})
    monkeypatch.setattr(trust, "consent", trust.Consent())
