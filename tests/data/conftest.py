import pytest


@pytest.fixture(autouse=True)
def _in_an_empty_folder(workdir):
    """The cache is under the working folder."""
