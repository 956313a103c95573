"""Applies evaluators to stored runs, for `serve` and for `playhead evaluate`.

`selection` decides which runs are due, and `runner` evaluates one run within a `budget` and records the result.
`service` does that in the background as runs go quiet, and `backfill` does it for a list of runs. The caller provides
the functions that read the store.
"""
