"""Experiments: every variant of an agent runs every task, and each is compared with the first.

reading     `file`, `tasks` (through `encodings` and `sheets`) and `arms` make an `experiment`
running     the `runner` starts `trials` as `processes`, within a `budget`, and notes their `progress`
judging     `grading` scores a trial, and `traffic` keeps what its calls showed
reporting   `summary` makes the `report` of `figures`, `advice` and `caveats`; `tables` and `markdown` word it
"""
