"""The kinds of step that the stepper runs. `base.py` has what they share."""
