"""Tells which recorded call a request repeats, or how it differs from the nearest. It does no I/O.

Start at `matcher`. It holds the `normal_form` of a request against those of the `takes`, which are the recorded calls.
"""
