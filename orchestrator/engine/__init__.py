"""The engine: the loop, its compiled step and its callbacks. It takes live objects, and no config."""
