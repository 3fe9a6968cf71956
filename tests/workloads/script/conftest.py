import pytest

from orchestrator.store.tracking.connection import open_store


@pytest.fixture
def workdir(workdir):
    """With a store, which a new process would take seconds to create."""
    open_store()
    return workdir
