"""Regression tests: tapes with checks, from a suite file or from pytest.

`playhead test` reads a `file`, and its `runner` holds each replay to the `checks`. The `pytest_plugin` runs each marked
test as a `taped_test`. `adding` and `bundle` make a case of a run.
"""
