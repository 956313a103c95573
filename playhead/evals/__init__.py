"""Runs many replays or trials and scores them: comparisons, suites and experiments.

All three run their jobs with `batch.run_batch` and judge the results with a `scorers.Scorer`.
"""
