import shutil
from pathlib import Path

import pytest


@pytest.fixture
def project(workdir):
    """A working folder with the user's module `mine`."""
    shutil.copy(Path(__file__).with_name("mine.py"), workdir)
    return workdir
