"""Regression tests made from tapes, run by `playhead test` or by pytest."""
