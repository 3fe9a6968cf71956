"""Create the local store that the argument names.

A command runs this while it imports TensorFlow, since each takes several seconds and uses one core.
"""

import os
import sys
from pathlib import Path

from orchestrator.store.tracking.sqlite import SqliteStore

SqliteStore(Path(sys.argv[1])).prepare()
os._exit(0)  # all is on disk, and Python would take a second to unload MLflow
