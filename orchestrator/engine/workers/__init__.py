"""The processes of a run with `device.workers`: the chief, which a supervisor starts, and its followers."""
