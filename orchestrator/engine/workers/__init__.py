"""The processes of a run with `device.workers`: a supervisor, the chief that it starts, and its followers."""
