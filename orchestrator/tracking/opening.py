"""Another name for `session`."""

from orchestrator.tracking.session import open_store

__all__ = ["open_store"]
