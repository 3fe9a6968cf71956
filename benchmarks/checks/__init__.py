"""Checks of a change to the code."""
