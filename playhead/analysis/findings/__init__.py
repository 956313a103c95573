"""Finds what went wrong in a run, and sums the run up. Start reading at `analyzer`."""
