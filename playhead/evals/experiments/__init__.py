"""Runs variants of an agent on a set of tasks, and measures how they differ. One task on one variant is a trial.

`file` and `tasks` read the input, and `experiment` checks it and plans the trials. `runner` schedules them, `trial`
runs each one, and `progress` saves what is done and spent. `summary` then builds the `report` from `metrics`,
`traffic` and `advice`.
"""
