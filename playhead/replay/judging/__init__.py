"""Holds two runs against each other, and says what a replay has shown.

A verdict comes from `offline` if the tape answered everything, and otherwise from `live`, to which `fork` adds what
only a command can show. `diff` and `side_by_side` list every difference between any two runs. All of them measure with
the `Yardstick` in `agreement`.
"""
