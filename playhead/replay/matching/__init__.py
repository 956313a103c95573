"""Finds the recorded call that a request repeats, or explains how it differs from the nearest one. It does no I/O.

Start at `matcher`. It compares the `normal_form` of a request with those of the recorded `calls`, and `misses`
describes a request that matches none.
"""
